"""Look up the activity entries that the guard needs, newest first."""

from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.store.database import Database
from owl_ledger.store.rows import to_index_key
lazy from owl_ledger.model.entries import ActivityEntry


def _select_entries(db: Database, clauses: str, *params: object) -> list[ActivityEntry]:
    sql = f"SELECT e.body FROM activity a CROSS JOIN entries e WHERE e.seq = a.seq AND {clauses}"
    return [decode_stored_json(body) for (body,) in db.fetch_all(sql, params)]


def find_denials(db: Database, call_key: str) -> list[ActivityEntry]:
    return _select_entries(db, "a.call_key = ? AND a.delivery = 'denied' ORDER BY a.seq DESC LIMIT 100", call_key)


def find_proxied_calls(db: Database, arguments_key: str, since: str) -> list[ActivityEntry]:
    return _select_entries(db, "a.inner_key = ? AND a.at >= ? ORDER BY a.at DESC LIMIT 20", arguments_key, since)


def find_running_calls(db: Database, token_name: str, session: str, since: str) -> list[ActivityEntry]:
    clauses = "a.at >= ? AND a.delivery = 'running' AND a.token = ? AND a.session = ? ORDER BY a.at DESC"
    return _select_entries(db, clauses, since, token_name, to_index_key(session))
