"""Look up open reservations. Only `load_open_reservations` reads them all."""

from typing import Final

from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.store.database import Database
from owl_ledger.store.rows import to_index_key
lazy from owl_ledger.model.entries import Reservation

_SELECT: Final = "SELECT e.body FROM holds h CROSS JOIN entries e WHERE e.seq = h.seq"
_SELECT_BY_KEY: Final = """
    SELECT e.body FROM reservation_keys k CROSS JOIN holds h CROSS JOIN entries e
    WHERE h.id = k.id AND e.seq = h.seq AND k.key = ?"""
_MAX_MATCHES: Final = 10


def _select_reservations(db: Database, sql: str, *params: object) -> list[Reservation]:
    return [decode_stored_json(body) for (body,) in db.fetch_all(sql, params)]


def load_open_reservations(db: Database, session: str = "") -> list[Reservation]:
    """Return all, oldest first, or those whose session has the index key `session`."""
    if session:
        return _select_reservations(db, f"{_SELECT} AND h.session = ? ORDER BY h.seq", session)
    return _select_reservations(db, f"{_SELECT} ORDER BY h.seq")


def find_by_id(db: Database, reservation_id: str) -> Reservation | None:
    return next(iter(_select_reservations(db, f"{_SELECT} AND h.id = ?", to_index_key(reservation_id))), None)


def find_by_call_id(db: Database, token_name: str, session: str, call_id: str) -> list[Reservation]:
    sql = f"{_SELECT} AND h.session = ? AND h.token = ? AND h.call_id = ? ORDER BY h.seq"
    return _select_reservations(db, sql, to_index_key(session), token_name, to_index_key(call_id))


def find_by_key(db: Database, key: str, token_name: str, session: str | None = None) -> list[Reservation]:
    """Return the reservations of one token, oldest first."""
    if session is None:
        return _select_reservations(db, f"{_SELECT_BY_KEY} AND h.token = ? ORDER BY h.seq", key, token_name)
    sql = f"{_SELECT_BY_KEY} AND k.session = ? AND h.token = ? ORDER BY h.seq"
    return _select_reservations(db, sql, key, to_index_key(session), token_name)


def sample_paying_by_key(db: Database, key: str, token_name: str, session: str) -> list[Reservation]:
    """Return a bounded number of reservations with legs: first from `session`, then from any."""
    sql, limit = f"{_SELECT_BY_KEY} AND h.payment_count > 0", f"LIMIT {_MAX_MATCHES}"
    in_session = f"{sql} AND k.session = ? AND h.token IN ('', ?) {limit}"
    return [
        *_select_reservations(db, in_session, key, to_index_key(session), token_name),
        *_select_reservations(db, f"{sql} {limit}", key),
    ]


def find_older_than(db: Database, timestamp: str, limit: int) -> list[Reservation]:
    # SQLite compiles a statement with a bound LIMIT again on every call.
    return _select_reservations(db, f"{_SELECT} AND h.at <= ? ORDER BY h.at LIMIT {limit:d}", timestamp)


def count_payments_since(db: Database, timestamp: str) -> int:
    return int(db.fetch_all("SELECT sum(payment_count) FROM holds WHERE at > ?", (timestamp,))[0][0] or 0)
