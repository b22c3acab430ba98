"""Read operations. Commands, MCP tools and pages all use these, so their figures agree."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple
lazy from datetime import datetime, tzinfo
lazy from zoneinfo import ZoneInfo

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.model.errors import InvalidInputError, NotFoundError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json
from owl_ledger.model.query import ActivityQuery, Page, PaymentQuery, Sum
from owl_ledger.model.record import PaymentRecord, get_section
from owl_ledger.store import database, totals
from owl_ledger.store.payment_search import (
    QueryScope,
    get_page_bounds,
    load_page_by_sequence,
    load_page_by_time,
    parse_cursor,
)
from owl_ledger.store.reservations import load_open_reservations
lazy from owl_ledger.store import activity, payments, refusals
lazy from owl_ledger.store.activity_projection import catch_up_activity
lazy from owl_ledger.store.jsonl_mirror import list_numbered_lines
lazy from owl_ledger.store.payment_calls import find_paying_call, load_preceding_calls
lazy from owl_ledger.store.search_index import find_first_candidates, find_search_candidates

MAX_PAGE_SIZE: Final = 2000
MAX_SCANNED_PAYMENTS: Final = 50_000
_MAX_SUMMED_CANDIDATES: Final = 200  # Summing more takes longer than the rest of a page.
_MAX_PAGE_CANDIDATES: Final = 20_000
_MIN_TIMESTAMP: Final = "0001-01-01T00:00:00.000Z"
_PRECEDING_CALL_COUNT: Final = 10


def _validate_page_size(limit: int) -> int:
    if not 0 < limit <= MAX_PAGE_SIZE:
        raise InvalidInputError(f"A page holds from 1 to {MAX_PAGE_SIZE} rows, not {limit}.")
    return limit


def _iterate_pages(load_page: Callable[[str, int], Page], limit: int | None) -> Iterator[Any]:
    cursor = ""
    while limit is None or limit > 0:
        items, cursor = load_page(cursor, min(limit or MAX_PAGE_SIZE, MAX_PAGE_SIZE))
        yield from items
        if not cursor:
            return
        limit = limit and limit - len(items)


def _filter_visible(context: LedgerContext, entries: Iterable[Any]) -> list[JsonObject]:
    return [entry for entry in entries if context.visible_token in (None, entry.get("token", ""))]


def _build_scope(context: LedgerContext, query: PaymentQuery) -> QueryScope:
    candidate_seqs = find_search_candidates(context.home, context.db, text) if (text := query.text.strip()) else None
    return QueryScope(context.visible_token, context.load_settings().zone, candidate_seqs)


@operation("agent", name="time_zone")
def get_time_zone_name(context: LedgerContext) -> str:
    """Return the ledger's IANA time zone, or "" if it uses the machine's."""
    return context.load_settings().timezone


def load_time_zone(context: LedgerContext) -> tzinfo | None:
    return ZoneInfo(name) if (name := get_time_zone_name(context)) else None


def describe_time_zone(context: LedgerContext) -> str:
    return get_time_zone_name(context) or f"the machine's time zone ({datetime.now().astimezone():%Z})"


@operation("agent", name="payment_page")
def get_payment_page(
    context: LedgerContext,
    query: PaymentQuery,
    cursor: str = "",
    limit: int = 50,
    newest_first: bool = True,
    oldest_first: bool = False,
) -> Page:
    """Return payments with their amendments applied. With neither order, they are in recording order."""
    _validate_page_size(limit)
    if not (newest_first or oldest_first):
        return load_page_by_sequence(context.db, query, _build_scope(context, query), cursor, limit)
    scope, is_descending = QueryScope(context.visible_token, context.load_settings().zone), not oldest_first
    if text := query.text.strip():
        bounds = get_page_bounds(query, scope.zone, cursor, is_descending=is_descending)
        candidate_count = 2 * limit + 100
        while candidate_count <= _MAX_PAGE_CANDIDATES and (
            candidates := find_first_candidates(
                context.home, context.db, text, candidate_count, bounds, is_descending=is_descending
            )
        ):
            narrowed_scope = QueryScope(scope.token, scope.zone, candidates.seqs)
            page = load_page_by_time(context.db, query, narrowed_scope, cursor, limit, is_descending=is_descending)
            if candidates.end_hour is None or (
                page.cursor and candidates.is_complete_through(parse_cursor(page.cursor)[0])
            ):
                return page
            candidate_count *= 4
    return load_page_by_time(context.db, query, scope, cursor, limit, is_descending=is_descending)


def iterate_payments(
    context: LedgerContext,
    query: PaymentQuery,
    *,
    newest_first: bool = False,
    oldest_first: bool = False,
    limit: int | None = None,
) -> Iterator[PaymentRecord]:
    return _iterate_pages(
        lambda cursor, size: get_payment_page(context, query, cursor, size, newest_first, oldest_first), limit
    )


@operation("agent", name="payment_sums")
def sum_payments(context: LedgerContext, query: PaymentQuery, by: str = "all", by_day: bool = False) -> list[Sum]:
    """Sum by all, day, month, utc_day, service, skill, tool, agent, payee or tag:KEY, in recording order.

    A month is named by its first date. `by_day` splits each group by the days of the ledger's time zone.
    """
    scope = _build_scope(context, query)
    if by not in ("day", "month"):
        return totals.compute_sums(context.db, query, scope, by, "day" if by_day else None)
    sums = totals.compute_sums(context.db, query, scope, "all", "day" if by_day or by == "day" else "month")
    return [total._replace(group=total.day and f"{total.day[:7]}-01" if by == "month" else total.day) for total in sums]


@operation("agent", name="payment_story")
def get_payment_details(context: LedgerContext, payment_id: str) -> JsonObject:
    """Return the `payment`, its `amendments`, refused `repeats`, own `call` and request's `calls_before`."""
    db = context.db
    catch_up_activity(db)
    stored = payments.find_by_id(db, payment_id)
    if stored is None or not _filter_visible(context, [stored.record]):
        raise NotFoundError(f"No payment has the id {payment_id[:80]!r}.")
    record = stored.record
    preceding_calls = load_preceding_calls(
        db, stored.seq, get_section(record, "context"), record.get("token", ""), _PRECEDING_CALL_COUNT
    )
    return {
        "payment": record,
        "amendments": [decode_stored_json(body) for _, body in payments.load_amendment_entries(db, stored.seq)],
        "repeats": _filter_visible(context, refusals.find_by_payment(db, payment_id, 100)),
        "calls_before": [call for call in preceding_calls if call["timestamp"] <= record["timestamp"]],
        "call": find_paying_call(db, stored.seq, payment_id),
    }


