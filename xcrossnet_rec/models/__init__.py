"""One file a model, and a registry. Plain torch: a model knows nothing of ranks or files."""
