"""Parsers for arguments and results."""
