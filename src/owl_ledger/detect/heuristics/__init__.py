"""Heuristic detection for tools that have no rule."""
