"""Bring the replica's open reservations up to date by their difference, because another server changes few of them."""

from typing import Final

from owl_ledger.store.database import Database
from owl_ledger.store.write_cache.write_buffer import WriteBuffer

MAX_RESERVATIONS: Final = 5000
_MAX_KEYS_PER_RESERVATION: Final = 10  # On average.
_SELECT_HOLDS: Final = "SELECT * FROM holds WHERE id = ANY (?::text[])"
# `id` has no index, and a generic plan would compare each row with every element of an array.
_SELECT_KEYS: Final = "SELECT * FROM reservation_keys WHERE (id IN (SELECT unnest(?::text[]))) IS TRUE"


def synchronize_reservations(remote: Database, replica: Database, buffer: WriteBuffer) -> bool:
    """Update `holds`, `reservation_keys` and their entries, with no change pending. Return False past a limit."""
    current = set(remote.fetch_all(f"SELECT seq, id FROM holds LIMIT {MAX_RESERVATIONS + 1}"))
    if len(current) > MAX_RESERVATIONS:
        return False
    cached = set(replica.fetch_all("SELECT seq, id FROM holds"))
    if released := cached - current:
        with buffer.suspend_tracking():
            replica.execute_many("DELETE FROM holds WHERE seq = ? AND id = ?", released)
            replica.execute("DELETE FROM reservation_keys WHERE id NOT IN (SELECT id FROM holds)")
    if added := current - cached:
        seqs, ids = zip(*added, strict=True)
        max_key_count = MAX_RESERVATIONS * _MAX_KEYS_PER_RESERVATION
        keys = remote.fetch_all(f"{_SELECT_KEYS} LIMIT {max_key_count + 1}", (ids,))
        if len(keys) + replica.fetch_all("SELECT count(*) FROM reservation_keys")[0][0] > max_key_count:
            return False
        # Without the lock, a reservation can change between these statements. It is then left for the next call.
        holds = [row for row in remote.fetch_all(_SELECT_HOLDS, (ids,)) if (row[1], row[0]) in added]
        loaded_ids = {row[0] for row in holds}
        buffer.load_rows("holds", holds)
        buffer.load_rows("reservation_keys", [row for row in keys if row[-1] in loaded_ids])
        buffer.load_rows("entries", remote.fetch_all("SELECT * FROM entries WHERE seq = ANY (?::bigint[])", (seqs,)))
    return True
