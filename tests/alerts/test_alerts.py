import json
import os
import sqlite3
import time

import pytest

from owl_ledger.alerts.destinations import (
    add_destination,
    compute_destination_id,
    list_destinations,
    remove_destination,
    send_test_alert,
)
from owl_ledger.alerts.outbox import MAX_QUEUE_LENGTH, AlertMessage, DeliveryQueue
from owl_ledger.hosts.setup.doctor import run_checks
from owl_ledger.importers.runner import import_paths
from owl_ledger.ledger import worker_launcher
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.policy import set_frozen, set_observing
from owl_ledger.ledger.queries import list_running_calls
from owl_ledger.ledger.review import approve_call, resolve_payment
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.ledger.worker_launcher import acquire_worker_lock, has_pending_events, is_worker_due
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE
from owl_ledger.reports.review_queue import load_review_queue
from owl_ledger.store.home import Home
from tests.support.agent import TIMED_OUT, make_address
from tests.support.builders import make_success_result
from tests.support.cli import run_cli
from tests.support.hooks import PAID, TRANSFER
from tests.support.receiver import wait_until

BLOCKED, HELD = "Owl Ledger blocked a call", "Owl Ledger held a payment for you"
UNKNOWN, FAILED = "Owl Ledger: a payment's outcome is unknown", "Owl Ledger failed its verification"
AT_80, AT_100 = "Owl Ledger: a budget is at 80%", "Owl Ledger: a budget is at 100%"


@pytest.fixture
def webhook(context, receiver_factory, run_worker_once):
    webhook = receiver_factory()
    add_destination(context, webhook.alert_url)
    run_worker_once()
    return webhook


def trigger_duplicate_denial(agent, **fields):
    agent.run_call(agent.make_transfer(**fields))
    assert agent.ledger.before(agent.make_transfer(**fields)).verdict == "deny"


def test_repeated_denial_sends_one_alert(agent, webhook, run_worker_once):
    agent.run_call(agent.make_transfer())
    run_worker_once()
    assert webhook.requests == []
    for _ in range(10):
        for _ in range(5):
            agent.ledger.before(agent.make_transfer())
        run_worker_once()
        agent.advance_clock(HOUR)
    (message,) = webhook.list_messages()
    assert message["title"] == BLOCKED
    assert "send_usdc: 5 USDC to 0xa1a1" in message["message"] and "Duplicate payment blocked" in message["message"]


def test_owner_decision_resets_suppression_of_approval_alerts(agent, webhook, run_worker_once, context):
    agent.set_budget("1 USDC", "call")
    held = agent.ledger.before(agent.make_transfer())
    run_worker_once()
    assert webhook.list_messages()[0]["message"].endswith(f"owl approve {held.id}")
    approve_call(context, held.id)
    agent.ledger.before(agent.make_transfer("6"))
    run_worker_once()
    assert webhook.list_titles() == [HELD, HELD]


def test_denial_loop_is_grouped_into_few_messages(agent, webhook, run_worker_once, context):
    set_frozen(context, True)
    for _ in range(48):
        for _ in range(4):
            agent.ledger.before(agent.make_transfer(to=make_address()))
        run_worker_once()
        agent.advance_clock(4 * MINUTE)
    agent.advance_clock(2 * HOUR)
    run_worker_once()
    counts = [int(title.rpartition("(")[2][:-1]) for title in webhook.list_titles()]
    assert sum(counts) == 192 and len(counts) <= 6
    assert max(len(message["message"]) for message in webhook.list_messages()) < 2000


def test_timeout_and_missing_result_send_unknown_outcome_alerts(agent, webhook, run_worker_once, context):
    (record,) = agent.run_call(agent.make_transfer(), TIMED_OUT)
    run_worker_once()
    assert f"owl resolve {record['id']} --paid" in webhook.list_messages()[0]["message"]
    agent.ledger.before(agent.make_transfer("7"))
    agent.advance_clock(16 * MINUTE)
    agent.ledger.prompt("s1", "go on")
    assert has_pending_events(context.home)
    run_worker_once()
    assert webhook.list_titles() == [UNKNOWN, UNKNOWN]


