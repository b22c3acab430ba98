"""Read the history that `owl policy test` replays, in order of time."""

from collections.abc import Iterator
from typing import Final

from owl_ledger.model.entries import ActivityEntry, RefusalEntry, Reservation
from owl_ledger.model.json_codec import decode_stored_json, encode_json
from owl_ledger.model.record import PaymentRecord
from owl_ledger.store.database import Database
from owl_ledger.store.payment_calls import MAX_ENTRY_DISTANCE

_SELECT_ACTIVITY: Final = "SELECT e.body FROM activity a CROSS JOIN entries e WHERE e.seq = a.seq"


def iterate_dated_payments(db: Database, since: str) -> Iterator[tuple[str, int, PaymentRecord]]:
    """Yield the index timestamp, seq and amended record of each payment with a valid date."""
    sql = """SELECT p.at, p.seq, coalesce(p.amended, e.body) FROM payments p CROSS JOIN entries e
             WHERE e.seq = p.seq AND p.at >= ? ORDER BY p.at, p.seq"""
    for timestamp, seq, body in db.iterate_rows(sql, (since or "0",)):
        yield timestamp, seq, decode_stored_json(body)


def iterate_completed_calls(db: Database, tool: str, since: str) -> Iterator[ActivityEntry]:
    sql = f"{_SELECT_ACTIVITY} AND a.tool = ? AND a.at >= ? AND a.delivery = 'ran' ORDER BY a.at, a.seq"
    return (decode_stored_json(body) for (body,) in db.iterate_rows(sql, (tool, since)))


def find_refusal_from(db: Database, first_seq: int) -> RefusalEntry | None:
    rows = db.fetch_all("SELECT body FROM entries WHERE seq >= ? AND kind = 'refusal' LIMIT 1", (first_seq,))
    return decode_stored_json(rows[0][0]) if rows else None


def find_reservation(db: Database, payment_seq: int, payment_id: str) -> Reservation | None:
    """Return the reservation that the payment settled, which has the same id."""
    sql = "SELECT body FROM entries WHERE seq < ? AND seq > ? AND kind = 'reserve' AND instr(body, ?) > 0"
    params = (payment_seq, payment_seq - MAX_ENTRY_DISTANCE, f'"id":{encode_json(payment_id)}')
    rows = db.fetch_all(f"{sql} ORDER BY seq DESC LIMIT 1", params)
    return decode_stored_json(rows[0][0]) if rows else None
