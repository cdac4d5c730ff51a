"""Run block-wise work on threads or on Ray."""
