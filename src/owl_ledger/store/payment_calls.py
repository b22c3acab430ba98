"""The tool calls that belong to a payment's request."""

from typing import Final

from owl_ledger.model.entries import ActivityEntry
from owl_ledger.model.json_codec import JsonObject, decode_stored_json, encode_json
from owl_ledger.store.database import Database
from owl_ledger.store.rows import to_index_key

MAX_ENTRY_DISTANCE: Final = 5000  # Bounds the scan, because no index covers a session's entries.
_SELECT_CALLS: Final = """SELECT a.seq, e.body FROM activity a JOIN entries e ON e.seq = a.seq
    WHERE a.session = ? AND a.token = ? AND a.seq > ? AND a.seq < ? AND e.body IS NOT NULL"""
_SELECT_NEXT_CALL: Final = """SELECT e.body FROM activity a CROSS JOIN entries e
    WHERE e.seq = a.seq AND a.seq > ? AND a.seq < ? ORDER BY a.seq LIMIT 1"""
_SELECT_TURNS: Final = """SELECT seq, body FROM entries
    WHERE seq > ? AND seq < ? AND kind = 'turn' AND instr(body, ?) > 0 ORDER BY seq DESC"""


def find_paying_call(db: Database, payment_seq: int, payment_id: str) -> ActivityEntry | None:
    """Return the call that reported the payment, unless it has been archived. One transaction appends both."""
    for (body,) in db.fetch_all(_SELECT_NEXT_CALL, (payment_seq, payment_seq + MAX_ENTRY_DISTANCE)):
        entry: ActivityEntry = decode_stored_json(body)
        if payment_id in entry.get("payments", ()):
            return entry
    return None


def load_preceding_calls(
    db: Database, payment_seq: int, context: JsonObject, token: str, limit: int
) -> list[JsonObject]:
    """Return up to `limit` earlier calls of the payment's request, oldest first."""
    session = context.get("session_key")
    if not session:
        return []
    scope, min_seq = (to_index_key(session), token), payment_seq - MAX_ENTRY_DISTANCE
    # The request's turns are consecutive. A background payment may be recorded during a later request.
    start_seq, end_seq = None, payment_seq
    for seq, body in db.fetch_all(_SELECT_TURNS, (min_seq, payment_seq, encode_json(session))):
        turn = decode_stored_json(body)
        if turn["session"] != session or turn.get("token", "") != token:
            continue
        if turn["request"] == context.get("user_request"):
            start_seq = seq
        elif start_seq is None:
            end_seq = seq
        else:
            break
    bounds = (min_seq if start_seq is None else start_seq, end_seq)
    preceding = db.fetch_all(f"{_SELECT_CALLS} ORDER BY a.seq DESC LIMIT ?", (*scope, *bounds, limit))
    return [decode_stored_json(body) for _, body in reversed(preceding)]
