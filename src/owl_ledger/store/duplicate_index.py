"""Look up earlier payments by duplicate key. Each lookup is an index probe, independent of the ledger's size."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import batched, compress
from typing import Final, Literal, NamedTuple

from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.store.database import Database
from owl_ledger.store.rows import to_index_key
lazy from owl_ledger.model.record import PaymentRecord

type _LazyRecord = PaymentRecord  # A NamedTuple evaluates its annotations, which would import it in every hook.

RECEIPT_TOOL_PREFIX: Final = "receipt_tool:"  # Of the state keys of tools that have returned a protocol receipt.
_KEY_BATCH_SIZE: Final = 8
_MAX_MATCHES: Final = 10  # More than one, because a transfer key is the same in every currency.
# `state > 'free'` selects 'paid' and 'unknown' as one index range, which is faster than IN.
_IS_KEY_KNOWN: Final = """EXISTS (SELECT 1 FROM memory WHERE key = ? AND state > 'free')
                          OR EXISTS (SELECT 1 FROM reservation_keys WHERE key = ?)"""
_SELECT_INDEXED: Final = """
    SELECT m.payment, m.session, coalesce(p.amended, e.body) FROM {} m
    CROSS JOIN payments p CROSS JOIN entries e WHERE p.seq = m.payment AND e.seq = m.payment"""


class CallLookup(NamedTuple):
    """Everything that a call without a payment needs, from one statement."""

    entry_count: int
    has_history: bool  # The call or its tool has paid before.
    has_reservation: bool  # Its session has an open reservation.
    delivery: str | None  # The delivery of the latest activity entry for this call key.
    has_proxy: bool  # The MCP proxy has logged at least one call.


class IndexedPayment(NamedTuple):
    seq: int
    session: str
    record: _LazyRecord


@lru_cache(maxsize=64)
def _build_lookup_sql(key_count: int, tool_count: int) -> str:
    receipt_tools = f"OR EXISTS (SELECT 1 FROM state WHERE key IN ({', '.join('?' * tool_count)}))"
    return f"""
        SELECT (SELECT max(seq) + 1 FROM entries),
               EXISTS (SELECT 1 FROM memory WHERE key IN ({", ".join("?" * key_count)})
                       AND state > 'free') {receipt_tools if tool_count else ""},
               EXISTS (SELECT 1 FROM holds WHERE session = ? AND token = ?),
               (SELECT delivery FROM activity WHERE call_key = ? ORDER BY seq DESC LIMIT 1),
               EXISTS (SELECT 1 FROM activity WHERE inner_key IS NOT NULL)"""


def build_receipt_tool_key(tool: str) -> str:
    return RECEIPT_TOOL_PREFIX + to_index_key(tool)


def look_up_call(
    db: Database, token_name: str, session: str, call_key: str | None, keys: Sequence[str], tools: Sequence[str] = ()
) -> CallLookup:
    params = (*keys, *map(build_receipt_tool_key, tools), to_index_key(session), token_name, call_key)
    return CallLookup._make(db.fetch_all(_build_lookup_sql(len(keys), len(tools)), params)[0])


def _select_indexed(db: Database, table: str, clauses: str, *params: object) -> list[IndexedPayment]:
    rows = db.fetch_all(f"{_SELECT_INDEXED.format(table)} {clauses}", params)
    return [IndexedPayment(seq, session, decode_stored_json(body)) for seq, session, body in rows]


def find_in_session(
    db: Database, key: str, state: Literal["paid", "unknown"], session: str, token_name: str, limit: int = _MAX_MATCHES
) -> list[IndexedPayment]:
    """A session belongs to one token, but manual entries and payments without a token are in every token's."""
    clauses = f"""AND m.key = ? AND m.state = ? AND m.session = ? AND (p.token IN ('', ?) OR p.source = 'manual')
                  ORDER BY m.payment DESC LIMIT {limit:d}"""
    return _select_indexed(db, "memory", clauses, key, state, to_index_key(session), token_name)


def find_latest(
    db: Database, key: str, state: Literal["paid", "unknown"], limit: int = _MAX_MATCHES
) -> list[IndexedPayment]:
    """Search all sessions, and return the newest first."""
    table = f"(SELECT * FROM memory WHERE key = ? AND state = ? ORDER BY payment DESC LIMIT {limit:d})"
    return _select_indexed(db, table, "ORDER BY m.payment DESC", key, state)


def find_by_call_key(db: Database, call_key: str) -> list[IndexedPayment]:
    return _select_indexed(db, "memory", "AND m.key = ? ORDER BY m.payment", call_key)


def filter_known_keys(db: Database, keys: Sequence[str]) -> list[str]:
    """Return the `keys` of any open reservation or paid or unknown payment. A new payment has none."""
    known_keys: list[str] = []
    for batch in batched(keys, _KEY_BATCH_SIZE, strict=False):
        params = [key for key in batch for _ in range(2)]
        known_keys += compress(batch, db.fetch_all(f"SELECT {', '.join([_IS_KEY_KNOWN] * len(batch))}", params)[0])
    return known_keys
