# FCN with its authors' settings for KKBox.
extends: [data_fcn.yaml, ../shared/fcn.yaml]

model:
  name: fcn
  embedding_dim: 128
  ecn_layers: 4
  lcn_layers: 2
  ecn_dropout: 0.1
  lcn_dropout: 0.3
  batch_norm: true

train:
  batch_size: 10000
  table_l2: 5e-4
