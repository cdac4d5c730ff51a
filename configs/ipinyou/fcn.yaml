# FCN with its authors' settings for iPinYou.
extends: [data_fcn.yaml, ../shared/fcn.yaml]

model:
  name: fcn
  ecn_layers: 4
  lcn_layers: 3
  ecn_dropout: 0.2
  lcn_dropout: 0.2
  batch_norm: true

train:
  batch_size: 4096
  table_l2: 1e-3
