data:
  train: rows.csv
  cache: cache
  label: clicked
  group: user
  columns:
    price: number
    time: timestamp
    user:
      kind: category
      hash_size: 8
    item:
      kind: category
      table: items
    seen:
      kind: list
      table: items
    tags:
      kind: list
      pooling: sum
  split:
    valid: 0.25
model:
  name: fm
  embedding_dim: 4
train:
  batch_size: 32
  dense_lr: 0.02
  table_lr: 0.3
  device: cpu
  threads: 1
checkpoint:
  keep: 1
