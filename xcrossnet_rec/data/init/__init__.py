"""`init`: from a sample of the rows to a config that trains as it stands."""
