extends: common.yaml

model:
  name: ipnn
  hidden: [500, 500, 500, 500, 500]
  norm: layer  # inferred: the cell spans the three data sets
