# What the XCrossNet paper's studies on Avazu share: its data protocol, each model's Table 2
# sizes under dense Adam, and its results. Give a study in this folder the files:
#   data.train=DIR/train.gz
extends: ../../avazu/data_paper.yaml

compare:
  model_configs: ../../avazu/table2
  paper:
    source: the XCrossNet paper, Tables 3 and 4
    rows: 40428967
    protocol: ../../avazu/data_paper.yaml
    departures:
      - The random 80/20 split is this project's own draw.
      - The minimum count of 20 is inferred from the number of features.
      - Avazu has no numbers, so XCrossNet's dense values are the fields' log frequencies.
      - Validation rows are cut from the training rows, and pick each run's best epoch.
      - Table 2's sizes are used with no search. The model configs mark those that are inferred.
      - gbdt is scikit-learn's, fitted on at most model.max_rows rows.
    scores:  # AUC and logloss
      lr: [0.7676, 0.3868]
      gbdt: [0.7753, 0.3824]
      fm: [0.7793, 0.3805]
      afm: [0.7806, 0.3794]
      ffm: [0.7831, 0.3781]
      ccpm: [0.7812, 0.3800]
      wide_deep: [0.7810, 0.3803]
      cross: [0.7762, 0.3820]
      dcn: [0.7811, 0.3801]
      fnn: [0.7830, 0.3778]
      deepfm: [0.7836, 0.3777]
      ipnn: [0.7868, 0.3757]
      pin: [0.7872, 0.3755]
      cin: [0.7802, 0.3797]
      xdeepfm: [0.7855, 0.3766]
      fgcnn: [0.7882, 0.3747]
      autogroup: [0.7915, 0.3729]
      xcrossnet: [0.7954, 0.3698]
      XCrossNet: [0.7954, 0.3698]
      XCrossNet-CL: [0.7916, 0.3722]
      XCrossNet-PL: [0.7901, 0.3734]
      XCrossNet-AL: [0.7915, 0.3724]
      XCrossNet-DL: [0.7883, 0.3742]
