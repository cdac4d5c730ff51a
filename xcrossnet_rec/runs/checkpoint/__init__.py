"""Sharded checkpoints: safetensors and JSON, written through `torch.distributed.checkpoint`."""
