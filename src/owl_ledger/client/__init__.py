"""The library that hosts and users call."""
