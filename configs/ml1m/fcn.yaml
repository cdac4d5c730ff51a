# FCN with its authors' settings for MovieLens-1M.
extends: [data_fcn.yaml, ../shared/fcn.yaml]

model:
  name: fcn
  ecn_layers: 3
  lcn_layers: 4
  ecn_dropout: 0.2
  lcn_dropout: 0.1
  batch_norm: true

train:
  batch_size: 4096
  table_l2: 1e-2
