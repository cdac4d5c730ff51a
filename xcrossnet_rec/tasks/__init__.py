"""Define what is predicted: labels, losses and metrics."""
