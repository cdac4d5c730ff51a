"""Cache encoded rows, and read batches from them."""
