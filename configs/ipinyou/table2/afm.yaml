extends: common.yaml

model:
  name: afm
  temperature: 1
  attention_size: 256
  attention_l2: 0.1  # inferred: the cell spans the three data sets
