"""Rollout file cases that the real Codex cannot be scripted to produce."""

from unittest import mock

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.model.json_codec import encode_json
from tests.support.builders import list_activity
from tests.support.hooks import RECEIPT, TRANSFER, send_hook_events


def format_completed_item(call_id):
    item = {"type": "CommandExecution", "id": call_id, "command": ["sh", "-c", f"./{call_id}"], "source": "agent"}
    item |= {"aggregated_output": RECEIPT, "exit_code": 0}
    return encode_json({"payload": {"type": "item_completed", "item": item}}) + "\n"


def send_event(rollout, name, **fields):
    return send_hook_events(
        "codex", {"hook_event_name": name, "session_id": "s", "transcript_path": str(rollout), **fields}
    )


def test_rollout_tail_reads_only_new_complete_lines(tmp_path):
    rollout = tmp_path / "rollout.jsonl"
    for text in (
        format_completed_item("old"),
        format_completed_item("new")[:90],
        format_completed_item("new")[90:],
        "",
    ):
        with rollout.open("a") as file:
            file.write(text)
        send_event(rollout, "Stop")
    assert [row["args"] for row in list_activity()] == ['{"command":"./new"}']


def test_rollout_error_does_not_allow_duplicate(tmp_path):
    rollout = tmp_path / "rollout.jsonl"
    pay = {"tool_name": "send_usdc", "tool_input": TRANSFER}
    assert send_event(rollout, "PreToolUse", **pay, tool_use_id="c1") == []
    rollout.write_text(format_completed_item("malformed") + format_completed_item("next"))
    with mock.patch.object(LedgerClient, "after", side_effect=RuntimeError):
        (answer,) = send_event(rollout, "PreToolUse", **pay, tool_use_id="c2")
    assert answer["hookSpecificOutput"]["permissionDecision"] == "deny"
    send_event(rollout, "Stop")
    assert list_activity()[-1]["args"] == '{"command":"./next"}'
