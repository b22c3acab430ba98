"""Concurrent and killed processes on one ledger, and an unavailable ledger."""

import json
import subprocess

import pytest

from owl_ledger import Result
from owl_ledger.ledger.queries import get_activity_stats
from owl_ledger.store import sqlite
from tests.support.agent import ALICE, ScriptedAgent
from tests.support.builders import make_address, make_success_result
from tests.support.cli import run_cli, run_program


def start_stream_process():
    return subprocess.Popen(["owl", "hook", "stream"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def send_before_event(process, number, to=ALICE, amount="5", tool="send_usdc"):
    event = {"event": "before", "session": "s1", "call_id": str(number), "tool": tool}
    print(json.dumps({**event, "args": {"to": to, "amount": amount}}), file=process.stdin, flush=True)


def read_decision(process):
    return json.loads(process.stdout.readline())["decision"]


def run_concurrently(calls):
    processes = [start_stream_process() for _ in calls]
    for process in processes:  # Wait for its imports, so that the requests are concurrent.
        print("{}", file=process.stdin, flush=True)
        process.stdout.readline()
    for number, (process, call) in enumerate(zip(processes, calls, strict=True)):
        send_before_event(process, number, **call)
    decisions = [read_decision(process) for process in processes]
    for process in processes:
        process.communicate()
    return decisions


def test_concurrent_duplicates_on_new_ledger_admit_one():
    assert sorted(run_concurrently([{}] * 8)) == ["allow"] + ["deny"] * 7


def test_concurrent_payments_do_not_exceed_budget():
    run_cli("budget", "set", "5", "USDC", "--per", "month")
    run_cli("spend", "add", "4.75", "USDC", "--service", "earlier")
    assert run_concurrently([{"to": make_address(), "amount": "0.09"} for _ in range(4)]).count("allow") == 2


def test_reservation_persists_after_process_kill():
    with start_stream_process() as first:
        send_before_event(first, 1)
        assert read_decision(first) == "allow"
        first.kill()
    assert run_concurrently([{}]) == ["deny"]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("content", [b"not a database" * 500, b""])
def test_corrupt_database_denies_only_payments(agent, home, content):
    agent.run_call(agent.make_transfer())
    agent.ledger.close()
    (home / "ledger.db").write_bytes(content)
    decision = agent.ledger.before(agent.make_transfer("6"))
    assert (decision.verdict, "ledger.db" in decision.reason) == ("deny", True)
    assert agent.run_call(agent.make_call("Read", {"file_path": "a.txt"}), Result("text")) == []


@pytest.mark.sqlite_only
def test_result_spooled_during_lock_is_recorded_once(agent, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT_SECONDS", 0.05)
    call, other = agent.make_transfer(call_id=""), ScriptedAgent(agent.clock)
    agent.ledger.before(call)
    with other.context.open_transaction():
        assert "locked" in agent.ledger.before(agent.make_transfer("6")).reason
        assert agent.ledger.after(call, make_success_result()) == []
    other.ledger.close()
    assert "already executed" in agent.ledger.before(agent.make_transfer()).reason
    assert (agent.get_totals()["totals"], get_activity_stats(agent.context)["total"]) == ({"USDC": "5"}, 2)


@pytest.mark.sqlite_only
def test_script_with_spooled_payment_is_denied(agent, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT_SECONDS", 0.05)
    call, other = agent.make_call("Bash", {"command": "python3 nightly.py"}), ScriptedAgent(agent.clock)
    agent.ledger.before(call)
    with other.context.open_transaction():
        agent.ledger.after(call, Result("Amount: 0.5 USDC\nTransaction confirmed"))
        assert "locked" in agent.ledger.before(call).reason
    other.ledger.close()
    assert "already executed" in agent.ledger.before(call).reason


@pytest.mark.sqlite_only
def test_open_ledger_reconnects_to_replaced_home(agent, home):
    agent.run_call(agent.make_transfer())
    home.rename(home.with_name("aside"))
    run_cli("freeze")
    assert "frozen" in agent.ledger.before(agent.make_transfer("6")).reason
    agent.ledger.close()
    run_cli("verify")


def test_corrupt_entry_error_names_verify_command(agent):
    agent.run_call(agent.make_transfer())
    with agent.context.open_transaction() as txn:
        txn.db.execute("UPDATE entries SET body = 'x' WHERE kind = 'payment'")
    assert "owl verify" in run_cli("spend", "list", exit_code=1).stderr


@pytest.mark.sqlite_only
def test_newer_format_is_refused_without_modification(agent, home):
    agent.context.db.execute("PRAGMA user_version = 99")
    agent.ledger.close()
    before = (home / "ledger.db").read_bytes()
    for arguments in (("owl", "spend", "list"), ("owl", "verify"), ("owl", "freeze"), ("log-transaction.sh", "{}")):
        process = run_program(*arguments, exit_code=1)
        assert "upgrade" in process.stderr + process.stdout
    assert agent.ledger.before(agent.make_transfer()).verdict == "deny"
    assert (home / "ledger.db").read_bytes() == before
