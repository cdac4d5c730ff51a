"""Timestamps: a field for each part of the calendar."""
