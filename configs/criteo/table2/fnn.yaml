extends: common.yaml

model:
  name: fnn
  hidden: [700, 700, 700, 700, 700]
  norm: layer  # inferred: the cell spans the three data sets
