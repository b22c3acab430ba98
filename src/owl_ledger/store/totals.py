"""Exact sums of payments: from the running totals where they suffice, otherwise by a scan."""

from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Final, Literal
lazy from datetime import date

from owl_ledger.model.errors import UsageError
from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.model.local_time import TimeRange, resolve_time_range
from owl_ledger.model.money import EXACT, ZERO
from owl_ledger.model.query import PaymentQuery, Sum
from owl_ledger.model.timestamps import DAY, HOUR, format_timestamp, to_unix_time
from owl_ledger.store.database import Database, Row
from owl_ledger.store.payment_search import (
    QueryScope,
    build_where_clause,
    get_exact_filters,
    get_time_range,
    is_reference,
)

_SELECT_TOTALS: Final = (
    "bucket, currency, amount, payments, unpriced, first_seq FROM totals WHERE payments > 0 AND grain = ?"
)
# Each granularity, its duration in seconds, and the length of the timestamp prefix that identifies a period.
_GRANULARITIES: Final = (("day", DAY, 10), ("hour", HOUR, 13))
_GROUP_EXPRESSIONS: Final = {
    "all": "''",
    "service": "service",
    "skill": "skill",
    "tool": "tool",
    "agent": "agent",
    "payee": "coalesce(payee, service)",
    "tags": "coalesce(tags, '{}')",
    "utc_day": "substr(at, 1, 10)",
}
_UNDATED: Final = TimeRange("", "0", "", "0")


def compute_sums(
    db: Database, query: PaymentQuery, scope: QueryScope, group_by: str, period: Literal["day", "month"] | None
) -> list[Sum]:
    """`group_by` is all, utc_day, service, skill, tool, agent, payee or tag:KEY. `period` splits each group."""
    kind, _, tag_key = group_by.partition(":")
    kind = "tags" if kind == "tag" and tag_key else group_by
    if kind not in _GROUP_EXPRESSIONS or group_by == "tags":
        raise UsageError(f"Payments cannot be grouped by {group_by[:60]!r}.")
    time_range = get_time_range(query, scope.zone)
    sums = []
    for day, day_range in _split_into_periods(db, scope, time_range, period) if period else [("", time_range)]:
        rows = _load_sum_rows(db, query, scope, kind, day_range)
        if tag_key:
            rows = ((decode_stored_json(tags).get(tag_key, ""), *values) for tags, *values in rows)
        sums += _merge_sums(rows, day)
    return sorted(sums, key=lambda total: total.first_seq)


def _split_into_periods(
    db: Database, scope: QueryScope, time_range: TimeRange | None, period: str
) -> Iterator[tuple[str, TimeRange | None]]:
    """Yield the first date of each local day or month that may have payments, with its part of `time_range`."""
    bounds = time_range or resolve_time_range("", "", scope.zone)
    source = "totals WHERE grain = 'day' AND"
    if scope.candidate_seqs is not None:
        source = f"(SELECT substr(at, 1, 10) AS period FROM payments p WHERE {scope.build_candidate_clause()}) d WHERE"
    periods = db.fetch_all(
        f"SELECT DISTINCT period FROM {source} period >= ? AND period <= ?",
        (min(bounds.start, bounds.date_only_start)[:10], max(bounds.end, bounds.date_only_end)[:10]),
    )
    ordinals = {date.fromisoformat(utc_day).toordinal() + offset for (utc_day,) in periods for offset in (-1, 0, 1)}
    days = [date.fromordinal(ordinal) for ordinal in sorted(ordinals) if 1 <= ordinal <= date.max.toordinal()]
    for first_day in days if period == "day" else dict.fromkeys(day.replace(day=1) for day in days):
        next_ordinal = first_day.toordinal() + (1 if period == "day" else 31)
        end = date.fromordinal(next_ordinal) if next_ordinal <= date.max.toordinal() else None
        end_text = "" if end is None else str(end if period == "day" else end.replace(day=1))
        yield str(first_day), resolve_time_range(str(first_day), end_text, scope.zone).intersect_with(bounds)
    if time_range is None:
        yield "", _UNDATED


def _select_granularity(
    query: PaymentQuery, scope: QueryScope, kind: str, time_range: TimeRange | None
) -> Literal["time", "names"] | None:
    """Return the running totals that suffice. They are keyed by time or by name, never by both."""
    filters = {name for name, value in query._asdict().items() if value} - {"bucket", "currency", "starts", "ends"}
    names = {"service", "skill", "tool"}
    if scope.token is not None or time_range is _UNDATED:
        return None
    if time_range is None and kind != "utc_day":
        return "names" if filters <= names.intersection(get_exact_filters(query)) and kind in (*names, "all") else None
    has_uniform_bounds = time_range is None or time_range[:2] == time_range[2:]
    return "time" if not filters and kind in ("all", "utc_day") and has_uniform_bounds else None


