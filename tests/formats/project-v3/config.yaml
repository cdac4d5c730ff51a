data:
  train: rows.csv
  cache: cache
  label: clicked
  group: user
  columns:
    price: number
    time:
      kind: timestamp
      trend: true
    user:
      kind: category
      hash_size: 8
    item:
      kind: category
      table: items
    seen:
      kind: sequence
      table: items
      target: item
      max_length: 3
    tags:
      kind: list
      pooling: sum
    liked:
      kind: sequence
      table: items
      target: item
      max_length: 2
      from_log:
        by: user
        item: item
        where: clicked
    item_rate:
      kind: counter
      by: item
      of: clicked
    taste:
      kind: vector
      length: 2
    city:
      kind: category
      serve_as: oslo
    item_by_city:
      kind: cross
      of:
      - item
      - city
      hash_size: 8
  split:
    by: time
    valid: 0.25
  labels:
    clicked: binary
    shown:
      kind: number
      weight: 0.5
  joins:
  - files: users.csv
    key: user
  lag: 1h
  min_oov_share: 0.05
model:
  name: fm
  embedding_dim: 4
train:
  batch_size: 32
  dense_lr: 0.02
  table_lr: 0.05
  device: cpu
  threads: 1
checkpoint:
  keep: 1