@operation("agent", name="refused_calls")
def list_refusals(context: LedgerContext, since: str = "", limit: int = 50, held_only: bool = False) -> list[Any]:
    """Return refused calls, newest first. `held_only` selects those pending approval."""
    return refusals.list_latest(
        context.db, since, _validate_page_size(limit), context.visible_token, held_only=held_only
    )


@operation("agent", name="running_calls")
def list_running_calls(context: LedgerContext) -> list[JsonObject]:
    """Return the open reservations of calls that may pay."""
    return _filter_visible(context, [entry for entry in load_open_reservations(context.db) if entry["legs"]])


class JsonlChunk(NamedTuple):
    text: str  # Empty after the last line.
    next_entry: int


@operation("viewer", name="payment_lines")
def read_jsonl_chunk(context: LedgerContext, first_entry: int = 0) -> JsonlChunk:
    """Return lines of `transactions.jsonl`, byte for byte. A PostgreSQL ledger has no such file."""
    lines = list_numbered_lines(context.db, first_entry, MAX_PAGE_SIZE)
    return JsonlChunk("".join(f"{body}\n" for _, body in lines), lines[-1][0] + 1 if lines else first_entry)


def iterate_jsonl_chunks(context: LedgerContext) -> Iterator[bytes]:
    chunk = read_jsonl_chunk(context)
    while chunk.text:
        yield chunk.text.encode()
        chunk = read_jsonl_chunk(context, chunk.next_entry)


@operation("viewer", name="activity_page")
def get_activity_page(context: LedgerContext, query: ActivityQuery, cursor: str = "", limit: int = 20) -> Page:
    """Return rows in OWL's shape, newest first."""
    catch_up_activity(context.db)
    return activity.list_activity_page(context.db, query, cursor, _validate_page_size(limit))


def iterate_activity(context: LedgerContext, query: ActivityQuery, *, limit: int | None = None) -> Iterator[JsonObject]:
    return _iterate_pages(lambda cursor, size: get_activity_page(context, query, cursor, size), limit)


@operation("viewer", name="activity_stats")
def get_activity_stats(context: LedgerContext, since: str = "") -> JsonObject:
    """Return `total`, `errors`, `by_tool` and `by_chain`, largest first."""
    catch_up_activity(context.db)
    return activity.compute_activity_stats(context.db, since)


@operation("reporter", name="write_fault")
def get_integrity_error(context: LedgerContext) -> str | None:
    """Return why payments are denied if the last checkpoint is invalid. Raise if the store is not writable."""
    context.load_settings()
    with context.open_transaction() as transaction:
        return transaction.get_integrity_error()


@operation("viewer", name="entry_count")
def get_entry_count(context: LedgerContext) -> int:
    """Every change adds an entry, so the count also serves as a version."""
    return database.count_entries(context.db)


@operation("viewer", name="quick_since")
def get_search_cutoff(context: LedgerContext, query: PaymentQuery) -> str:
    """Return the timestamp from which a page of `query` is fast, or "" if its totals are fast too."""
    text = query.text.strip()
    candidates = find_first_candidates(context.home, context.db, text, _MAX_SUMMED_CANDIDATES) if text else None
    if candidates and candidates.end_hour is None:
        return ""
    scope = QueryScope(context.visible_token, context.load_settings().zone)
    if candidates and scope.token is None and query == PaymentQuery(query.starts, query.ends, text=query.text):
        return query.starts or _MIN_TIMESTAMP  # Nothing else rejects its candidates, so the index fills any page.
    return totals.find_scan_cutoff(context.db, query, scope, MAX_SCANNED_PAYMENTS)
