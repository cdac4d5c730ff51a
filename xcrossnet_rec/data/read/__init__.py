"""Files of each format, as blocks of raw rows."""
