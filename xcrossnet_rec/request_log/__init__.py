"""What a server showed and what came of it, as Parquet files that training reads."""
