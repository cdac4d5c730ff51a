"""Train on rows as they arrive, and publish the model as it changes."""
