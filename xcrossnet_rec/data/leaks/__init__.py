"""Columns that know the outcome of their rows. `init` leaves them out, and `prepare` stops."""
