"""Embedding tables on TorchRec: batches, sharding plans, optimizers and decay."""
