"""Score a whole catalogue for a user, in the same way for a run and for its bundle."""