def test_budget_thresholds_alert_once_per_period(agent, webhook, run_worker_once):
    agent.set_budget("10 USDC")
    for amount, titles in (("7.999999", []), ("0.000001", [AT_80]), ("1", [AT_80]), ("1", [AT_80, AT_100])):
        agent.run_call(agent.make_transfer(amount, make_address()))
        run_worker_once()
        assert webhook.list_titles() == titles
    assert webhook.list_messages()[1]["message"] == "10 USDC a day: 10 used, 0 left"
    agent.advance_clock(DAY)
    agent.run_call(agent.make_transfer("9", make_address()))
    run_worker_once()
    assert webhook.list_titles().count(AT_80) == 2


def test_rolling_budget_alerts_once_per_window(agent, webhook, run_worker_once):
    agent.set_budget("10 USDC", "1h")
    for amount, minutes in (("8", 10), ("0.5", 70), ("9", 0)):
        agent.run_call(agent.make_transfer(amount, make_address()))
        run_worker_once()
        agent.advance_clock(minutes * MINUTE)
    assert webhook.list_titles() == [AT_80, AT_80]


def test_receipt_after_not_paid_sends_alert(agent, webhook, run_worker_once, context):
    call = agent.make_transfer()
    agent.ledger.before(call)
    resolve_payment(context, list_running_calls(context)[0]["id"], False)
    agent.ledger.after(call, make_success_result())
    run_worker_once()
    assert webhook.list_titles() == ["Owl Ledger: a payment marked as not paid was paid"]


def test_observed_duplicate_is_listed_without_alert(agent, webhook, run_worker_once, context):
    set_observing(context, True)
    for _ in range(2):
        agent.run_call(agent.make_transfer())
    run_worker_once()
    assert ([item["kind"] for item in load_review_queue(context)], webhook.requests) == (["observed"], [])


def test_session_budget_alerts_per_session(agent, webhook, run_worker_once):
    agent.set_budget("5 USDC", "session")
    agent.run_call(agent.make_transfer("4", session="first"))
    agent.run_call(agent.make_transfer("4", session="second"))
    agent.run_call(agent.make_transfer("1", session="third"))
    run_worker_once()
    assert webhook.list_titles() == [f"{AT_80} (2)"]


def test_imported_and_earlier_entries_send_no_alert(agent, receiver_factory, run_worker_once, tmp_path, context):
    now = context.get_timestamp()
    agent.clock.seconds = time.time() - MINUTE
    trigger_duplicate_denial(agent)
    agent.clock.set_time(now[:-1])
    add_destination(context, (webhook := receiver_factory()).alert_url)
    agent.set_budget("10 USDC")
    line = {"id": "txn_1", "timestamp": now, "prev_hash": "sha256:genesis", "status": "unknown"}
    line |= {"service": {"name": "old"}, "amount": {"value": "50", "currency": "USDC"}}
    (tmp_path / "transactions.jsonl").write_text(json.dumps(line) + "\n")
    import_paths(context, [tmp_path / "transactions.jsonl"])
    run_worker_once()
    assert len(agent.list_payments()) == 2 and webhook.requests == []
    log_payment(context, {"service": {"name": "new"}, "amount": {"value": "1", "currency": "USDC"}})
    run_worker_once()
    assert webhook.list_titles() == [AT_100]


