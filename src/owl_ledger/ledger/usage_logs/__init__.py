"""Spending that is never a tool call, and is imported from ClawRouter's usage log."""

from typing import Final

SERVICE: Final = "ClawRouter"
LOG_DIRECTORY: Final = "~/.openclaw/blockrun/logs"
