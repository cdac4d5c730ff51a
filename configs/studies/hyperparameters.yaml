# RQ3: embedding size, attention size, activation and MLP depth, one at a time.
#   xcrossnet compare CONFIG --study configs/studies/hyperparameters.yaml --out DIR
compare:
  title: XCrossNet's hyperparameters
  models: [xcrossnet]
  sweeps:
    model.embedding_dim: [4, 10, 20, 40]
    model.attention_size: [64, 128, 192, 256, 320]
    model.activation: [relu, tanh, sigmoid]
    model.hidden: [[400], [400, 400], [400, 400, 400], [400, 400, 400, 400],
                   [400, 400, 400, 400, 400]]
