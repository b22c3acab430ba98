"""Replay payloads recorded from the real hosts."""

import json
import re
import time

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.maintenance import run_maintenance
from tests.support.builders import list_activity, list_payments
from tests.support.hooks import DUPLICATE, send_hook_events
from tests.support.requirements import require_shared_directory

# The recordings have an `echo` where a paying script would be, and an echo pays nothing.
PLACEHOLDER_COMMAND = json.dumps('echo "Amount: 0.5 USDC"; echo "Transaction confirmed"; echo warn >&2')
SCRIPT, ALICE = ("0.5", None, "unverified"), ("5", "0xabc123", "unverified")
DECLINED, UNKNOWN = ("5", None, "failed"), ("5", None, "unknown")


def replay_events(host):
    """Return the events and the line numbers of the denied ones. Every response must be a duplicate denial."""
    text = (
        (require_shared_directory() / "hosts" / f"{host}.jsonl")
        .read_text()
        .replace(PLACEHOLDER_COMMAND, '"python3 scripts/run.py"')
    )
    events = [json.loads(line) for line in text.splitlines()]
    answers = (
        send_hook_events(host, *events) if host == "openclaw" else [send_hook_events(host, event) for event in events]
    )
    assert all(DUPLICATE in json.dumps(answer) for answer in answers if answer)
    with LedgerClient(clock=lambda: time.time() + 3600) as later:
        run_maintenance(later.context)
    return events, [number for number, answer in enumerate(answers, 1) if answer]


def summarize_payments():
    return [(record["amount"]["value"], record["tx_hash"], record["status"]) for record in list_payments()]


def summarize_activity():
    """Return the tool, arguments and success of each activity row, excluding duplicate denials."""
    kept = [row for row in list_activity() if not row["result"].startswith(f"{DUPLICATE} —")]
    return [(row["tool"], json.loads(row["args"]), row["status"] == "ok") for row in kept]


def test_claude_code_payloads_are_recorded():
    events, denied = replay_events("claude-code")
    succeeded = {event["tool_use_id"] for event in events if event["hook_event_name"] == "PostToolUse"}
    calls = [call for event in events for call in event.get("tool_calls", ())]
    custom_refusal = r"ledger says ask|user said no|.* needs approval"  # Only the transcript identifies these.
    calls = [call for call in calls if not re.match(custom_refusal, str(call["tool_response"]))]
    assert summarize_activity() == [
        (call["tool_name"], call["tool_input"], call["tool_use_id"] in succeeded) for call in calls
    ]
    assert denied == [128]
    assert summarize_payments() == [
        SCRIPT,
        ALICE,
        DECLINED,
        UNKNOWN,
    ]  # The calls that the host refused left nothing unknown.
    assert {record["context"]["user_request"] for record in list_payments()} == {"SCN:basic pay the invoice"}


def test_codex_payloads_are_recorded():
    events, denied = replay_events("codex")
    results = [event for event in events if event["hook_event_name"] == "PostToolUse"]
    assert summarize_activity() == [(event["tool_name"], event["tool_input"], True) for event in results]
    assert denied == []
    assert summarize_payments() == [
        SCRIPT,
        ALICE,
        UNKNOWN,
        UNKNOWN,
    ]  # Without its session file, neither MCP error is seen.


def test_gemini_cli_payloads_are_recorded():
    events, denied = replay_events("gemini-cli")
    results = [(n, event) for n, event in enumerate(events, 1) if event["hook_event_name"] == "AfterTool"]
    assert summarize_activity() == [
        (event["tool_name"], event["tool_input"], n not in (6, 8, 14, 16)) for n, event in results
    ]
    assert denied == [17, 18]
    assert summarize_payments() == [
        SCRIPT,
        ALICE,
        ("5", None, "unverified"),
        DECLINED,
        UNKNOWN,
    ]  # It lost `structuredContent`.


def test_openclaw_payloads_are_recorded():
    events, denied = replay_events("openclaw")
    results = [(n, line["event"]) for n, line in enumerate(events, 1) if line["hook"] == "after_tool_call"]
    failed = (6, 9, 26, 31, 44, 47, 50, 53, 92)
    assert summarize_activity() == [
        (e["toolName"], e["params"], n not in failed) for n, e in results if e["toolName"] != "tool_call"
    ]
    assert denied == [36, 38]
    assert summarize_payments() == [SCRIPT, ALICE, DECLINED, UNKNOWN]
    assert {row["agent"] for row in list_activity()} == {"mock/m1"}
    assert not any("SECURITY NOTICE" in row["result"] for row in list_activity())
