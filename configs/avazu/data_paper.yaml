# Kaggle's Avazu set under the XCrossNet paper's protocol: data.train=DIR/train.gz
extends: [../shared/protocol.yaml, data.yaml]
data:
  min_count: 20  # inferred from the number of features
  split: {by: stratified, valid: 0.08, test: 0.2}  # 80% "to training and validation"
  published:
    source: Qu et al. 2018
    rows: {train: 32343173, test: 8085794}
    table_rows: 645195
    note: The rows are 80% and 20% of the set. The first figure includes those that validate here.
  columns:
    hour: {parts: [day, hour, weekday]}
