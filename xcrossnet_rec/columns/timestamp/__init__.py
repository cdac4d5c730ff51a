"""Turn a timestamp into a field for each part of the calendar."""
