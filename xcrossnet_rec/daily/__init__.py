"""Retrain on one day's logs, and deploy the result unless it is worse."""
