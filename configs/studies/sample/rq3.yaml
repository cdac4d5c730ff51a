# Figure 5 at small sizes. paper.yaml has the command.
extends: [paper.yaml, ../hyperparameters.yaml]

compare:
  seeds: 1
  sweeps:
    model.embedding_dim: [4, 8, 16, 32]
    model.attention_size: [8, 16, 32, 64, 128]
    model.hidden: [[64], [64, 64], [64, 64, 64], [64, 64, 64, 64], [64, 64, 64, 64, 64]]
