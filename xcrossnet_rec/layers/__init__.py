"""Interaction layers, in plain torch."""
