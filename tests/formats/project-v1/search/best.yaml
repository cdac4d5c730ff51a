data:
  train: rows.csv
  valid: null
  test: null
  format:
    type: auto
    separator: null
    names: []
    quoted: true
    encoding: utf-8
    decimal: null
    missing:
    - NA
    - N/A
    - n/a
    - '#N/A'
    - <NA>
    - NaN
    - nan
    - 'null'
    - 'NULL'
    - None
    - \N
    bad_rows: refuse
  adapter: null
  side_files: {}
  published: null
  label: clicked
  positive: []
  negative: []
  weight: null
  group: user
  columns:
    price:
      kind: number
    time:
      kind: timestamp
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
  scale: log
  fill: null
  clip: 5.0
  buckets: none
  bins: 32
  min_count: 2
  max_size: null
  hash_size: 0
  missing_is_oov: false
  frequency_dense: true
  max_waiting: 1000000
  split:
    by: stratified
    valid: 0.25
    test: 0.1
    seed: 0
    time: null
    time_format: null
  negative_sampling:
    keep: null
    positive_rate: null
    splits: train
    correct: null
  cache: cache
  workers: null
  chunk_mb: 32.0
model:
  name: fm
  embedding_dim: 4
  dropout: 0.0
  embedding_dropout: 0.0
  field_dropout: 0.0
  embedding_norm: none
  numeric_segments: 0
  first_order: false
  dense_inputs: true
  start_at_base_rate: true
train:
  seed: 0
  epochs: null
  max_steps: null
  batch_size: 32
  init_from: null
  dense_lr: 0.02
  dense_eps: 1.0e-08
  dense_l2: 0.0
  clip_norm: null
  table_optimizer: rowwise_adagrad
  table_lr: 0.3
  table_eps: null
  table_init_std: 0.01
  table_decay: 0.0
  table_l2: 0.0
  clip_tables: false
  average_steps: 0
  sweep_every: null
  warmup_steps: 0
  schedule: constant
  final_rate: 0.0
  plateau_patience: null
  plateau_factor: 0.1
  validate_every: null
  monitor: auc
  patience: 2
  device: cpu
  precision: fp32
  compile: false
  threads: 1
  profile: false
  timeout_seconds: 300
sharding:
  type: auto
  tables: {}
  table_dtype: fp32
  host_tables: []
  cache_fraction: 0.2
  collectives: fp32
checkpoint:
  every_steps: null
  keep: 1
compare:
  title: null
  models: []
  model_configs: null
  settings: {}
  variants: {}
  grid: {}
  sweeps: {}
  seeds: 3
  finalist_seeds: null
  baseline: null
  paper: null
  datasets: {}
  data_folder: data
  jobs:
    scheduler: null
    at_once: null
    options: {}
    scheduler_options: {}
tune:
  trials: 2
  metric: logloss
  space: {}
  prune: true
  seed: 0
  minutes: null
