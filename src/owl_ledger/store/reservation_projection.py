"""Apply "reserve", "join" and "release" entries to the open reservations, their keys and the budget counters."""

from functools import partial

from owl_ledger.model.entries import Reservation
from owl_ledger.store import reservations
from owl_ledger.store.budget_counters import build_reservation_charges, update_counters
from owl_ledger.store.database import Database, Row
from owl_ledger.store.rows import to_index_key

PROXY_RUN_PREFIX = "run:"


def insert_reservation(db: Database, seq: int, reservation: Reservation) -> None:
    session, call_id = to_index_key(reservation["session"]), to_index_key(reservation["call_id"])
    payment_count = sum(leg.get("repeat_count") or 1 for leg in reservation["legs"])
    row = (reservation["id"], seq, reservation.get("token", ""), session, call_id, reservation["timestamp"])
    db.execute("INSERT INTO holds VALUES (?, ?, ?, ?, ?, ?, ?)", (*row, min(payment_count, 1 << 31)))
    db.execute_many("INSERT INTO reservation_keys VALUES (?, ?, ?)", _build_key_rows(reservation))
    _update_held(db, reservation, 1)


def delete_reservation(db: Database, reservation_id: str) -> None:
    if reservation := reservations.find_by_id(db, reservation_id):
        db.execute("DELETE FROM holds WHERE id = ?", (reservation_id,))
        sql = "DELETE FROM reservation_keys WHERE key = ? AND session = ? AND id = ?"
        db.execute_many(sql, _build_key_rows(reservation))
        _update_held(db, reservation, -1)


def _update_held(db: Database, reservation: Reservation, sign: int) -> None:
    if reservation["legs"]:
        session = to_index_key(reservation["session"])
        update_counters(db, "held", session, partial(build_reservation_charges, reservation), sign)


def _build_key_rows(reservation: Reservation) -> list[Row]:
    keys = {reservation["fingerprint"], *reservation["keys"]}.union(*reservation["leg_keys"])
    if "arguments_key" in reservation:
        keys.add(reservation["arguments_key"])
    if "proxy_run" in reservation:
        keys.add(PROXY_RUN_PREFIX + reservation["proxy_run"])
    session = to_index_key(reservation["session"])
    return [(key, session, reservation["id"]) for key in sorted(keys)]
