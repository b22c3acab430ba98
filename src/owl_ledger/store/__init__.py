"""The database and the JSONL file."""
