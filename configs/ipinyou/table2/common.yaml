# What the models of the XCrossNet paper's Table 2 share on iPinYou.
extends: [../data_paper.yaml, ../../shared/table2.yaml]

train:
  table_l2: 1e-6
