"""Batch and time-range queries for imports and reconciliation."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Final

from owl_ledger.model.json_codec import JsonObject, decode_stored_json, encode_json
from owl_ledger.store.database import Database, Row
from owl_ledger.store.payments import SELECT_PAYMENTS, StoredPayment
from owl_ledger.store.rows import to_index_key, to_reference_key

_BATCH_SIZE: Final = 500
_PAGE_CACHE_KIB: Final = 64 * 1024


def enlarge_page_cache(db: Database) -> None:
    """Call before writing many payments: each updates a random page of the index of hashes."""
    if db.is_local:
        db.execute(f"PRAGMA cache_size = -{_PAGE_CACHE_KIB}")


def _select_in(db: Database, sql: str, values: Iterable[object]) -> Iterator[Row]:
    for batch in batched(values, _BATCH_SIZE, strict=False):
        yield from db.fetch_all(f"{sql} IN ({', '.join('?' * len(batch))})", batch)


def _decode_payments(rows: Iterable[Row]) -> Iterator[StoredPayment]:
    return (StoredPayment(seq, decode_stored_json(body)) for seq, body in rows)


def has_payments(db: Database) -> bool:
    return bool(db.fetch_all("SELECT 1 FROM payments LIMIT 1"))


def find_lines_by_id(db: Database, ids: Sequence[str]) -> dict[str, tuple[int, str]]:
    """Return the seq and the original line of each payment whose id is in `ids`."""
    names = {to_index_key(name): name for name in ids}
    sql = "SELECT p.id, p.seq, e.body FROM payments p JOIN entries e ON e.seq = p.seq WHERE p.id"
    return {names[name]: (seq, body) for name, seq, body in _select_in(db, sql, names)}


def load_payment_by_seq(db: Database, seq: int) -> StoredPayment:
    return next(_decode_payments(db.fetch_all(f"{SELECT_PAYMENTS} WHERE p.seq = ?", (seq,))))


def iterate_payments_between(db: Database, start_time: str, end_time: str) -> Iterator[StoredPayment]:
    """Yield the payments in [start_time, end_time), oldest first."""
    sql = f"{SELECT_PAYMENTS} WHERE p.at >= ? AND p.at < ? ORDER BY p.at"
    return _decode_payments(db.iterate_rows(sql, (start_time, end_time)))


def find_tool_payments_between(
    db: Database, start_time: str, end_time: str, before_seq: int
) -> Iterator[StoredPayment]:
    """Yield the non-manual payments in a time range that were recorded before `before_seq`."""
    sql = f"{SELECT_PAYMENTS} WHERE p.at >= ? AND p.at <= ? AND +p.seq < ? AND p.source <> 'manual'"
    return _decode_payments(db.fetch_all(sql, (start_time, end_time, before_seq)))


def find_payments_by_references(db: Database, references: Sequence[str]) -> Iterator[StoredPayment]:
    """Yield each payment whose hash, provider id or own id is in `references`, possibly more than once."""
    values = {to_reference_key(text) for text in references}
    for name in ("tx_hash", "confirmation_id", "id"):
        yield from _decode_payments(_select_in(db, f"{SELECT_PAYMENTS} WHERE p.{name}", values))


def find_logged_calls(db: Database, tool: str, call_id: str, start_time: str, end_time: str) -> list[JsonObject]:
    """Return the activity entries in a time range that have `call_id`, in any session."""
    sql = """SELECT e.body FROM activity a CROSS JOIN entries e
             WHERE e.seq = a.seq AND a.tool = ? AND a.at >= ? AND a.at <= ? AND instr(e.body, ?) > 0"""
    rows = db.fetch_all(sql, (to_index_key(tool), start_time, end_time, f'"call_id":{encode_json(call_id)[:-1]}'))
    return [decode_stored_json(body) for (body,) in rows]
