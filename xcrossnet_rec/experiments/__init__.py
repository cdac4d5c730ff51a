"""Which model, which settings, and why: `compare`, `tune`, `explain` and their reports."""
