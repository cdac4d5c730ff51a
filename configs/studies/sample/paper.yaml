# The paper's studies, cut down for a Criteo sample of some 50,000 rows on one CPU core:
#   xcrossnet compare configs/studies/sample/rq1.yaml --out DIR \
#     data.train=train.txt data.valid=valid.txt data.test=test.txt
extends: ../criteo/paper.yaml

data:
  bins: 16
  min_count: 10
  negative_sampling: {positive_rate: null}

train:
  batch_size: 1000
  dense_lr: 3e-3
  table_lr: 3e-3
  epochs: 10
  patience: 1

compare:
  settings:
    model.embedding_dim: 8
    model.hidden: [64, 64, 64]
    model.product_size: 64
    model.attention_size: 32
  paper:
    departures:
      - A small sample of Criteo's Kaggle set stands in for a week of the 1 TB log.
      - XCrossNet's dense values are signed logarithms, standardised; the paper does not say.
