# What the XCrossNet paper's studies on iPinYou share: its data protocol, each model's Table 2
# sizes under dense Adam, and its results. Give a study in this folder the files:
#   'data.train=DIR/training[23]*/imp.*' 'data.test=DIR/testing[23]*/*.bz2'
extends: ../../ipinyou/data_paper.yaml

compare:
  model_configs: ../../ipinyou/table2
  paper:
    source: the XCrossNet paper, Tables 3 and 4
    rows: 19495974
    protocol: ../../ipinyou/data_paper.yaml
    departures:
      - The minimum count of 1 is inferred from the number of features.
      - iPinYou has no numbers, so XCrossNet's dense values are the fields' log frequencies.
      - Validation rows are cut from the training rows, and pick each run's best epoch.
      - Table 2's sizes are used with no search. The model configs mark those that are inferred.
      - gbdt is scikit-learn's, fitted on at most model.max_rows rows.
    scores:  # AUC and logloss
      lr: [0.7638, 0.005691]
      gbdt: [0.7690, 0.005578]
      fm: [0.7717, 0.005595]
      afm: [0.7771, 0.005562]
      ffm: [0.7618, 0.005695]
      ccpm: [0.7765, 0.005593]
      wide_deep: [0.7786, 0.005571]
      cross: [0.7670, 0.005603]
      dcn: [0.7788, 0.005569]
      fnn: [0.7782, 0.005573]
      deepfm: [0.7792, 0.005588]
      ipnn: [0.7817, 0.005549]
      pin: [0.7822, 0.005547]
      cin: [0.7730, 0.005592]
      xdeepfm: [0.7804, 0.005555]
      fgcnn: [0.7785, 0.005612]
      autogroup: [0.7859, 0.005528]
      xcrossnet: [0.7872, 0.005507]
      XCrossNet: [0.7872, 0.005507]
