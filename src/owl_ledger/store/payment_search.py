"""Filter and paginate payments, so that any number of them can be streamed."""

import re
from typing import Final
lazy from datetime import tzinfo

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import encode_json
from owl_ledger.model.local_time import DATE_ONLY_INDEX_LENGTH, TimeRange, resolve_time_range
from owl_ledger.model.money import format_decimal, to_decimal
from owl_ledger.model.query import Page, PaymentQuery
from owl_ledger.model.timestamps import MAX_TIMESTAMP
from owl_ledger.store.database import Database
from owl_ledger.store.rows import to_index_key, to_reference_key, to_search_text
lazy from owl_ledger.store import payments

_EXACT_FIELDS: Final = ("status", "source", "bucket", "currency", "tool", "session", "agent", "review")
SEARCH_COLUMNS: Final = ("p.service_words", "p.request_words", "p.skill_words", "lower(p.tool)", "lower(p.payee)")
_REFERENCE_COLUMNS: Final = ("id", "tx_hash", "confirmation_id", "idempotency_key")
_SELECT_BY_REFERENCE: Final = " UNION ALL ".join(
    f"SELECT seq FROM payments WHERE {name} = ?" for name in _REFERENCE_COLUMNS
)
_MIN_UNIQUE_REFERENCE_LENGTH: Final = 16  # A shorter key, such as "order", may also be a word in other payments.
_MIN_REFERENCE_PREFIX_LENGTH: Final = 6


class QueryScope:
    def __init__(
        self, token: str | None = None, zone: tzinfo | None = None, candidate_seqs: list[int] | None = None
    ) -> None:
        self.token = token  # Selects only the payments that this token wrote.
        self.zone = zone
        self.candidate_seqs = candidate_seqs  # A superset of the matches, from the search index.

    def build_candidate_clause(self) -> str:
        return f"p.seq IN ({', '.join(map(str, self.candidate_seqs or [-1]))})"


def get_exact_filters(query: PaymentQuery) -> dict[str, str]:
    """Return the columns that must equal a value. A service or skill in double quotes is an exact name."""
    fields = {name: getattr(query, name) for name in _EXACT_FIELDS} | {"currency": query.currency.upper()}
    for name, text in (("service", query.service), ("skill", query.skill)):
        fields[name] = text[1:-1] if text.startswith('"') and text.endswith('"') else ""
    return {name: to_index_key(value) for name, value in fields.items() if value}


def get_time_range(query: PaymentQuery, zone: tzinfo | None) -> TimeRange | None:
    return resolve_time_range(query.starts, query.ends, zone) if query.starts or query.ends else None


def build_where_clause(
    db: Database, query: PaymentQuery, scope: QueryScope, time_range: TimeRange | None, *, use_time_indexes: bool = True
) -> tuple[str, list[object]]:
    """Return a condition on `payments p`. `time_range` replaces the query's bounds."""
    # Through an index in time order, each page in sequence order would sort every match.
    use_time_indexes = use_time_indexes and scope.candidate_seqs is None  # Looking up the candidates is faster.
    index_blockers = dict.fromkeys(() if use_time_indexes else ("at", "service", "review"), " || ''")
    clauses: list[str] = ["1 = 1"]
    params: list[object] = []

    def add_clause(clause: str, *values: object) -> None:
        clauses.append(clause)
        params.extend(values)

    if time_range:
        start, end, date_only_start, date_only_end = time_range
        in_range = "p.at{0} >= ? AND p.at{0} < ?".format(index_blockers.get("at", ""))
        add_clause(in_range, min(start, date_only_start), max(end, date_only_end))
        if (start, end) != (date_only_start, date_only_end):
            clause = f"CASE WHEN length(p.at) <> {DATE_ONLY_INDEX_LENGTH} THEN {in_range} ELSE {in_range} END"
            add_clause(clause, *time_range)
    exact_filters = get_exact_filters(query)
    for name, value in exact_filters.items():
        add_clause(f"p.{name}{index_blockers.get(name, '')} = ?", value)
    for name in ("service", "skill"):
        if (substring := getattr(query, name)) and name not in exact_filters:
            add_clause(f"instr(p.{name}_words, ?) > 0", to_search_text(substring))
    if query.tool_substring:
        add_clause("instr(lower(p.tool), ?) > 0", to_search_text(query.tool_substring))
    if query.payee:
        add_clause("coalesce(p.payee, p.service) = ?", to_reference_key(query.payee))
    if query.tag:
        key, separator, value = query.tag.partition("=")
        member = encode_json({key: value})[1 : -1 if separator else -2]
        add_clause("(instr(p.tags, ?) = 1 OR instr(p.tags, ?) > 0)", f"{{{member}", f",{member}")
    # The next two clauses are redundant, and enable partial indexes.
    if query.session:
        add_clause("p.session <> ''")
    if use_time_indexes and query.status in ("unknown", "unverified"):
        add_clause("p.review = ?", query.status)
    if text := query.text.strip():
        clause, values = _build_search_clause(db, text)
        add_clause(clause, *values)
    if scope.candidate_seqs is not None:
        add_clause(scope.build_candidate_clause())
    if scope.token is not None:
        add_clause("p.token = ?", scope.token)
    return " AND ".join(clauses), params


