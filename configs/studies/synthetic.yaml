# The ablations on clicks whose interactions are known (xcrossnet_rec/data/synth.py).
#   xcrossnet synth --rows 200000 --out clicks.tsv
#   xcrossnet compare configs/studies/synthetic.yaml data.train=clicks.tsv --out DIR
extends: [../shared/protocol.yaml, ../shared/plain.yaml, ../criteo/data.yaml, ablations.yaml]

model:
  embedding_dim: 8
  product_size: 32
  attention_size: 16
  cross_layers: 3
  hidden: [64, 64]

train:
  epochs: 2
  validate_every: 125
  batch_size: 512
  dense_lr: 3e-3
  table_lr: 0.1
  table_eps: 1e-3

sharding:
  type: none

compare:
  title: XCrossNet's ablations on synthetic clicks
  seeds: 3
