from contextlib import closing

import pytest

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import set_frozen
from owl_ledger.model.errors import UnavailableError
from owl_ledger.server.ledger_pool import set_caller
from owl_ledger.store.signing import CheckpointSigner
from tests.support.builders import list_payments, make_transfer_call, record_payment
from tests.support.cli import invoke_cli, run_cli
from tests.support.committer import BatchRunner


@pytest.fixture
def committer(store):
    with closing(BatchRunner()) as runner:
        yield runner


def make_payment_job(token_name):
    def submit_payment(client):
        set_caller(client.context, token_name, "agent")
        return record_payment(client)

    return submit_payment


def test_batch_has_one_signature_and_keeps_each_token(committer, monkeypatch):
    invoke_cli("unfreeze")
    signatures, sign_entries = [], CheckpointSigner.sign_entries
    monkeypatch.setattr(CheckpointSigner, "sign_entries", lambda *args: signatures.append(1) or sign_entries(*args))
    committer.run_batch([make_payment_job(name) for name in "abc"])
    assert len(signatures) == 1
    assert [record["token"] for record in list_payments()] == list("abc")
    run_cli("verify")


def test_guard_sees_earlier_requests_of_its_batch(committer):
    invoke_cli("budget", "set", "12", "USDC", "--per", "day")
    calls = [make_transfer_call()] * 2 + [make_transfer_call(), make_transfer_call()]
    decisions = committer.run_batch([lambda client, call=call: client.before(call) for call in calls])
    assert [decision.verdict for decision in decisions] == ["allow", "deny", "allow", "deny"]


@pytest.mark.parametrize("error_type", [ZeroDivisionError, UnavailableError])
def test_failed_request_is_rolled_back_alone(committer, error_type):
    def fail_in_transaction(client):
        with client.context.open_transaction() as transaction:
            transaction.append({"entry": "mark", "timestamp": transaction.timestamp, "state": {"partial": 1}})
            transaction.db.execute("INSERT INTO missing_table VALUES (?)", (1 // (error_type is UnavailableError),))

    first, error, last = committer.run_batch([make_payment_job("a"), fail_in_transaction, make_payment_job("b")])
    assert isinstance(error, error_type) and list_payments() == [first, last]
    with LedgerContext() as context:
        assert context.db.fetch_all("SELECT 1 FROM state WHERE key = 'partial'") == []
    run_cli("verify")


def test_no_request_succeeds_if_commit_fails(committer, monkeypatch):
    committer.run_batch([make_payment_job("a")])
    monkeypatch.setattr(CheckpointSigner, "sign_entries", lambda *_: 1 / 0)
    assert {type(error) for error in committer.run_batch([make_payment_job("a")] * 2)} == {ZeroDivisionError}
    monkeypatch.undo()


def test_cached_policy_follows_another_writer(committer):
    def check_call(client):
        return client.before(make_transfer_call()).verdict

    def freeze_then_check(client):
        with LedgerContext() as other_server:
            set_frozen(other_server, True)
        return check_call(client)

    assert [committer.run_batch([job])[0] for job in (check_call, check_call, freeze_then_check)][1:] == [
        "allow",
        "deny",
    ]
