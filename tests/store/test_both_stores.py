"""The same checks hold on SQLite and on PostgreSQL."""

import pytest

from owl_ledger import LedgerError
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.archival import archive_activity
from owl_ledger.ledger.receipts import create_checkpoint, create_receipt, load_public_key, verify_receipt
from owl_ledger.ledger.repair import repair_ledger
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.store.audit import table_workers
from tests.support.cli import run_cli
from tests.support.tampering import (
    START_TIME,
    execute_sql,
    find_payment_seq,
    join_problems,
    record_numbered_payment,
    verify_home,
)


def test_an_empty_store_is_valid(store, home):
    assert verify_home(home)[:4] == (True, [], None, 0)


def test_checkpoints_and_receipts_verify_after_archival(store, populated_home, monkeypatch):
    monkeypatch.setattr(table_workers, "MIN_ENTRIES_PER_PROCESS", 10)
    with LedgerClient(populated_home, clock=lambda: START_TIME + 100) as ledger:
        trusted_checkpoints = (create_checkpoint(ledger.context),)
        archive_activity(ledger.context)
        for number in range(20, 220):
            record_numbered_payment(ledger, number)
        assert (
            verify_receipt(create_receipt(ledger.context, "doubtful"), load_public_key(ledger.context)).payment[
                "status"
            ]
            == "confirmed"
        )
    result = verify_home(populated_home, checkpoints=trusted_checkpoints)
    assert (result.problems, result.total) == ([], 207)


def test_corruption_of_each_derived_table_is_repaired(store, populated_home):
    columns = {
        "payments": "service", "memory": "state", "activity": "tool", "totals": "amount", "holds": "session",
        "refusals": "state", "state": "value", "meters": "used", "head": "next_prev_hash",
    }  # fmt: skip
    changes = [(table, name, f"{name} || '1'") for table, name in columns.items()]
    for table, name, value in [*changes, ("activity_counts", "calls", "calls + 1"), ("amendments", "seq", "-seq")]:
        execute_sql(populated_home, f"UPDATE {table} SET {name} = {value}")
        assert f" {table}" in verify_home(populated_home).problems[0].message
        with LedgerClient(populated_home, clock=lambda: START_TIME + 100) as ledger:
            assert repair_ledger(ledger.context).verification.valid
            record_numbered_payment(ledger, 100 + verify_home(populated_home).entries)


def test_modified_entry_is_reported_and_not_repaired(store, populated_home):
    execute_sql(populated_home, """UPDATE entries SET body = replace(body, '"value":"7"', '"value":"1"')""")
    result = verify_home(populated_home)
    assert result.problems[0].entry == find_payment_seq(populated_home, "last")
    run_cli("repair", exit_code=1)


def test_backup_of_either_store_restores_to_a_home(store, populated_home, tmp_path, monkeypatch):
    with LedgerClient(populated_home) as ledger:
        trusted_checkpoints = (create_checkpoint(ledger.context),)
    run_cli("backup", tmp_path / "backup.tar")
    monkeypatch.delenv("OWL_DATABASE_URL", raising=False)
    run_cli("restore", tmp_path / "backup.tar", home=tmp_path / "new")
    assert verify_home(tmp_path / "new", checkpoints=trusted_checkpoints).total == 7
    assert verify_home(tmp_path / "new", checkpoints=trusted_checkpoints).valid


@pytest.mark.postgres_only
def test_unreachable_database_raises_without_a_result(store, populated_home, postgres, monkeypatch):
    monkeypatch.setenv("OWL_DATABASE_URL", f"{postgres.url}_absent")
    with pytest.raises(LedgerError, match="can't be used"):
        verify_home(populated_home)
    assert not (populated_home / "verified.json").exists()


def test_restricted_token_sees_no_row_details(populated_home):
    execute_sql(populated_home, "UPDATE payments SET amount = '9' WHERE id = 'last'")
    ledger = LedgerClient(populated_home)
    ledger.context.visible_token = "intern"
    assert "'7'" in join_problems(verify_home(populated_home))
    assert "'7'" not in join_problems(verify_ledger(ledger.context))
    with ledger, pytest.raises(LedgerError, match="No payment has the id"):
        create_receipt(ledger.context, "last")
