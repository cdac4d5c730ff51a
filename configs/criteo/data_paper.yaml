# A week of the 1 TB log under the XCrossNet paper's protocol (Qu et al. 2018):
#   'data.train=[DIR/day_6.gz, ..., DIR/day_12.gz]' data.test=DIR/day_13.gz
extends: [../shared/protocol.yaml, data.yaml]
data:
  buckets: quantile
  bins: 100  # inferred: the paper gives no number
  min_count: 20
  split: {by: stratified, valid: 0.05}  # the paper names no validation split
  negative_sampling: {positive_rate: 0.5, splits: all, correct: false}
  published:
    source: Qu et al. 2018
    rows: {train: 86883012, test: 12733031}
    positive_rate: 0.5
    table_rows: 1178909
    note: The published training rows include those that validate here.
