"""From raw files to encoded batches. Nothing here imports torch."""
