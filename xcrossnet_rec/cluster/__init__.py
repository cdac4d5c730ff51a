"""Launch and coordinate a job's ranks, and define the TorchX components."""
