"""Users' sequences of items, as they are stored, trained on and evaluated."""
