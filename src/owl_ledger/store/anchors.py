"""Anchor entries: the last entry of every exported checkpoint.

An archived entry keeps only its hash, so a key holder could disguise a payment as archived activity and still
extend a trusted checkpoint. An anchor states how many earlier entries are permanent, and verification counts them.
"""

from typing import Final

from owl_ledger.store.database import Database

ANCHOR: Final = "anchor"
ARCHIVABLE_KINDS: Final = ("activity", "turn")


def count_permanent_entries(db: Database, start: int = 0) -> tuple[int, int]:
    """Return the number of non-archivable entries from `start` on, and the total entry count."""
    sql = """SELECT count(*), (SELECT coalesce(max(seq) + 1, 0) FROM entries)
             FROM entries WHERE seq >= ? AND kind NOT IN (?, ?)"""
    permanent_count, entry_count = db.fetch_all(sql, (start, *ARCHIVABLE_KINDS))[0]
    return permanent_count, entry_count


def is_last_entry_anchor(db: Database) -> bool:
    return db.fetch_all("SELECT kind FROM entries ORDER BY seq DESC LIMIT 1") == [(ANCHOR,)]
