"""Answer with a page of items from the whole catalogue."""
