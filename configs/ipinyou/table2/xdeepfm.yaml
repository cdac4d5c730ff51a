extends: common.yaml

model:
  name: xdeepfm
  hidden: [300, 300, 300]
  maps: [100, 100, 100]  # inferred: the depth is illegible
  norm: layer  # inferred: the cell spans the three data sets