def _build_reference_keys(text: str) -> list[str | None]:
    """Return `text` as each of _REFERENCE_COLUMNS would store it."""
    return [to_index_key(text), to_reference_key(text), to_reference_key(text), to_index_key(text)]


def is_reference(db: Database, text: str) -> bool:
    """Return whether `text` is a payment's complete id, hash or key, so that an index lookup suffices."""
    is_long = len(text) >= _MIN_UNIQUE_REFERENCE_LENGTH
    return is_long and bool(db.fetch_all(f"{_SELECT_BY_REFERENCE} LIMIT 1", _build_reference_keys(text)))


def _list_reference_prefixes(text: str) -> list[tuple[str, str]]:
    """Return each column with a prefix that `text` may be of it. Hexadecimal references are stored in lower case."""
    if len(text) < _MIN_REFERENCE_PREFIX_LENGTH or " " in text:
        return []
    key = to_index_key(text)
    prefixes = [(name, prefix) for name in _REFERENCE_COLUMNS for prefix in dict.fromkeys((key, key.lower()))]
    return [*prefixes, ("tx_hash", f"0x{key.lower()}")]


def find_reference_matches(db: Database, text: str, limit: int) -> set[int]:
    """Return the seqs of the payments with a reference that matches `text`, up to `limit` for each column."""
    rows = db.fetch_all(_SELECT_BY_REFERENCE, _build_reference_keys(text))
    for name, prefix in _list_reference_prefixes(text):
        sql = f"SELECT seq FROM payments WHERE {name} >= ? AND {name} < ? LIMIT ?"
        rows += db.fetch_all(sql, (prefix, f"{prefix}\U0010ffff", limit))
    return {seq for (seq,) in rows}


def parse_search_amount(text: str) -> tuple[str, str] | None:
    """Return the canonical amount and the currency, which may be "", of text such as `1,234.50 USD`."""
    match = re.fullmatch(r"[$€£]?(\d[\d,]*(?:\.\d+)?)(?: ([A-Za-z]{3,10}))?", text)
    amount = to_decimal(re.sub(r",(?=\d{3})", "", match[1]).replace(",", ".")) if match else None
    return None if match is None or amount is None else (format_decimal(amount), (match[2] or "").upper())


def _build_search_clause(db: Database, text: str) -> tuple[str, list[str | None]]:
    clauses, params = [f"p.seq IN ({_SELECT_BY_REFERENCE})"], _build_reference_keys(text)
    if is_reference(db, text):
        return clauses[0], params
    clauses += [f"instr({column}, ?) > 0" for column in SEARCH_COLUMNS]
    params += [to_search_text(text)] * len(SEARCH_COLUMNS)
    for name, prefix in _list_reference_prefixes(text):
        clauses.append(f"(p.{name} >= ? AND p.{name} < ?)")
        params += [prefix, f"{prefix}\U0010ffff"]
    if amount := parse_search_amount(text):
        clauses.append("(p.amount = ? AND ? IN ('', p.currency))")
        params += amount
    return f"({' OR '.join(clauses)})", params


