"""The bundle format, and scoring with it. Nothing here imports torch."""
