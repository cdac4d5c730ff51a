"""Turn raw files into a cache entry: stage, split, fit and encode."""
