"""Turn a number into a dense value, a field of buckets, or both."""
