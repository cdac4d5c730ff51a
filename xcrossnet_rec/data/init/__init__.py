"""Draft a config from a sample of a user's files."""
