"""The ledger's calendar. A timestamp's date is in the ledger's time zone; a date without a time stays that date."""

from typing import Final, NamedTuple
lazy from datetime import date, datetime, timedelta, tzinfo

from owl_ledger.model.errors import UsageError
from owl_ledger.model.timestamps import MAX_TIMESTAMP, format_timestamp, normalize_timestamp, parse_datetime

# 10:00 UTC has the same date from UTC-10 to UTC+13. Other index timestamps are longer: they have milliseconds.
_DATE_ONLY_SUFFIX: Final = "T10:00:00Z"
DATE_ONLY_INDEX_LENGTH: Final = len(f"2026-03-01{_DATE_ONLY_SUFFIX}")


class TimeRange(NamedTuple):
    """Half-open bounds on index timestamps. Date-only payments have their own, which differ only in extreme zones."""

    start: str
    end: str
    date_only_start: str
    date_only_end: str

    def intersect_with(self, other: TimeRange) -> TimeRange:
        return TimeRange(
            max(self.start, other.start),
            min(self.end, other.end),
            max(self.date_only_start, other.date_only_start),
            min(self.date_only_end, other.date_only_end),
        )


def is_date_only(timestamp: object) -> bool:
    return isinstance(timestamp, str) and len(timestamp.strip()) <= len("2026-03-01")


def to_index_timestamp(timestamp: object) -> str | None:
    """Return the text by which a payment sorts and falls into periods, or None if `timestamp` is not ISO 8601."""
    normalized = normalize_timestamp(timestamp)
    if normalized is timestamp or normalized is None or not is_date_only(timestamp):
        return normalized
    return normalized[:10] + _DATE_ONLY_SUFFIX


def to_local_date(timestamp: object, zone: tzinfo | None) -> date | None:
    """`zone` None is the machine's time zone."""
    instant = parse_datetime(timestamp)
    if instant is None:
        return None
    return instant.date() if is_date_only(timestamp) or not 1 < instant.year < 9999 else instant.astimezone(zone).date()


def resolve_time_range(start: str, end: str, zone: tzinfo | None) -> TimeRange:
    """Each bound is empty, a timestamp, or a date, which means midnight in `zone`."""
    starts, ends = _resolve_bound(start or "0001-01-01T00:00:00.000Z", zone), _resolve_bound(end or MAX_TIMESTAMP, zone)
    return TimeRange(starts[0], ends[0], starts[1], ends[1])


def _resolve_bound(bound: str, zone: tzinfo | None) -> tuple[str, str]:
    instant = parse_datetime(bound) if is_date_only(bound) else None
    if instant is None:
        return bound, bound
    day = instant.date()
    midnight = format_timestamp(instant.replace(tzinfo=zone if 1 < day.year < 9999 else instant.tzinfo).timestamp())
    previous_day = day - timedelta(days=day > date.min)
    separates_dates = f"{previous_day}{_DATE_ONLY_SUFFIX}" < midnight <= f"{day}{_DATE_ONLY_SUFFIX}"
    return midnight, midnight if separates_dates else str(day)


def get_month_range(month: str) -> tuple[str, str]:
    """Return the first dates of `month` (such as 2026-03) and of the next month."""
    first = parse_datetime(f"{month}-01") if len(month) == len("2026-03") and month[4] == "-" else None
    if first is None or not 1970 <= first.year < 9999:
        raise UsageError(f"The month is {month[:60]!r}: write it as 2026-03.")
    return f"{first:%Y-%m-%d}", f"{first + timedelta(days=31):%Y-%m}-01"


def parse_local_timestamp(text: str, field_name: str, zone: tzinfo | None) -> str:
    """Return a typed date as a date, and a typed time as a UTC timestamp. A time without an offset is in `zone`."""
    instant = parse_datetime(text)
    if instant is None:
        raise UsageError(
            f"{field_name} is {text[:60]!r}, which is not a date: write it as 2026-03-01 or 2026-03-01T12:00:00Z."
        )
    if is_date_only(text):
        return str(instant.date())
    if datetime.fromisoformat(text.strip().upper()).tzinfo is None and 1 < instant.year < 9999:
        instant = instant.replace(tzinfo=zone)
    return format_timestamp(instant.timestamp())
