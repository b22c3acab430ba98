"""Timestamps: UTC text with milliseconds, whose lexical order is chronological."""

import time
from functools import lru_cache
from typing import Final
lazy from datetime import UTC, datetime

from owl_ledger.model.errors import InvalidInputError, UsageError

MINUTE: Final = 60
HOUR: Final = 60 * MINUTE
DAY: Final = 24 * HOUR
MAX_TIMESTAMP: Final = "9999-12-31T23:59:59.999Z"
_UNIT_SECONDS: Final = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}


def format_timestamp(seconds: float) -> str:
    """Format a Unix time as `2026-03-01T12:00:00.120Z`."""
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{_format_whole_seconds(whole_seconds)}.{milliseconds:03d}Z"


@lru_cache(maxsize=8)
def _format_whole_seconds(seconds: int) -> str:
    return "{:04d}-{:02d}-{:02d}T{:02d}:{:02d}:{:02d}".format(*time.gmtime(seconds))


def parse_datetime(text: object) -> datetime | None:
    """Parse an ISO date or time, in UTC unless it has an offset. Return None if `text` is neither."""
    if not isinstance(text, str):
        return None
    try:
        parsed = datetime.fromisoformat(text.strip().upper())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except ValueError, OverflowError:
        return None


def normalize_timestamp(text: object) -> str | None:
    if (
        type(text) is str
        and text[4:20:3] == "--T::."
        and text[23:] == "Z"
        and text[20:23].isdigit()
        and text[11:13] != "24"
    ):
        try:  # Most inputs are canonical, and need only validation.
            datetime.fromisoformat(text)
        except ValueError:
            return None
        return text
    parsed = parse_datetime(text)
    return None if parsed is None else parsed.isoformat(timespec="milliseconds")[:-6] + "Z"


def to_unix_time(text: str) -> float:
    parsed = parse_datetime(text)
    if parsed is None:
        raise InvalidInputError(f"{text[:60]!r} is not a time.")
    return parsed.timestamp()


def parse_timestamp(text: object, field_name: str) -> str:
    timestamp = normalize_timestamp(text)
    if timestamp is None:
        raise UsageError(
            f"{field_name} is {str(text)[:60]!r}, which is not a date: write it as 2026-03-01 or 2026-03-01T12:00:00Z."
        )
    return timestamp


def parse_end_timestamp(text: str, field_name: str) -> str:
    """Return the first timestamp after the inclusive end `text`. A date includes its whole day."""
    last_timestamp = parse_timestamp(text, field_name)
    if last_timestamp.startswith("9999"):
        return MAX_TIMESTAMP
    return format_timestamp(to_unix_time(last_timestamp) + (DAY if len(text.strip()) <= len("2026-03-01") else 0.001))


def parse_duration(text: str) -> int:
    """Return the seconds in `90s`, `15m`, `1h`, `2d` or `1w`."""
    count, unit = text.strip()[:-1], text.strip()[-1:].lower()
    if not (count.isascii() and count.isdigit() and len(count) < 7 and int(count) and unit in _UNIT_SECONDS):
        raise UsageError(f"{text[:60]!r} is not a length of time: write it as 90s, 15m, 1h, 2d or 1w.")
    return int(count) * _UNIT_SECONDS[unit]
