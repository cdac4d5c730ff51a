# MovieLens-1M under FCN's protocol: data.train=DIR/ratings.dat, beside users.dat and movies.dat.
# A rating above 3 is positive, and ratings of 3 are dropped.
extends: ../shared/protocol.yaml
data:
  adapter: ml1m
  format:
    separator: "::"
    names: [user_id, movie_id, rating, timestamp]
  min_count: 1
  missing_is_oov: true
  split: {by: stratified, valid: 0.1, test: 0.1}
  published:
    source: FCN
    rows: {train: 591209, valid: 73901, test: 73902}
    table_rows: 9751
    note: FCN also counts a padding row for each of the 7 fields.
  columns:
    user_id: category
    gender: category
    age: category
    occupation: category
    movie_id: category
    decade: category  # inferred: FCN says "release", and its table rows leave room for ten values
    genres: {kind: list, max_length: 5, pooling: mean}
