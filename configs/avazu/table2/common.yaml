# What the models of the XCrossNet paper's Table 2 share on Avazu.
extends: [../data_paper.yaml, ../../shared/table2.yaml]

model:
  embedding_dim: 40