def _load_sum_rows(
    db: Database, query: PaymentQuery, scope: QueryScope, kind: str, time_range: TimeRange | None
) -> Iterable[Row]:
    granularity = _select_granularity(query, scope, kind, time_range)
    if granularity is None:
        return _scan_payments(db, query, scope, kind, time_range)
    if time_range:
        return _sum_time_range(db, query, kind, time_range.start, time_range.end)
    if granularity == "time":
        return _load_totals(db, query, "period", "day")
    return _load_totals(db, query, _GROUP_EXPRESSIONS[kind], "names")


def _load_totals(db: Database, query: PaymentQuery, group: str, granularity: str, *periods: str) -> Iterable[Row]:
    filters = get_exact_filters(query)
    where = "".join(f" AND {name} = ?" for name in filters) + " AND period >= ? AND period < ?" * bool(periods)
    return db.fetch_all(f"SELECT {group}, {_SELECT_TOTALS}{where}", (granularity, *filters.values(), *periods))


def find_scan_cutoff(db: Database, query: PaymentQuery, scope: QueryScope, max_count: int) -> str:
    """Return the timestamp from which `query` scans `max_count` payments, or "" if it scans fewer in all."""
    time_range = get_time_range(query, scope.zone)
    if _select_granularity(query, scope, "all", time_range) or query.session or is_reference(db, query.text.strip()):
        return ""
    if scope.candidate_seqs is not None:
        return ""
    review = query.status if query.status in ("unknown", "unverified") else query.review
    where, params = build_where_clause(db, PaymentQuery(review=review), QueryScope(), time_range)
    sql = f"SELECT at FROM payments p WHERE {where} ORDER BY at DESC LIMIT 1 OFFSET ?"
    rows = db.fetch_all(sql, [*params, max_count])
    return str(rows[0][0]) if rows else ""


def _sum_time_range(
    db: Database, query: PaymentQuery, kind: str, start: str, end: str, level: int = 0
) -> Iterator[Row]:
    """Yield whole days from the totals, then whole hours at the edges, then partial hours from the payments."""
    if start >= end:
        return
    if level == len(_GRANULARITIES):
        yield from _scan_payments(db, query, QueryScope(), kind, TimeRange(start, end, start, end))
        return
    granularity, seconds, prefix_length = _GRANULARITIES[level]
    first_period, end_period = -(-to_unix_time(start) // seconds), to_unix_time(end) // seconds
    if first_period >= end_period:
        yield from _sum_time_range(db, query, kind, start, end, level + 1)
        return
    inner_start, inner_end = format_timestamp(first_period * seconds), format_timestamp(end_period * seconds)
    group = "''" if kind == "all" else "substr(period, 1, 10)"
    yield from _load_totals(db, query, group, granularity, inner_start[:prefix_length], inner_end[:prefix_length])
    yield from _sum_time_range(db, query, kind, start, inner_start, level + 1)
    yield from _sum_time_range(db, query, kind, inner_end, end, level + 1)


def _scan_payments(
    db: Database, query: PaymentQuery, scope: QueryScope, kind: str, time_range: TimeRange | None
) -> Iterator[Row]:
    where, params = build_where_clause(db, query, scope, time_range)
    # Prices repeat, so the database counts each amount and only distinct amounts are multiplied here.
    sql = (
        f"SELECT {_GROUP_EXPRESSIONS[kind]}, bucket, currency, amount, count(*), min(seq) FROM payments p WHERE {where}"
    )
    for *key, amount, count, first_seq in db.iterate_rows(f"{sql} GROUP BY {'1, ' * (kind != 'all')}2, 3, 4", params):
        total = ZERO if amount is None else EXACT.multiply(Decimal(amount), count)
        yield *key, total, count, count if amount is None else 0, first_seq


def _merge_sums(rows: Iterable[Row], day: str) -> list[Sum]:
    merged: dict[Row, Row] = {}
    for group, bucket, currency, amount, count, unpriced_count, seq in rows:
        total, total_count, total_unpriced, first_seq = merged.get((group, bucket, currency), (ZERO, 0, 0, seq))
        total = EXACT.add(total, Decimal(amount))
        merged[group, bucket, currency] = (
            total,
            total_count + count,
            total_unpriced + unpriced_count,
            min(first_seq, seq),
        )
    return [Sum._make((*key, *values, day)) for key, values in merged.items()]