def parse_cursor(cursor: str) -> tuple[str, int]:
    prefix, _, number = cursor.rpartition("_")
    if not (number.isascii() and number.isdigit() and len(number) < 19):
        raise InvalidInputError(f"{cursor[:60]!r} is not the cursor of a page.")
    return to_index_key(prefix), int(number)


def get_page_bounds(query: PaymentQuery, zone: tzinfo | None, cursor: str, *, is_descending: bool) -> tuple[str, str]:
    """Return inclusive bounds on the timestamps of the page at `cursor` and of the pages after it."""
    time_range = get_time_range(query, zone) or TimeRange("", MAX_TIMESTAMP, "", MAX_TIMESTAMP)
    start, end = min(time_range.start, time_range.date_only_start), max(time_range.end, time_range.date_only_end)
    if not cursor:
        return start, end
    timestamp = parse_cursor(cursor)[0]
    return (start, min(end, timestamp)) if is_descending else (max(start, timestamp), end)


def load_page_by_time(
    db: Database,
    query: PaymentQuery,
    scope: QueryScope,
    cursor: str,
    limit: int,
    *,
    is_descending: bool,
) -> Page:
    time_range = get_time_range(query, scope.zone)
    position = parse_cursor(cursor) if cursor else None
    if position and time_range:  # Otherwise SQLite seeks to the range's bound, and each page rescans the previous ones.
        time_range = time_range.intersect_with(
            TimeRange("", f"{position[0]}~", "", f"{position[0]}~")
            if is_descending
            else TimeRange(position[0], "~", position[0], "~")
        )
    where, params = build_where_clause(db, query, scope, time_range)
    operator, direction = ("<", "DESC") if is_descending else (">", "ASC")
    if position:
        where, params = f"{where} AND (p.at, p.seq) {operator} (?, ?)", [*params, *position]
    order = f"ORDER BY p.at {direction}, p.seq {direction} LIMIT ?"
    stored = payments.select_payments(db, f"WHERE {where} {order}", [*params, limit + 1])
    records = [payment.record for payment in stored[:limit]]
    if len(stored) <= limit:
        return Page(records)
    last_seq = stored[limit - 1].seq
    (timestamp,) = db.fetch_all("SELECT at FROM payments WHERE seq = ?", (last_seq,))[0]
    return Page(records, f"{timestamp}_{last_seq}")


def load_page_by_sequence(db: Database, query: PaymentQuery, scope: QueryScope, cursor: str, limit: int) -> Page:
    """The cursor holds the remaining range of entries, so payments that are appended meanwhile are excluded."""
    time_range = get_time_range(query, scope.zone)
    if cursor:
        prefix, last_seq = parse_cursor(cursor)
        first_seq = parse_cursor(prefix)[1]
    else:
        where, params = build_where_clause(db, PaymentQuery(), QueryScope(), time_range)
        sql = f"SELECT (SELECT min(seq) FROM payments p WHERE {where}), (SELECT max(seq) FROM payments p WHERE {where})"
        first_seq, last_seq = db.fetch_all(sql, params * 2)[0]
    where, params = build_where_clause(db, query, scope, time_range, use_time_indexes=False)
    clauses = f"WHERE p.seq >= ? AND p.seq <= ? AND {where} ORDER BY p.seq LIMIT ?"
    stored = payments.select_payments(db, clauses, [first_seq, last_seq, *params, limit + 1])
    next_cursor = f"{stored[limit].seq}_{last_seq}" if len(stored) > limit else ""
    return Page([payment.record for payment in stored[:limit]], next_cursor)
