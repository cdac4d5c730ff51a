extends: common.yaml

model:
  name: fnn
  hidden: [300, 300, 300]
  norm: layer  # inferred: the cell spans the three data sets
