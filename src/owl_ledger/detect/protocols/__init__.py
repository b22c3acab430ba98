"""Encodings that a rule's paths can't read: BOLT 11 invoices, EVM call data, x402 and MPP headers."""
