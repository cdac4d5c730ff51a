"""Starting a command on many ranks: TorchX components, and the launcher that each node runs."""
