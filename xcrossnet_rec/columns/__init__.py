"""Define the kinds of column and their encoder. Nothing here imports torch."""
