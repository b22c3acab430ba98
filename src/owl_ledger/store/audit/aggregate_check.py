"""Recompute the aggregate tables from verified rows, and the order-dependent tables from their entries."""

from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from functools import lru_cache, reduce
from itertools import accumulate, groupby
from typing import Final

from owl_ledger.model.money import EXACT, format_decimal
from owl_ledger.model.policy import BudgetScope
from owl_ledger.model.record import apply_amendment
from owl_ledger.model.timestamps import MAX_TIMESTAMP, normalize_timestamp
from owl_ledger.store.audit.problems import Problem, build_row_problem, find_first_difference
from owl_ledger.store.budget_counters import build_counter_row, scan_counter
from owl_ledger.store.database import Database, Row
from owl_ledger.store.entry_decoder import decode_entry
from owl_ledger.store.projection import project_refusals_and_state
from owl_ledger.store.reservation_projection import insert_reservation
from owl_ledger.store.rows import build_payment_row, build_total_rows
from owl_ledger.store.scratch import create_scratch_database

_KEY_COLUMNS: Final = 7
_MAX_CACHED_AMOUNTS: Final = 8192
_SUMS: Final = "bucket, currency, coalesce(string_agg(amount, ' '), '0'), count(*), count(*) - count(amount), min(seq)"
# The non-empty rows of `totals` in key order, each with its amounts as a list. Days are summed from hours.
_GRAINS: Final = (
    """SELECT 'day', substr(period, 1, 10), '', '', '', bucket, currency,
              string_agg(amount, ' '), sum(payments), sum(unpriced), min(first_seq)
       FROM totals WHERE grain = 'hour' GROUP BY 2, 6, 7 HAVING sum(payments) <> 0 ORDER BY 2, 6, 7""",
    f"SELECT 'hour', substr(at, 1, 13), '', '', '', {_SUMS} FROM payments GROUP BY 2, 6, 7 ORDER BY 2, 6, 7",
    # `|| ''` prevents a scan through the index on `service`, which takes twice as long.
    f"""SELECT 'names', '', service || '', skill, tool, {_SUMS} FROM payments
        GROUP BY 3, 4, 5, 6, 7 ORDER BY 3, 4, 5, 6, 7""",
)
_AMENDED: Final = """
    SELECT a.payment, p.body, e.body FROM amendments a CROSS JOIN entries p CROSS JOIN entries e
    WHERE p.seq = a.payment AND e.seq = a.seq ORDER BY a.payment, a.seq"""


def check_totals(db: Database) -> Iterator[Problem]:
    vacated_keys = _find_vacated_keys(db)
    actual_rows = db.iterate_rows("SELECT * FROM totals WHERE payments <> 0 ORDER BY 1, 2, 3, 4, 5, 6, 7")
    for problem in find_first_difference(db, "totals", actual_rows, _compute_totals(db, vacated_keys)):
        yield problem
        return
    # The remaining rows were emptied by amendments.
    for row in db.iterate_rows("SELECT * FROM totals WHERE payments = 0"):
        key = row[:_KEY_COLUMNS]
        expected = (*key, "0", 0, 0, vacated_keys.pop(key)) if key in vacated_keys else None
        if row != expected:
            yield build_row_problem(db, "totals", row, expected)
    for key in vacated_keys:
        yield build_row_problem(db, "totals", None, key)


def _find_vacated_keys(db: Database) -> dict[Row, int]:
    """Return the keys of `totals` that an amendment removed a payment from, each with the first such seq."""
    vacated_keys: dict[Row, int] = {}
    for (seq, body), group in groupby(db.iterate_rows(_AMENDED), key=lambda row: row[:2]):
        records = accumulate((decode_entry(row[2]) for row in group), apply_amendment, initial=decode_entry(body))
        *earlier_keys, current_keys = (
            {total[:_KEY_COLUMNS] for total in build_total_rows(build_payment_row(seq, record))} for record in records
        )
        for key in set().union(*earlier_keys) - current_keys:
            vacated_keys.setdefault(key, seq)
    return vacated_keys


def _compute_totals(db: Database, vacated_keys: dict[Row, int]) -> Iterator[Row]:
    """Yield the expected non-empty rows in key order, and remove their keys from `vacated_keys`."""
    parse_amount = lru_cache(maxsize=_MAX_CACHED_AMOUNTS)(Decimal)
    for sql in _GRAINS:
        for row in db.iterate_rows(sql):
            if " " in row[7]:
                row = (*row[:7], format_decimal(reduce(EXACT.add, map(parse_amount, row[7].split()))), *row[8:])
            if vacated_keys and row[:_KEY_COLUMNS] in vacated_keys:
                row = (*row[:-1], min(row[-1], vacated_keys.pop(row[:_KEY_COLUMNS])))
            yield row


def check_activity_counts(db: Database) -> Iterator[Problem]:
    expected = db.iterate_rows(
        """SELECT substr(at, 1, 10), tool, coalesce(chain, ''), count(*), count(failed)
           FROM activity GROUP BY 1, 2, 3 ORDER BY 1, 2, 3"""
    )
    return find_first_difference(
        db, "activity_counts", db.iterate_rows("SELECT * FROM activity_counts ORDER BY 1, 2, 3"), expected
    )


def check_budget_counters(db: Database) -> Iterator[Problem]:
    """Check each counter's sum. A missing counter is valid, because it is recomputed on use."""
    for row in db.iterate_rows("SELECT * FROM meters"):
        scope = BudgetScope(*row[:-2])
        scope = scope._replace(
            start_time=normalize_timestamp(scope.start_time) or "",
            end_time=normalize_timestamp(scope.end_time) or MAX_TIMESTAMP,
        )
        if scope.session or scope.end_time != MAX_TIMESTAMP:
            scope = scope._replace(window_seconds=0)
        expected = build_counter_row(scope, scan_counter(db, scope))
        if row != expected:
            yield build_row_problem(db, "meters", row, expected)


_REPLAYED_TABLES: Final = {
    "holds": ["id"],
    "reservation_keys": ["key", "session", "id"],
    "refusals": ["id"],
    "state": ["key"],
}
_SELECT_EVENTS: Final = (
    "SELECT seq, body FROM entries WHERE kind NOT IN ('payment', 'amendment', 'activity') ORDER BY seq"
)


def check_replayed_tables(db: Database) -> Iterator[Problem]:
    with closing(create_scratch_database()) as scratch:
        open_reservations = {}
        for seq, body in db.iterate_rows(_SELECT_EVENTS):
            if body is not None:
                entry = decode_entry(body)
                if entry["entry"] in ("reserve", "join"):
                    open_reservations[entry["id"]] = seq, entry
                elif entry["entry"] == "release":
                    open_reservations.pop(entry["id"], None)
                project_refusals_and_state(scratch, seq, entry)
        for seq, reservation in open_reservations.values():
            insert_reservation(scratch, seq, reservation)
        for table, key_columns in _REPLAYED_TABLES.items():
            condition = " AND ".join(f"{column} = ?" for column in key_columns)
            for row in db.iterate_rows(f"SELECT * FROM {table}"):
                expected_rows = scratch.fetch_all(
                    f"DELETE FROM {table} WHERE {condition} RETURNING *", row[: len(key_columns)]
                )
                if [row] != expected_rows:
                    yield build_row_problem(db, table, row, expected_rows[0] if expected_rows else None)
            for row in scratch.iterate_rows(f"SELECT * FROM {table}"):
                yield build_row_problem(db, table, None, row)
