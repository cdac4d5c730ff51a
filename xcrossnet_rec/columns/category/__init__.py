"""Categories: a field, through a vocabulary or a hash."""
