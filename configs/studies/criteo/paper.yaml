# What the XCrossNet paper's studies on Criteo share: its data protocol, each model's Table 2
# sizes under dense Adam, and its results. Give a study in this folder the files:
#   'data.train=[DIR/day_6.gz, ..., DIR/day_12.gz]' data.test=DIR/day_13.gz
extends: ../../criteo/data_paper.yaml

compare:
  model_configs: ../../criteo/table2
  paper:
    source: the XCrossNet paper, Tables 3 and 4
    rows: 99616043
    protocol: ../../criteo/data_paper.yaml
    departures:
      - The paper does not name its eight days. Days 6 to 13 are inferred.
      - Numbers get 100 quantile buckets; the paper gives no count.
      - XCrossNet's dense values are signed logarithms, standardised; the paper does not say.
      - Validation rows are cut from the training rows, and pick each run's best epoch.
      - Table 2's sizes are used with no search. The model configs mark those that are inferred.
      - gbdt is scikit-learn's, fitted on at most model.max_rows rows.
    scores:  # AUC and logloss
      lr: [0.7800, 0.5631]
      gbdt: [0.7862, 0.5560]
      fm: [0.7909, 0.5500]
      afm: [0.7913, 0.5517]
      ffm: [0.7980, 0.5438]
      ccpm: [0.7955, 0.5469]
      wide_deep: [0.7977, 0.5446]
      cross: [0.7870, 0.5550]
      dcn: [0.7976, 0.5445]
      fnn: [0.7987, 0.5428]
      deepfm: [0.7991, 0.5423]
      ipnn: [0.8013, 0.5399]
      pin: [0.8018, 0.5394]
      cin: [0.7881, 0.5538]
      xdeepfm: [0.8006, 0.5408]
      fgcnn: [0.8022, 0.5389]
      autogroup: [0.8028, 0.5384]
      xcrossnet: [0.8067, 0.5339]
      XCrossNet: [0.8067, 0.5339]
      XCrossNet-CL: [0.7955, 0.5471]
      XCrossNet-PL: [0.7920, 0.5524]
      XCrossNet-AL: [0.8016, 0.5402]
      XCrossNet-DL: [0.7990, 0.5426]
