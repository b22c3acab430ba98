"""Classify the outcome of a tool call."""
