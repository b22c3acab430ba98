"""Statement file readers."""
