"""Any modification of derived data fails verification, and a repair restores it."""

import os
import shutil
import subprocess

import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.repair import repair_ledger
from owl_ledger.store.audit import table_workers
from owl_ledger.store.scratch import build_expected_schema
from tests.support.requirements import require_available
from tests.support.tampering import execute_sql, find_payment_seq, join_problems, record_numbered_payment, verify_home

TABLES = [name for kind, name, _, _ in build_expected_schema() if kind == "table"]
DERIVED = [name for name in TABLES if name not in ("entries", "head")]
INDEXES = [name for kind, name, _, text in build_expected_schema() if kind == "index" and text]


def list_columns(home, table):
    return [row[1] for row in execute_sql(home, f"PRAGMA table_info({table})")]


def insert_row(home, table, row):
    execute_sql(home, f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", *row)


def delete_row(home, table, row):
    execute_sql(
        home, f"DELETE FROM {table} WHERE {' AND '.join(f'{name} IS ?' for name in list_columns(home, table))}", *row
    )


def mutate_value(value):
    return "1" if value is None else value + {int: 1000, str: "1", bytes: b"1"}[type(value)]


def dump_derived_tables(home):
    """Meters are made again when they are next needed."""
    return {
        table: sorted(execute_sql(home, f"SELECT * FROM {table}"), key=repr) for table in DERIVED if table != "meters"
    }


def repair_home(home):
    with LedgerClient(home) as ledger:
        return repair_ledger(ledger.context)


@pytest.mark.parametrize("table", TABLES)
def test_any_modified_column_fails_verification(populated_home, table):
    rows = execute_sql(populated_home, f"SELECT * FROM {table}")
    for row in (rows[0], rows[-1]):
        for index, name in enumerate(list_columns(populated_home, table)):
            changed = (*row[:index], mutate_value(row[index]), *row[index + 1 :])
            delete_row(populated_home, table, row)
            insert_row(populated_home, table, changed)
            result = verify_home(populated_home)
            assert table in join_problems(result) or table == result.problems[0].check, (name, changed)
            delete_row(populated_home, table, changed)
            insert_row(populated_home, table, row)
    assert verify_home(populated_home).valid


def test_column_problem_reports_entry_and_both_values(populated_home):
    execute_sql(populated_home, "UPDATE payments SET amount = '0.07' WHERE id = 'last'")
    seq = find_payment_seq(populated_home, "last")
    expected = f"In the row for entry {seq}, payments.amount is '0.07', but the entries give '7'."
    assert verify_home(populated_home).problems[0].message.startswith(expected)


@pytest.mark.parametrize("table", [table for table in TABLES if table != "meters"])
def test_any_deleted_row_fails_verification(populated_home, table):
    for row in execute_sql(populated_home, f"SELECT * FROM {table}"):
        delete_row(populated_home, table, row)
        assert not verify_home(populated_home).valid, row
        insert_row(populated_home, table, row)


@pytest.mark.parametrize("table", TABLES)
def test_inserted_row_fails_verification(populated_home, table):
    row = execute_sql(populated_home, f"SELECT * FROM {table}")[-1]
    insert_row(populated_home, table, [value and mutate_value(value) for value in row])
    assert not verify_home(populated_home).valid


@pytest.mark.parametrize("seq", [-1, 0, 2, 10**15, 2.5, "text"])
def test_orphan_duplicate_index_row_fails_verification(populated_home, seq):
    insert_row(populated_home, "memory", ("key", "paid", "s1", seq))
    assert "memory" in join_problems(verify_home(populated_home))


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE payments SET amount = 'x'",
        "UPDATE payments SET amount = '1 2' WHERE id = 'last'",
        "UPDATE payments SET used_amount = 'x'",
        "UPDATE payments SET service = CAST(x'ff' AS TEXT)",
        "UPDATE payments SET service = CAST(service AS BLOB)",
        "UPDATE amendments SET seq = 0",
        "UPDATE entries SET kind = 'amendment' WHERE kind = 'payment'",
        "UPDATE entries SET kind = 'payment'",
        "UPDATE entries SET leaf = x'00'",
        "UPDATE head SET file_bytes = 'x', next_prev_hash = 'y'",
        "UPDATE state SET value = '{'",
        "UPDATE meters SET used = '{}'",
        "ALTER TABLE payments ADD COLUMN more",
        "CREATE TRIGGER hide AFTER INSERT ON Payments BEGIN DELETE FROM memory; END",
        "CREATE TRIGGER hide BEFORE INSERT ON entries BEGIN SELECT raise(IGNORE); END",
        "CREATE UNIQUE INDEX one ON entries (leaf)",
        *(f"DELETE FROM {table}" for table in DERIVED if table != "meters"),
        *(f"DROP TABLE {table}" for table in DERIVED),
        *(f"DROP INDEX {index}" for index in INDEXES[::5]),
    ],
)
def test_repair_restores_identical_tables(populated_home, statement):
    before = dump_derived_tables(populated_home)
    execute_sql(populated_home, statement)
    assert "owl repair" in verify_home(populated_home).advice
    assert repair_home(populated_home).verification.valid
    assert dump_derived_tables(populated_home) == before


@pytest.mark.parametrize("damage", ["one key", "the page"])
def test_corrupt_index_is_repaired(populated_home, damage):
    ((page,),) = execute_sql(populated_home, "SELECT rootpage FROM sqlite_master WHERE name = 'payments_service'")
    ((size,),) = execute_sql(populated_home, "PRAGMA page_size")
    data = bytearray((populated_home / "ledger.db").read_bytes())
    page_range = slice((page - 1) * size, page * size)
    data[page_range] = data[page_range].replace(b"shop", b"shoq", 1) if damage == "one key" else b"\xff" * size
    (populated_home / "ledger.db").write_bytes(data)
    assert "storage" in {problem.check for problem in verify_home(populated_home).problems}
    assert repair_home(populated_home).verification.valid


def test_open_writer_continues_after_repair(populated_home):
    with LedgerClient(populated_home) as writer:
        record_numbered_payment(writer, 30)
        execute_sql(populated_home, "DELETE FROM memory")
        assert repair_home(populated_home).verification.valid
        record_numbered_payment(writer, 31)
    assert verify_home(populated_home).valid


def test_user_views_and_indexes_pass_verification(populated_home):
    require_available(shutil.which("sqlite3"), "the sqlite3 command")
    script = "CREATE VIEW mine AS SELECT id FROM payments; CREATE INDEX my_index ON payments (skill); ANALYZE; VACUUM"
    subprocess.run(["sqlite3", populated_home / "ledger.db", script], check=True)
    assert verify_home(populated_home).valid


@pytest.mark.parametrize("python", [None, "/bin/false"], ids=["workers", "workers that fail"])
def test_parallel_row_check_matches_serial_check(populated_home, monkeypatch, python):
    execute_sql(populated_home, "UPDATE payments SET service = 'é'")
    serial_problems = verify_home(populated_home).problems
    monkeypatch.setattr(table_workers, "MIN_ENTRIES_PER_PROCESS", 10)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 4)
    if python:
        monkeypatch.setattr("sys.executable", python)
    assert verify_home(populated_home).problems == serial_problems
    assert repair_home(populated_home).verification.valid
