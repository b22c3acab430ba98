"""Queries for the alert worker and for approval links."""

from collections.abc import Generator

from owl_ledger.model.json_codec import decode_stored_json, encode_json
from owl_ledger.store.database import Database, Row
lazy from owl_ledger.model.entries import RefusalEntry


def iterate_alert_entries(db: Database, start: int, end: int) -> Generator[Row]:
    """Yield the seq, kind and body of each entry from seq `start` to before `end` that can raise an alert."""
    kinds = "kind IN ('refusal', 'payment', 'amendment', 'owner') AND body IS NOT NULL"
    return db.iterate_rows(
        f"SELECT seq, kind, body FROM entries WHERE seq >= ? AND seq < ? AND {kinds} ORDER BY seq", (start, end)
    )


def find_refusal_entry(db: Database, seq: int) -> RefusalEntry | None:
    rows = db.fetch_all("SELECT body FROM entries WHERE seq = ? AND kind = 'refusal' AND body IS NOT NULL", (seq,))
    return decode_stored_json(rows[0][0]) if rows else None


def find_decision_after(db: Database, seq: int, refusal_id: str) -> str | None:
    """Return "approved" or "rejected" if an entry after `seq` decided the refusal `refusal_id`."""
    sql = "SELECT body FROM entries WHERE seq > ? AND kind IN ('owner', 'release') AND instr(body, ?) > 0"
    rows = db.fetch_all(f"{sql} ORDER BY seq LIMIT 1", (seq, f'"answers":{encode_json(refusal_id)}'))
    return str(decode_stored_json(rows[0][0])["answer"]) if rows else None


def count_pending_reviews(db: Database) -> tuple[int, int]:
    """Return the number of calls pending approval and of payments pending review."""
    held = "SELECT count(*) FROM refusals WHERE state = 'held'"
    calls, payments = db.fetch_all(f"SELECT ({held}), (SELECT count(*) FROM payments WHERE review IS NOT NULL)")[0]
    return calls, payments


def get_change_marker(db: Database) -> Row:
    """Return a value that changes with each payment, amendment and refusal, but not with other calls."""
    return db.fetch_all("SELECT (SELECT max(file_bytes) FROM head), (SELECT max(at) FROM refusals)")[0]
