"""Serve a bundle over HTTP. Nothing here imports torch."""
