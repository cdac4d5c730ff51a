"""Ranks, launching them, and the TorchX components."""
