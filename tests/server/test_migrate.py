"""`owl migrate`."""

import os

from owl_ledger.client.ledger_client import LedgerClient
from tests.support.builders import list_payments, make_transfer_call, record_payment
from tests.support.cli import run_cli
from tests.support.hooks import DUPLICATE
from tests.support.tampering import populate_ledger


def test_migration_preserves_proofs_and_duplicate_index(deployment_factory, postgres, tmp_path):
    deployment, call = deployment_factory(), make_transfer_call()
    populate_ledger(deployment.home)
    with LedgerClient(deployment.home) as local:
        record_payment(local, make_transfer_call("1", session="odd\0\ud800"))
        before = list_payments(local.context)
    key = deployment.run_cli("key").strip()
    (tmp_path / "checkpoint").write_text(deployment.run_cli("checkpoint"))
    (tmp_path / "receipt").write_text(deployment.run_cli("receipt", before[0]["id"]))
    with LedgerClient(deployment.home) as local:
        record_payment(local, call)
        before = list_payments(local.context)
    listing = deployment.run_cli("ledger", "export", "-f", "json")

    assert "OWL_DATABASE_URL" in deployment.run_cli("migrate", exit_code=2)
    deployment.env["OWL_DATABASE_URL"] = postgres.create_schema()
    assert "verified" in deployment.run_cli("migrate")
    assert "has a ledger already" in deployment.run_cli("migrate", exit_code=1)
    os.rename(deployment.home / "ledger.db", tmp_path / "old.db")
    deployment.start_server()
    assert list_payments(deployment.owner) == before and deployment.run_cli("ledger", "export", "-f", "json") == listing
    assert (
        deployment.run_cli("spend", "export", "-f", "jsonl")
        == (deployment.home / "data" / "transactions.jsonl").read_text()
    )
    assert DUPLICATE in deployment.open_ledger().before(call).reason
    deployment.run_cli("verify", "--checkpoint", tmp_path / "checkpoint", "--key", key)
    deployment.run_cli("verify", "--receipt", tmp_path / "receipt", "--key", deployment.run_cli("key").strip())


def test_migration_accepts_database_that_was_only_read(deployment_factory, postgres):
    deployment = deployment_factory()
    with LedgerClient(deployment.home) as local:
        record = record_payment(local)
    others = deployment_factory(postgres.create_schema())
    others.run_cli("spend", "list")
    deployment.env["OWL_DATABASE_URL"] = others.env["OWL_DATABASE_URL"]
    assert "has a ledger already" in deployment.run_cli("migrate", exit_code=1)

    deployment.env["OWL_DATABASE_URL"] = postgres.create_schema()
    assert record["id"] not in deployment.run_cli("spend", "list")
    deployment.run_cli("migrate")
    assert record["id"] in deployment.run_cli("spend", "list")


def test_unverifiable_ledger_is_not_migrated(home, postgres, monkeypatch):
    with LedgerClient() as ledger:
        record_payment(ledger)
        ledger.context.db.execute("UPDATE payments SET amount = '1'")
    monkeypatch.setenv("OWL_DATABASE_URL", postgres.create_schema())
    assert "Nothing was copied" in run_cli("migrate", exit_code=1).stderr
    assert list_payments(LedgerClient().context) == []
