"""The embedding store on TorchRec, with its batches, sharding plans and optimizers."""

from xcrossnet_rec.install import require_training_stack

require_training_stack()
