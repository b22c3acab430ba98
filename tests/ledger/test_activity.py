import hashlib
import json
import random

import pytest

from owl_ledger import Result
from owl_ledger.ledger.archival import archive_activity
from owl_ledger.ledger.queries import get_activity_page, get_activity_stats, iterate_activity
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.query import ActivityQuery
from owl_ledger.model.timestamps import DAY, HOUR
from tests.support.agent import ALICE
from tests.support.builders import make_success_result


def list_activity(agent, **query):
    return list(iterate_activity(agent.context, ActivityQuery(**query)))


def test_activity_row_has_documented_fields(agent):
    agent.run_call(
        agent.make_call("mp_token_balance", {"wallet": "main", "chain": "solana"}, agent="openai/m1"),
        Result("y" * 5000),
    )
    (row,) = list_activity(agent)
    assert row == {
        "id": row["id"],
        "timestamp": "2026-03-10T12:00:00.000Z",
        "tool": "mp_token_balance",
        "args": '{"wallet":"main","chain":"solana"}',
        "result": "y" * 2000,
        "wallet": "main",
        "chain": "solana",
        "status": "ok",
        "agent": "openai/m1",
    }


def test_denials_and_returned_errors_have_error_status(agent):
    agent.run_call(agent.make_transfer())
    denied = agent.make_transfer()
    agent.ledger.before(denied)
    agent.ledger.after(denied, Result(ran=False))
    agent.run_call(
        agent.make_call("owl_alert_add", {}), Result({"content": [{"type": "text", "text": '{"error":"no channel"}'}]})
    )
    assert [row["status"] for row in list_activity(agent)] == ["error", "error", "ok"]
    assert list_activity(agent)[1]["result"].startswith("Duplicate payment blocked")


def test_redelivery_is_logged_once_and_rerun_twice(agent):
    call = agent.make_call("search", {"q": "owls"})
    agent.run_call(call, Result("a"))
    agent.ledger.after(call, Result("a"))
    assert len(list_activity(agent)) == 1
    agent.run_call(call, Result("a"))
    assert (len(list_activity(agent)), agent.list_payments()) == (2, [])


def test_truncated_arguments_keep_length_and_hash(agent):
    content = "é" * 100_000
    agent.run_call(agent.make_call("Write", {"file_path": "a.txt", "content": content}), Result("ok"))
    agent.run_call(agent.make_call("Write", {"content": "x" * 60_000}), Result("ok"))
    agent.run_call(agent.make_call("plot", {"points": list(range(100_000))}), Result("ok"))
    many, whole, cut = (row["args"] for row in list_activity(agent))
    assert f"100000 characters, sha256:{hashlib.sha256(content.encode()).hexdigest()}" in json.loads(cut)["content"]
    assert json.loads(cut)["file_path"] == "a.txt"
    assert json.loads(whole) == {"content": "x" * 60_000}
    assert len(many) < 65536


def test_malformed_calls_are_logged_with_their_payments(agent):
    deep = {"password": "hunter2hunter2"}
    for _ in range(5000):
        deep = [deep]
    loop = {}
    loop["self"] = loop
    args = {"to": ALICE, "amount": "5", "deep": deep, "loop": loop, "n": float("nan"), "big": 10**5000, 7: b"\xff\0"}
    assert len(agent.run_call(agent.make_call("send_usdc", args, session="a\0\ud800" * 500))) == 1
    agent.run_call(agent.make_call("t\0\udfff" * 300, None), Result(object()))
    assert len(list_activity(agent)) == 2
    assert "hunter2" not in list_activity(agent)[1]["args"]


def test_filters_counts_and_pages_are_consistent(agent):
    for number in range(40):
        call = agent.make_call(f"tool{number % 3}", {"n": number, "chain": "base" if number % 2 else ""})
        agent.run_call(call, Result("x", is_error=number % 5 == 0))
        agent.advance_clock(5 * HOUR * (number % 2))
    for since in ("", "2026-03-12T00:00:00.000Z", "2026-03-11T09:30:00.000Z"):
        listed = list_activity(agent, since=since)
        counts = get_activity_stats(agent.context, since)
        assert (counts["total"], counts["errors"]) == (
            len(listed),
            len(list_activity(agent, since=since, status="error")),
        )
        assert counts["by_chain"] == {"base": len(list_activity(agent, since=since, chain="base"))}
    seen, cursor = [], ""
    while cursor or not seen:
        items, cursor = get_activity_page(agent.context, ActivityQuery(), cursor, 7)
        seen += [json.loads(row["args"])["n"] for row in items]
    assert seen == list(reversed(range(40)))


@pytest.mark.parametrize("purge", [False, True])
def test_archival_keeps_payments_and_duplicate_index(agent, purge):
    agent.ledger.prompt("s1", "pay")
    call, result = agent.make_transfer(), Result({"status": "success"})
    agent.run_call(call, result)
    agent.advance_clock(2 * DAY)
    agent.run_call(agent.make_call("search", {}), Result("kept"))
    cleared = archive_activity(agent.context, "2026-03-11", purge)
    assert (cleared.calls, cleared.archive is None) == (1, purge)
    assert ([row["result"] for row in list_activity(agent)], get_activity_stats(agent.context)["total"]) == (
        ["kept"],
        1,
    )
    assert agent.ledger.after(call, result) == []
    assert (len(agent.list_payments()), agent.probe_verdict(call)) == (1, "deny")


@pytest.mark.sqlite_only
def test_purge_removes_text_from_all_files(agent, home):
    agent.ledger.prompt("s1", "private-words")
    agent.run_call(agent.make_call("search", {"q": "private-words"}), Result("private-words"))
    archive_activity(agent.context, purge=True)
    assert not [path for path in home.rglob("*") if path.is_file() and b"private-words" in path.read_bytes()]


def test_archival_keeps_current_user_request(agent):
    agent.ledger.prompt("s1", "buy the data")
    archive_activity(agent.context)
    assert agent.run_call(agent.make_transfer(), make_success_result())[0]["context"]["user_request"] == "buy the data"


@pytest.mark.sqlite_only
@pytest.mark.parametrize("seed", range(3))
def test_deferred_activity_is_listed_in_full_and_verifies_at_any_point(agent, seed):
    rng, call_count = random.Random(seed), 0
    for _ in range(4):
        for _ in range(rng.randrange(300)):
            call_id = f"c{call_count}" if rng.random() < 0.003 else ""
            agent.run_call(agent.make_call("search", {"n": call_count}, call_id=call_id), Result("ok"))
            call_count += 1
        assert verify_ledger(agent.context).problems == []
        if rng.random() < 0.5:
            assert get_activity_stats(agent.context)["total"] == call_count
    assert [json.loads(row["args"])["n"] for row in list_activity(agent)] == list(reversed(range(call_count)))


@pytest.mark.sqlite_only
def test_ordinary_call_commits_only_its_entry_and_is_still_purged(agent):
    agent.run_call(agent.make_call("search", {"q": "private"}, call_id=""), Result("ok"))
    assert agent.context.db.fetch_all("SELECT count(*) FROM activity") == [(0,)]
    assert archive_activity(agent.context, purge=True).calls == 1


@pytest.mark.sqlite_only
def test_purge_removes_the_arguments_of_a_call_under_the_proxy(agent, home):
    agent.ledger.prompt("s1", "private-words")
    agent.run_call(agent.make_call("Bash", {"command": "./job private-words"}, proxy_run="r1"), Result("ok"))
    archive_activity(agent.context, purge=True)
    assert not [path for path in home.rglob("*") if path.is_file() and b"private-words" in path.read_bytes()]
