# Kaggle's Avazu set under FCN's protocol: data.train=DIR/train.gz
extends: [../shared/protocol.yaml, data.yaml]
data:
  min_count: 2
  split: {by: stratified, valid: 0.1, test: 0.1}
  published:
    source: FCN
    rows: {train: 32343172, valid: 4042897, test: 4042898}
    table_rows: 3750999
    note: FCN also counts a padding row for each of the 24 fields.