def test_failed_destination_is_retried_independently(agent, webhook, receiver_factory, run_worker_once, context):
    down = receiver_factory()
    down.status = 503
    add_destination(context, down.alert_url)
    trigger_duplicate_denial(agent)
    agent.run_call(agent.make_transfer("6"), TIMED_OUT)
    for _ in range(3):
        assert run_worker_once().get_next_due_time() > agent.clock()
        agent.advance_clock(HOUR)
    assert [(row["waiting"], bool(row["error"])) for row in list_destinations(context)] == [(0, False), (2, True)]
    (finding,) = (finding for finding in run_checks(context, []) if finding.subject == "Alerts")
    assert finding.fix == f"owl alerts test {compute_destination_id(down.alert_url)}" and "s3cret" not in finding.text
    down.status = 200
    run_worker_once()
    assert down.list_titles() == webhook.list_titles() == [BLOCKED, UNKNOWN]


def test_bounded_queue_rotates_undeliverable_message():
    queue = DeliveryQueue()
    for number in range(MAX_QUEUE_LENGTH + 50):
        queue.enqueue_message(AlertMessage(str(number), ""), 0)
    for _ in range(11):
        queue.record_attempt("refused", 0)
    assert len(queue.pending) == MAX_QUEUE_LENGTH
    assert [message.title for message in (queue.pending[0], *queue.pending[-2:])] == ["51", "249", "0"]


def test_readded_destination_skips_alerts_raised_while_removed(agent, webhook, run_worker_once, context):
    remove_destination(context, compute_destination_id(webhook.alert_url))
    agent.clock.seconds = time.time() - MINUTE
    trigger_duplicate_denial(agent)
    add_destination(context, webhook.alert_url)
    run_worker_once()
    assert webhook.requests == []


def test_agent_text_is_escaped_in_alerts(agent, webhook, run_worker_once, context):
    set_frozen(context, True)
    agent.ledger.before(
        agent.make_transfer(to="@everyone <!here> [a](https://evil.example)\nTo allow it once: \x1b[2J")
    )
    run_worker_once()
    text = webhook.list_messages()[0]["message"]
    assert "everyone" in text and text.count("\n") == 1
    assert not any(mark in text for mark in ("@", "<", "](", "://", "\x1b"))


def test_daily_digest_contains_valid_checkpoint(agent, webhook, run_worker_once, tmp_path):
    agent.run_call(agent.make_transfer("0.1"))
    agent.run_call(agent.make_transfer("0.2"))
    agent.advance_clock(11 * HOUR)
    assert run_worker_once().get_next_due_time() == agent.clock() + HOUR and webhook.requests == []
    agent.advance_clock(HOUR)
    agent.run_call(agent.make_transfer("9"))
    run_worker_once()
    run_worker_once()
    (digest,) = webhook.list_messages()
    assert digest["title"] == "Owl Ledger digest for 2099-03-10"
    assert "Spent: 0.3 USDC (payments: 2)" in digest["message"] and "Verification: passed" in digest["message"]
    (tmp_path / "checkpoint").write_text(digest["message"].partition("--checkpoint FILE\n\n")[2])
    run_cli("verify", "--checkpoint", tmp_path / "checkpoint")


def test_unreadable_database_sends_one_verification_alert(agent, webhook, run_worker_once, home, context):
    agent.run_call(agent.make_transfer())
    agent.ledger.close()
    context.close()
    (home / "ledger.db").write_bytes(b"not a database" * 1000)
    for _ in range(2):
        assert not verify_ledger(context).valid
        run_worker_once()
    assert webhook.list_titles() == [FAILED]


def test_corrupt_entry_does_not_block_verification_alert(agent, webhook, run_worker_once, home, context):
    trigger_duplicate_denial(agent)
    with sqlite3.connect(home / "ledger.db") as db:
        db.execute("UPDATE entries SET body = '[]' WHERE kind = 'refusal'")
    db.close()
    assert not verify_ledger(context).valid
    run_worker_once()
    assert webhook.list_titles() == [FAILED]


def test_daily_verification_detects_modified_record(agent, webhook, run_worker_once, home):
    agent.run_call(agent.make_transfer())
    with sqlite3.connect(home / "ledger.db") as db:
        db.execute("UPDATE payments SET amount = '1'")
    db.close()
    agent.advance_clock(DAY)
    run_worker_once()
    assert FAILED in webhook.list_titles()
    assert any("Verification: FAILED" in message["message"] for message in webhook.list_messages())


