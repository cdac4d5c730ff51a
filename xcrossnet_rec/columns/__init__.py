"""The kinds of column. Nothing here imports torch."""
