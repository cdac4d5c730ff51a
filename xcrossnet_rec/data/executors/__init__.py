"""Where block-wise work runs."""
