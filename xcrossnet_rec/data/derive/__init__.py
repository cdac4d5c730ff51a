"""Columns that a log does not hold itself."""
