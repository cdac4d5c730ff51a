"""Define the bundle format, and score with it. Nothing here imports torch."""
