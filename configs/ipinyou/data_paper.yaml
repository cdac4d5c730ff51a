# iPinYou's seasons 2 and 3 under the XCrossNet paper's protocol. The files are as in data_fcn.yaml.
extends: data_fcn.yaml
data:
  min_count: 1  # inferred from the number of features
  published:
    source: Qu et al. 2018
    table_rows: 937670
