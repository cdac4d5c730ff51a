"""A day of retraining: which run it continues, whether it may ship, and the job itself."""
