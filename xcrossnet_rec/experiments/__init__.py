"""Compare models, tune their settings, explain their scores and write reports."""
