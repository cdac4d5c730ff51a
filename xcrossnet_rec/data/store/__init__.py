"""The cache of encoded rows, and batches from it."""
