"""Write-behind projection of the tables `activity` and `activity_counts`.

SQLite commits an activity entry that the guard never looks up without its rows. Such pending entries always follow
the last row of `activity`, so no cursor is stored. They are projected before any other activity entry, by a signing
transaction that defers none itself, whenever the entry count passes a multiple of BATCH_SIZE, and before a query.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Final

from owl_ledger.log import get_logger
from owl_ledger.model.errors import UnavailableError
from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.store.database import Database, Row, count_entries
from owl_ledger.store.rows import build_activity_row

BATCH_SIZE: Final = 256
_SELECT_PENDING: Final = """
    SELECT seq, body FROM entries WHERE kind = 'activity' AND body IS NOT NULL AND seq < ?
    AND seq > (SELECT CASE WHEN max(seq) > ? THEN max(seq) ELSE ? END FROM activity) ORDER BY seq"""
_UPSERT_COUNT: Final = """
    INSERT INTO activity_counts VALUES (?, ?, ?, ?, ?) ON CONFLICT (day, tool, chain) DO UPDATE
    SET calls = activity_counts.calls + excluded.calls, errors = activity_counts.errors + excluded.errors"""


def can_defer(entry: Mapping[str, object]) -> bool:
    return "call_key" not in entry and "inner_key" not in entry and "call_id" not in entry


def get_batch_start(entry_count: int) -> int:
    """Return the lowest seq that can be pending in a ledger with `entry_count` committed entries."""
    return entry_count - entry_count % BATCH_SIZE


def insert_activity_rows(db: Database, rows: list[Row]) -> None:
    counts: dict[Row, tuple[int, int]] = {}
    for _, timestamp, tool, _, chain, is_failed, *_ in rows:
        key = (timestamp[:10], tool, chain or "")
        call_count, error_count = counts.get(key, (0, 0))
        counts[key] = (call_count + 1, error_count + (is_failed or 0))
    if rows:
        db.execute_many("INSERT INTO activity VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        db.execute_many(_UPSERT_COUNT, [(*key, *values) for key, values in counts.items()])


def load_pending_rows(db: Database, start_seq: int, end_seq: int) -> list[Row]:
    rows = []
    for seq, body in db.fetch_all(_SELECT_PENDING, (end_seq, start_seq - 1, start_seq - 1)):
        with suppress(LookupError, TypeError, ValueError):  # A corrupt entry is for `owl verify` to report.
            rows.append(build_activity_row(seq, decode_stored_json(body)))
    return rows


def project_pending_activity(db: Database) -> None:
    """Run inside a write transaction that has appended nothing."""
    entry_count = count_entries(db)
    insert_activity_rows(db, load_pending_rows(db, get_batch_start(entry_count), entry_count))


def catch_up_activity(db: Database) -> None:
    """Call before reading either table, outside any transaction. Only pending entries need the write lock."""
    entry_count = count_entries(db) if db.is_local else 0
    pending_rows = load_pending_rows(db, get_batch_start(entry_count), entry_count) if entry_count else []
    if not pending_rows:
        return
    try:
        db.begin_write(durable=False)
        try:
            project_pending_activity(db)
            db.commit()
        finally:
            db.rollback()
    except UnavailableError as error:
        get_logger(__name__).warning(f"{error} The latest {len(pending_rows)} calls are stored, but not listed.")
