# FCN with its authors' settings for KDD12.
extends: [data_fcn.yaml, ../shared/fcn.yaml]

model:
  name: fcn
  ecn_layers: 4
  lcn_layers: 4
  batch_norm: true

train:
  batch_size: 10000
  table_l2: 1e-7
