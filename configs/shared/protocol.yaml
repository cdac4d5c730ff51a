# A published protocol must not follow the data, or move with a release's defaults. These are the
# values of all that a protocol does not mention.
data:
  buckets: none
  bins: 32
  min_count: 2
  min_oov_share: 0
  trend: false
  split: {by: stratified, time: null}
