"""Build queries from typed filters."""

lazy from datetime import UTC, tzinfo

from owl_ledger.model.errors import UsageError
from owl_ledger.model.local_time import is_date_only, parse_local_timestamp, resolve_time_range
from owl_ledger.model.query import ActivityQuery, PaymentQuery
from owl_ledger.model.timestamps import parse_end_timestamp, parse_timestamp


def build_payment_query(
    starts: str | None = None, ends: str | None = None, zone: tzinfo | None = None, **filters: str | None
) -> PaymentQuery:
    """Both bounds are inclusive. A date is a day of the ledger's time zone; a time without an offset is in `zone`."""
    start = parse_local_timestamp(starts, "The first date", zone) if starts else ""
    last = parse_local_timestamp(ends, "The last date", zone) if ends else ""
    end = last and parse_end_timestamp(last, "The last date")
    if is_date_only(last) and not last.startswith("9999"):
        end = end[: len(last)]
    if start and end and (time_range := resolve_time_range(start, end, zone)).start >= time_range.end:
        raise UsageError(f"The first date {starts!r} is after the last date {ends!r}.")
    return PaymentQuery(start, end, **{name: value for name, value in filters.items() if value})


def build_utc_payment_query(starts: str | None = None, ends: str | None = None, **filters: str | None) -> PaymentQuery:
    """As `build_payment_query`, in UTC, for Spend Ledger's interfaces."""
    return PaymentQuery(
        parse_timestamp(starts, "The first date") if starts else "",
        parse_end_timestamp(ends, "The last date") if ends else "",
        **{name: value for name, value in filters.items() if value},
    )


def build_activity_query(since: str | None = None, zone: tzinfo | None = UTC, **filters: str | None) -> ActivityQuery:
    """`since` is in `zone` unless it has an offset."""
    start = parse_local_timestamp(since, "The date to start from", zone) if since else ""
    query = ActivityQuery(
        start and resolve_time_range(start, "", zone).start, **{name: value for name, value in filters.items() if value}
    )
    if query.status not in ("", "ok", "error"):
        raise UsageError(f"The status is {query.status[:60]!r}: it must be ok or error.")
    return query
