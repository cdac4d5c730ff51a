"""Find columns that know their rows' outcome. `init` leaves them out, and `prepare` stops."""
