"""Notifications and the background worker. Hooks never import this package."""
