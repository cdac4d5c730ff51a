"""The HTTP server. Nothing here imports torch."""
