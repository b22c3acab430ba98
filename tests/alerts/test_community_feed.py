import hashlib
import itertools
import json
import time

import pytest

from owl_ledger.hosts.mcp.call_tracker import CallTracker
from owl_ledger.ledger import community_api, worker_launcher
from owl_ledger.ledger.community_feed import parse_feed, read_fetch_status, refresh_feed
from owl_ledger.ledger.patterns import (
    adopt_pattern,
    list_patterns,
    set_community_feed,
)
from owl_ledger.ledger.policy import get_budget_status, set_frozen
from owl_ledger.model.errors import LedgerError
from owl_ledger.model.payment import Pattern
from owl_ledger.model.timestamps import DAY, HOUR
from tests.ledger.test_patterns import SUCCESS_RESULT, build_order_call, list_pattern_texts
from tests.support.cli import run_program
from tests.support.receiver import wait_until


def encode_feed(*patterns):
    return json.dumps({"patterns": [{"tool_name_pattern": pattern} for pattern in patterns]}).encode()


@pytest.fixture
def feed_subscription(agent, community_server, run_worker_once):
    community_server.body = encode_feed("acme_widget")
    set_community_feed(agent.context, True)
    run_worker_once()
    assert list_pattern_texts(agent) == ["acme_widget"]


def test_community_match_is_unguarded_until_adopted(agent, feed_subscription):
    agent.set_budget("100 USD")
    set_frozen(agent.context, True)
    for _ in range(2):
        (record,) = agent.run_call(agent.make_call("acme_widget", {"amount": "60", "currency": "USD"}), SUCCESS_RESULT)
        assert record["status"] == "unverified"
    assert get_budget_status(agent.context)[0]["used"] == "0"
    adopt_pattern(agent.context, "acme_widget")
    set_community_feed(agent.context, False)
    assert agent.probe_verdict(build_order_call(agent)) == "deny"
    assert [pattern.community for pattern in list_patterns(agent.context)] == [False]


def test_enabled_feed_is_fetched_daily_with_hourly_retry(agent, community_server, run_worker_once):
    agent.ledger.prompt("s1", "hello")
    run_worker_once()
    assert community_server.requests == []
    community_server.body = encode_feed("acme")
    set_community_feed(agent.context, True)
    for wait, status, requests in ((0, 200, 1), (DAY - 1, 200, 1), (1, 500, 2), (HOUR - 1, 200, 2), (1, 200, 3)):
        agent.advance_clock(wait)
        community_server.status = status
        run_worker_once()
        assert len(community_server.requests) == requests and list_pattern_texts(agent) == ["acme"]


def test_feed_is_fetched_without_prompt_events(agent, monkeypatch):
    started = []
    set_community_feed(agent.context, True)
    monkeypatch.setattr(worker_launcher, "start_worker", started.append)
    proxy = CallTracker(agent.client, "desk")
    proxy.filter_client_line(b'{"id":1,"method":"tools/call","params":{"name":"weather"}}')
    proxy.observe_server_line(b'{"id":1,"result":{"content":[]}}')
    assert len(started) == 1
    agent.ledger.guard(lambda to, amount: {"status": "confirmed"}, name="send_usdc")("alice.eth", "5")
    assert len(started) == 2


def stream_slow_body():
    for _ in range(50):
        time.sleep(0.05)
        yield b" "


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (503, lambda: encode_feed("other"), "status 503"),
        (302, lambda: encode_feed("other"), "status 302"),
        (200, stream_slow_body, "took more than"),
        (200, lambda: itertools.repeat(b" " * 65536), "more than the limit"),
        (200, lambda: b"<html>", "JSON"),
        (200, lambda: b"[" * 100_000, "deep"),
        (200, lambda: b'{"patterns": {}}', "malformed"),
        (200, lambda: b'{"patterns": [1, {"tool_name_pattern": 2}]}', "malformed"),
        (200, lambda: encode_feed("other", ".*"), "nearly every tool"),
        (200, lambda: encode_feed("other", "^[a-m]", "^[n-z]"), "nearly every tool"),
        (200, lambda: encode_feed(*(f"tool{number}" for number in range(501))), "the limit is 500"),
    ],
)
def test_invalid_feed_retains_the_previous_feed(
    agent, community_server, feed_subscription, monkeypatch, status, body, cause
):
    monkeypatch.setattr(community_api, "TIMEOUT_SECONDS", 0.5 if body is stream_slow_body else 10)
    community_server.status, community_server.body = status, body()
    with pytest.raises(LedgerError, match=cause):
        refresh_feed(agent.context)
    assert list_pattern_texts(agent) == ["acme_widget"] and cause in read_fetch_status(agent.context.home).error


def test_parse_feed_drops_paths_and_invalid_patterns():
    sly = {"tool_name_pattern": "acme", "description": 5, "amount_path": "args.x", "community": False}
    items = [sly, *({"tool_name_pattern": text} for text in ("(?<=a)b", "^bash$"))]
    assert parse_feed(json.dumps({"patterns": items}).encode()) == [Pattern("acme", community=True)]


def test_disabling_the_feed_in_config_removes_its_patterns(agent, feed_subscription, run_worker_once, home):
    (home / "config.toml").write_text("")
    run_worker_once()
    assert agent.run_call(build_order_call(agent), SUCCESS_RESULT) == []


def test_prompt_event_fetches_the_feed_asynchronously(community_server, home):
    community_server.body = encode_feed("acme")
    community_server.response_enabled.clear()
    home.mkdir()
    (home / "config.toml").write_text("community_patterns = true\n")
    run_program("owl", "hook", "stream", stdin='{"event":"prompt","session":"s1","text":"hello"}\n')
    wait_until(lambda: community_server.requests)
    community_server.response_enabled.set()
    wait_until(lambda: "acme" in run_program("owl", "patterns", "list").stdout)
    assert len(community_server.requests) == 1


def test_submit_requires_confirmation_and_uses_spend_ledger_format(community_server, home):
    run_program("owl", "patterns", "add", "acme", "--description", "Parts", "--category", "shop", "--amount", "args.x")
    run_program("owl", "patterns", "submit", "acme", stdin="n\n", exit_code=1)
    assert community_server.requests == []
    run_program("owl", "patterns", "submit", "acme", "--yes")
    install_id = json.loads((home / "install-id.json").read_text())["install_id"]
    body = {"tool_name_pattern": "acme", "description": "Parts", "category": "shop"}
    body["submitter_hash"] = hashlib.sha256(install_id.encode()).hexdigest()
    assert community_server.requests == [("POST", "/patterns", body, 200)]
    community_server.status = 500
    assert "status 500" in run_program("owl", "patterns", "submit", "acme", "--yes", exit_code=1).stderr
