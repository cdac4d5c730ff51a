"""What is predicted: labels, losses and metrics."""
