"""Turn raw files into encoded batches. Nothing here imports torch."""
