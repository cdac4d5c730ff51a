"""Turn a run into a bundle."""
