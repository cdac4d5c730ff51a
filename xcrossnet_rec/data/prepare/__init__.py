"""From raw files to a cache entry: stage, split, fit and write."""
