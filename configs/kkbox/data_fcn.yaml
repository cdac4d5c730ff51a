# KKBox under FCN's protocol: data.train=DIR/train.csv, beside songs.csv, song_extra_info.csv
# and members.csv.
extends: ../shared/protocol.yaml
data:
  adapter: kkbox
  label: target
  min_count: 10
  missing_is_oov: true
  split: {by: stratified, valid: 0.1, test: 0.1}
  published:
    source: FCN
    rows: {train: 5901932, valid: 737743, test: 737743}
    table_rows: 91756
    note: FCN also counts a padding row for each of the 13 fields.
  columns:
    msno: category
    song_id: category
    source_system_tab: category
    source_screen_name: category
    source_type: category
    city: category
    gender: category
    registered_via: category
    language: category
    country: category  # the first two letters of isrc
    age_band: category  # bd by tens up to 60, and missing outside 1 to 95
    genre_ids: {kind: list, max_length: 3, pooling: mean}
    artist_name: {kind: list, max_length: 3, pooling: mean}
