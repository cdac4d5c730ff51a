"""Read files of each format as blocks of raw rows."""
