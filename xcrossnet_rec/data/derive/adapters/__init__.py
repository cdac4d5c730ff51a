"""One adapter for each benchmark whose raw files need joins or derived columns."""
