"""Numbers: a dense value, a field of buckets, or both."""
