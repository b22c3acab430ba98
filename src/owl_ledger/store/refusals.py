"""Look up refused calls."""

from hashlib import sha256
from typing import Final

from owl_ledger.model.entries import Refusal
from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.store.database import Database
from owl_ledger.store.rows import to_index_key

_SELECT: Final = "SELECT e.body, r.seq, r.times, r.state FROM refusals r CROSS JOIN entries e WHERE e.seq = r.seq"


def _select_refusals(db: Database, clauses: str, *params: object) -> list[Refusal]:
    refusals = []
    for body, seq, times, state in db.fetch_all(f"{_SELECT} {clauses}", params):
        refusal: Refusal = decode_stored_json(body) | {"seq": seq, "times": times, "state": state}
        # The id is a hash of the call, its violation codes and its price.
        refusal["version"] = sha256(ascii((refusal["id"], state, refusal["earlier"])).encode()).hexdigest()[:16]
        refusals.append(refusal)
    return refusals


def find_by_id(db: Database, refusal_id: str) -> Refusal | None:
    return next(iter(_select_refusals(db, "AND r.id = ?", to_index_key(refusal_id))), None)


def find_by_payment(db: Database, payment_id: str, limit: int) -> list[Refusal]:
    return _select_refusals(db, "AND r.earlier = ? ORDER BY r.seq LIMIT ?", to_index_key(payment_id), limit)


def has_concurrent_duplicate(db: Database, payment_id: str) -> bool:
    """Whether a denied duplicate had the same call id, so that a "never ran" report could mean either call."""
    return any(refusal["twin"] for refusal in find_by_payment(db, payment_id, 100))


def list_latest(
    db: Database, since: str, limit: int, token_name: str | None, *, held_only: bool = False
) -> list[Refusal]:
    state_clause = "AND r.state = 'held'" if held_only else ""
    clauses = f"{state_clause} AND r.at >= ? AND r.token = coalesce(?, r.token) ORDER BY r.at DESC LIMIT ?"
    return _select_refusals(db, clauses, since, token_name, limit)
