extends: common.yaml

model:
  name: ffm
  field_aware_dim: 4
