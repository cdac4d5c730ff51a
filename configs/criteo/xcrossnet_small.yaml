# The best known settings for Criteo samples of under a million rows. They suit every model:
# change model.name alone.
extends: data.yaml

data:
  min_count: 5
  buckets: quantile
  bins: 16

model:
  name: xcrossnet
  embedding_dim: 8
  first_order: true
  hidden: [128, 64]
  product_size: 32
  attention_size: 16

train:
  batch_size: 512
  epochs: 12
  patience: 2
  table_decay: 0.002
  average_steps: 100
