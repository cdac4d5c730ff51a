# FCN with its authors' settings for Avazu.
extends: [data_fcn.yaml, ../shared/fcn.yaml]

model:
  name: fcn
  heads: 4
  ecn_layers: 4
  lcn_layers: 5
  batch_norm: true

train:
  batch_size: 10000
