"""The interface of a learner, and those that are no network: trees, linear models and blends."""
