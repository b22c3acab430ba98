"""Totals, statements, exports and reconciliation."""
