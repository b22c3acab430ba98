"""Adapters that translate each agent host's events into ledger calls."""
