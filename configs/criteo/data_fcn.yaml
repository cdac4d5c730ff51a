# Kaggle's Criteo set under FCN's protocol: data.train=DIR/train.txt
extends: [../shared/protocol.yaml, data.yaml]
data:
  buckets: fcn  # the scaled numbers stay, for the models that have a use for them
  min_count: 10
  missing_is_oov: true
  split: {by: stratified, valid: 0.1, test: 0.1}
  published:
    source: FCN
    rows: {train: 36672493, valid: 4584062, test: 4584062}
    table_rows: 910747
    note: FCN also counts a padding row for each of the 39 fields.
