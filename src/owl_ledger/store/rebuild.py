"""Rebuild derived data from the entries, inside a write transaction."""

from collections.abc import Iterator
from typing import Final

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.hash_chain import GENESIS_HASH, hash_line
from owl_ledger.proof.tree import Frontier, hash_leaf
from owl_ledger.store.bulk_queries import enlarge_page_cache
from owl_ledger.store.database import Database, Row
from owl_ledger.store.entry_decoder import decode_entry
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home
from owl_ledger.store.jsonl_mirror import iterate_lines
from owl_ledger.store.payment_projection import project_amendment, project_payments
from owl_ledger.store.projection import project_entry
from owl_ledger.store.rows import LINE_KINDS, get_entry_kind
from owl_ledger.store.scratch import build_expected_schema, list_expected_tables
from owl_ledger.store.signing import LOWEST_STORED_LEVEL, CheckpointSigner

_SOURCE_TABLES: Final = ("entries", "head")
_BATCH_SIZE: Final = 500


def rebuild_tables(db: Database, signed_size: int) -> None:
    """Recreate every derived table, hash and index. The caller has verified the entries."""
    enlarge_page_cache(db)
    _recreate_derived_tables(db)
    frontier, file_bytes, prev_hash = Frontier(), 0, GENESIS_HASH
    for batch in _iterate_entry_batches(db):
        for seq, stored_kind, body, stored_leaf in batch:
            leaf = stored_leaf
            if body is not None:
                line = body.encode()
                kind, leaf = get_entry_kind(decode_entry(body)), hash_leaf(line)
                if (kind, leaf) != (stored_kind, stored_leaf):
                    db.execute("UPDATE entries SET kind = ?, leaf = ? WHERE seq = ?", (kind, leaf, seq))
                if kind in LINE_KINDS:
                    file_bytes, prev_hash = file_bytes + len(line) + 1, hash_line(line)
            nodes = frontier.append(leaf)[LOWEST_STORED_LEVEL - 1 :]
            if nodes and seq < signed_size:
                db.execute_many("INSERT INTO nodes VALUES (?, ?, ?)", nodes)
        _project_batch(db, batch)
    db.execute("UPDATE head SET id = 1, file_bytes = ?, next_prev_hash = ?", (file_bytes, prev_hash))


def reproject_entries(db: Database) -> None:
    """Refill the projections after a migration. Hashes are left as they are, so tampering stays detectable."""
    enlarge_page_cache(db)
    for table in set(list_expected_tables()).difference(_SOURCE_TABLES, ["nodes"]):
        db.execute(f"DELETE FROM {table}")
    for batch in _iterate_entry_batches(db):
        try:
            _project_batch(db, batch)
        except ArithmeticError, AttributeError, LookupError, TypeError, ValueError:
            raise VerificationError(
                f"The ledger was not migrated: an entry from {batch[0][0]} to {batch[-1][0]} is corrupt. "
                "Run `owl verify`."
            ) from None


def _project_batch(db: Database, batch: list[Row]) -> None:
    """Payments are inserted in bulk, but before any amendment that may refer to them."""
    payments = []
    for seq, _, body, _ in batch:
        if body is None:
            continue
        entry = decode_entry(body)
        kind = get_entry_kind(entry)
        if kind == "payment":
            payments.append((seq, entry))
        elif kind == "amendment":
            project_payments(db, payments)
            payments = []
            project_amendment(db, seq, entry)
        else:
            project_entry(db, seq, entry)
    project_payments(db, payments)


def _iterate_entry_batches(db: Database) -> Iterator[list[Row]]:
    start = 0
    while batch := db.fetch_all("SELECT * FROM entries WHERE seq >= ? ORDER BY seq LIMIT ?", (start, _BATCH_SIZE)):
        yield batch
        start = batch[-1][0] + 1


def _recreate_derived_tables(db: Database) -> None:
    tables = list_expected_tables()
    if not db.is_local:
        for table in set(tables).difference(_SOURCE_TABLES):
            db.execute(f"DELETE FROM {table}")  # TRUNCATE is not MVCC-safe: it would empty open snapshots.
        return
    # DROP would traverse corrupt pages. Unlinked from the schema, they are freed by `reclaim_space`.
    db.execute("PRAGMA writable_schema = ON")
    try:
        db.execute_many(
            "DELETE FROM sqlite_master WHERE lower(tbl_name) = ? AND NOT (type = 'table' AND name IN (?, ?))",
            [(table, *_SOURCE_TABLES) for table in tables],
        )
    finally:
        db.execute("PRAGMA writable_schema = RESET")
    for _, _, table, sql in build_expected_schema():
        if sql and table not in _SOURCE_TABLES:
            db.execute(sql)


def rewrite_mirror(home: Home, db: Database) -> None:
    home.create_directory("data")
    write_atomically(home.transactions, iterate_lines(db))


def sign_unsigned_entries(db: Database, checkpoint_signer: CheckpointSigner, entry_count: int) -> None:
    """Sign the entries after the checkpoint without validating their kinds. Only the owner may request this."""
    frontier = checkpoint_signer.verify_checkpoint(db, db.fetch_all("SELECT checkpoint FROM head")[0][0], entry_count)
    db.execute("UPDATE head SET checkpoint = ?", (checkpoint_signer.sign_entries(db, frontier, frontier.size),))
