"""Apply an entry to the derived tables. Replaying all entries rebuilds them."""

from typing import Final

from owl_ledger.model.json_codec import encode_json
from owl_ledger.store import rows
from owl_ledger.store.activity_projection import insert_activity_rows
from owl_ledger.store.database import Database
lazy from owl_ledger.model.entries import Entry
lazy from owl_ledger.store.reservation_projection import delete_reservation, insert_reservation

_UPSERT_REFUSAL: Final = """
    INSERT INTO refusals VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
    SET seq = excluded.seq, at = excluded.at, times = refusals.times + 1,
        state = excluded.state, earlier = excluded.earlier"""
_UPSERT_STATE: Final = """
    INSERT INTO state VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE SET seq = excluded.seq, value = excluded.value"""


def project_entry(db: Database, seq: int, entry: Entry) -> None:
    """Payments and amendments go through `payment_projection` instead."""
    if entry["entry"] == "activity":
        insert_activity_rows(db, [rows.build_activity_row(seq, entry)])
        return
    if entry["entry"] == "join" or entry["entry"] == "release":
        delete_reservation(db, entry["id"])
    if entry["entry"] == "reserve" or entry["entry"] == "join":
        insert_reservation(db, seq, entry)
    project_refusals_and_state(db, seq, entry)


def project_refusals_and_state(db: Database, seq: int, entry: Entry) -> None:
    if entry["entry"] == "refusal":
        db.execute(_UPSERT_REFUSAL, rows.build_refusal_row(seq, entry))
    elif (entry["entry"] == "release" or entry["entry"] == "owner") and "answers" in entry:
        db.execute("UPDATE refusals SET state = ? WHERE id = ?", (entry["answer"], entry["answers"]))
    for key, value in rows.get_state_changes(entry).items():
        if value is None:
            db.execute("DELETE FROM state WHERE key = ?", (key,))
        else:
            db.execute(_UPSERT_STATE, (key, seq, encode_json(value)))
