# What the models of the XCrossNet paper's Table 2 share on Criteo.
extends: [../data_paper.yaml, ../../shared/table2.yaml]
