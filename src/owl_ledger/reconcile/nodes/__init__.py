"""Statements built from a blockchain node."""