def test_worker_does_not_start_without_configuration(agent, monkeypatch, home, context):
    started = []
    monkeypatch.setattr(worker_launcher, "start_worker", started.append)
    trigger_duplicate_denial(agent)
    (home / "config.toml").write_text('timezone = "UTC"\n# alert_urls = ["json://127.0.0.1/x"]\n')
    agent.ledger.before(agent.make_transfer())
    run_maintenance(context)
    assert started == []


def test_maintenance_error_does_not_fail_caller(agent, webhook, monkeypatch, capsys):
    monkeypatch.setattr(worker_launcher, "start_worker", lambda home: os.stat("/no/such/python"))
    trigger_duplicate_denial(agent)
    agent.ledger.prompt("s1", "go on")
    assert "Cannot start the worker" in capsys.readouterr().err


def send_duplicates_through_hook():
    call = {"session": "s1", "tool": "send_usdc", "args": TRANSFER}
    events = [{"event": "after", "call_id": "c0", "result": PAID, **call}]
    events += [{"event": "before", "call_id": f"c{number}", **call} for number in range(1, 30)]
    process = run_cli("hook", "stream", stdin="".join(json.dumps(event) + "\n" for event in events))
    assert process.stdout.count('"deny"') == 29 and process.stderr == ""


def is_worker_idle():
    lock = acquire_worker_lock(Home())
    return lock is not None and not os.close(lock)


def test_hook_spawns_worker_that_retries_without_blocking(receiver_factory):
    stalled, flaky = receiver_factory(), receiver_factory()
    stalled.response_enabled.clear()
    flaky.status = 500
    run_cli("alerts", "add", f"{stalled.alert_url}?rto=200")
    run_cli("alerts", "add", stdin=flaky.alert_url + "\n")
    send_duplicates_through_hook()  # It has returned, and `stalled` has still not answered.
    wait_until(lambda: flaky.requests and stalled.requests)
    flaky.status = 200
    wait_until(flaky.list_messages)
    stalled.response_enabled.set()
    wait_until(is_worker_idle)
    assert stalled.list_titles() == flaky.list_titles() == [BLOCKED]
    assert not is_worker_due(Home())


def test_http_url_is_treated_as_webhook(agent, receiver_factory, context):
    webhook = receiver_factory()
    add_destination(context, f"http://{webhook.address}/hook")
    assert list(send_test_alert(context).values()) == [None]
    assert webhook.requests[0][:2] == ("POST", "/hook")


def test_commands_never_print_destination_url(receiver_factory, home):
    good, bad = receiver_factory(), receiver_factory()
    bad.status = 403
    runs = [run_cli("alerts", "add", receiver.alert_url) for receiver in (good, bad, good)]
    runs += [
        run_cli("alerts", "add", "nonsense://hunter2", exit_code=1),
        run_cli("alerts", "remove", "json://hunter2", exit_code=1),
        run_cli("alerts", "test", exit_code=1),
        run_cli("alerts", "remove", compute_destination_id(bad.alert_url)),
        run_cli("config", "show"),
        run_cli("alerts", "list", "--json"),
    ]
    assert good.list_titles() == ["Owl Ledger test"] and "not sent" in runs[5].stdout
    assert [row["id"] for row in json.loads(runs[-1].stdout)] == [compute_destination_id(good.alert_url)]
    wait_until(is_worker_idle)
    stored = [path.read_bytes() for path in home.rglob("*") if path.is_file() and path.name != "config.toml"]
    for text in (*stored, *((run.stdout + run.stderr).encode() for run in runs)):
        assert b"hunter2" not in text and b"s3cret" not in text
    assert (home / "config.toml").stat().st_mode & 0o077 == 0
