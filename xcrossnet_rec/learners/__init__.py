"""What learns: a network on sharded tables, or anything else that can fit, score and export."""
