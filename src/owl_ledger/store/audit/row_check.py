"""Recompute the per-entry rows: `payments`, `amendments`, `memory` and `activity`.

This dominates verification time. Ranges of entries can be checked independently.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Final

from owl_ledger.model.record import apply_amendment
from owl_ledger.store.activity_projection import can_defer, get_batch_start
from owl_ledger.store.audit.problems import Problem, build_row_problem
from owl_ledger.store.database import Database, Row, count_entries
from owl_ledger.store.entry_decoder import decode_entry
from owl_ledger.store.rows import (
    build_activity_row,
    build_duplicate_index_rows,
    build_payment_row,
    get_entry_kind,
    to_index_key,
)

_BLOCK_SIZE: Final = 256  # Its rows fit the CPU's cache.
# The name and index of each table's seq column.
_TABLES: Final = {
    "payments": ("seq", 0),
    "amendments": ("payment", 0),
    "memory": ("payment", 3),
    "activity": ("seq", 0),
}
_AMENDMENTS: Final = """
    SELECT a.payment, a.seq, e.body FROM amendments a CROSS JOIN entries e
    WHERE e.seq = a.seq AND a.payment >= ? AND a.payment < ? AND e.kind = 'amendment' ORDER BY a.payment, a.seq"""
_IS_LISTED: Final = """
    SELECT 1 FROM payments p CROSS JOIN amendments a WHERE p.id = ? AND a.payment = p.seq AND a.seq = ?"""


def check_orphan_rows(db: Database) -> Iterator[Problem]:
    """Report rows whose seq is outside the ledger."""
    for table, (seq, _) in _TABLES.items():
        for condition in ("< 0", "> (SELECT max(seq) FROM entries)"):
            for row in db.fetch_all(f"SELECT * FROM {table} WHERE {seq} {condition} LIMIT 1"):
                yield build_row_problem(db, table, row, None)


def check_rows(db: Database, start: int, end: int) -> Iterator[Problem]:
    # `memory` has no index by payment, so it is sorted once and merged with the blocks.
    sql = "SELECT * FROM memory WHERE payment >= ? AND payment < ? ORDER BY payment"
    memory = groupby(db.iterate_rows(sql, (start, end)), key=lambda row: row[3] - (row[3] - start) % _BLOCK_SIZE)
    next_start, next_rows = next(memory, (None, ()))
    for block_start in range(start, end, _BLOCK_SIZE):
        seq_range = (block_start, min(block_start + _BLOCK_SIZE, end))
        expected: dict[str, list[Row]] = {table: [] for table in _TABLES}
        yield from _compute_expected_rows(db, seq_range, expected)
        for table, (seq, seq_index) in _TABLES.items():
            if table != "memory":
                actual = db.fetch_all(f"SELECT * FROM {table} WHERE {seq} >= ? AND {seq} < ? ORDER BY 1, 2", seq_range)
            elif next_start == block_start:
                actual = list(next_rows)
                next_start, next_rows = next(memory, (None, ()))
            else:
                actual = []
            if actual != expected[table]:
                yield from _compare_row_sets(db, table, seq_index, set(actual), set(expected[table]))


def _compute_expected_rows(
    db: Database, seq_range: tuple[int, int], expected: dict[str, list[Row]]
) -> Iterator[Problem]:
    amendments = defaultdict(list)
    for payment, seq, body in db.fetch_all(_AMENDMENTS, seq_range):
        amendments[payment].append((seq, decode_entry(body)))
    last_projected_seq = db.fetch_all("SELECT coalesce(max(seq), -1) FROM activity")[0][0]
    first_pending_seq = max(last_projected_seq + 1, get_batch_start(count_entries(db)))
    payments, memory = expected["payments"], expected["memory"]
    sql = """SELECT seq, kind, body FROM entries WHERE seq >= ? AND seq < ? AND body IS NOT NULL
             AND kind IN ('payment', 'amendment', 'activity') ORDER BY seq"""
    for seq, kind, body in db.iterate_rows(sql, seq_range):
        entry = decode_entry(body)
        if kind != get_entry_kind(entry):
            message = (
                f"In the row for entry {seq}, entries.kind is {kind!r}, but its text gives {get_entry_kind(entry)!r}."
            )
            yield Problem("tables", message, seq, repairable=True)
        elif kind == "payment":
            for amendment_seq, amendment in amendments.get(seq, ()):
                if to_index_key(amendment.get("amends")) == to_index_key(entry.get("id")):
                    entry = apply_amendment(entry, amendment)
                    expected["amendments"].append((seq, amendment_seq))
            payments.append(build_payment_row(seq, entry))
            memory += build_duplicate_index_rows(seq, entry)
        elif kind == "activity":
            if seq < first_pending_seq or not can_defer(entry):
                expected["activity"].append(build_activity_row(seq, entry))
        elif not db.fetch_all(_IS_LISTED, (to_index_key(entry["amends"]), seq)):
            yield build_row_problem(db, "amendments", None, (entry["amends"], seq), seq)


def _compare_row_sets(
    db: Database, table: str, seq_index: int, actual: set[Row], expected: set[Row]
) -> Iterator[Problem]:
    unexpected = {row[seq_index]: row for row in actual - expected}
    missing = {row[seq_index]: row for row in expected - actual}
    for seq in sorted(unexpected.keys() | missing.keys()):
        yield build_row_problem(db, table, unexpected.get(seq), missing.get(seq), int(seq))
