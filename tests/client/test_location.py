"""A command acts on the ledger that its home belongs to, or fails."""

import contextlib

import pytest

from owl_ledger import Ledger
from owl_ledger.store.home import SAVED_DATABASE_FILE
from tests.support.builders import list_payments, make_transfer_call, record_payment
from tests.support.cli import run_cli
from tests.support.postgres import PASSWORD
from tests.support.server import Deployment


@pytest.mark.parametrize("origin", ["created", "format 1", "migrated"])
def test_postgres_home_without_url_fails(postgres, monkeypatch, home, tmp_path, origin):
    if origin == "migrated":
        run_cli("freeze"), run_cli("unfreeze")
    with monkeypatch.context() as patch:
        patch.setenv("OWL_DATABASE_URL", postgres.create_schema())
        run_cli("migrate" if origin == "migrated" else "freeze")
    assert PASSWORD not in (home / SAVED_DATABASE_FILE).read_text()
    if origin == "format 1":
        (home / SAVED_DATABASE_FILE).unlink()
    for arguments in (["freeze"], ["verify"], ["backup", tmp_path / "backup.tar"]):
        process = run_cli(*arguments, exit_code=1)
        assert "OWL_DATABASE_URL" in process.stderr + process.stdout
    with Ledger() as ledger:
        assert "OWL_DATABASE_URL" in ledger.before(make_transfer_call()).reason
    assert (home / "ledger.db").exists() == (origin == "migrated")


def test_postgres_home_does_not_initialize_another_database(postgres, monkeypatch):
    monkeypatch.setenv("OWL_DATABASE_URL", postgres.create_schema())
    run_cli("freeze")
    monkeypatch.setenv("OWL_DATABASE_URL", postgres.create_schema())
    assert "is empty" in run_cli("freeze", exit_code=1).stderr


@pytest.fixture
def deployment(tmp_path):
    with contextlib.closing(Deployment(tmp_path)) as deployment:
        deployment.start_server()
        yield deployment


def test_home_uses_saved_server_without_variable(deployment, monkeypatch, home):
    monkeypatch.setenv("OWL_TOKEN", deployment.create_token())
    with monkeypatch.context() as patch:
        patch.setenv("OWL_SERVER", deployment.url)
        run_cli("budget", "list")
    with Ledger() as ledger:
        record_payment(ledger)
    assert len(list_payments(deployment.owner)) == 1
    monkeypatch.delenv("OWL_TOKEN")
    assert deployment.url in run_cli("freeze", exit_code=1).stderr
    assert "belongs to a server" in run_cli("serve", "--port", "0", exit_code=2).stderr
    assert not (home / "ledger.db").exists()


def test_server_home_stays_local_after_an_agent_uses_it(deployment, monkeypatch):
    monkeypatch.setenv("OWL_TOKEN", deployment.create_token())
    monkeypatch.setenv("OWL_SERVER", deployment.url)
    with Ledger(deployment.home) as ledger:
        record_payment(ledger)
    assert "boss" in deployment.run_cli("token", "list")
