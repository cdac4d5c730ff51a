"""Keep a worse model from replacing the one that is serving."""
