"""Embedding tables on TorchRec: batches, sharding plans, optimizers and decay."""

from xcrossnet_rec.install import require_training_stack

require_training_stack()
