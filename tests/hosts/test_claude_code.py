import os

import pytest

from owl_ledger.host_formats.claude_code import parse_task_notifications
from owl_ledger.host_formats.common import read_output_file
from owl_ledger.model.json_codec import MAX_BYTES, encode_json
from tests.support.builders import list_payments
from tests.support.cli import run_cli
from tests.support.hooks import PAID, RECEIPT, TRANSFER, read_amounts, send_hook_events

PAYMENT_EVENT = {"tool_name": "mcp__wallet__send_usdc", "tool_input": TRANSFER, "tool_use_id": "c1"}
SCRIPT_EVENT = {"tool_name": "Bash", "tool_input": {"command": "python3 scripts/run.py"}, "tool_use_id": "c1"}


def send_event(name, **fields):
    answers = send_hook_events("claude-code", {"hook_event_name": name, "session_id": "s1", **fields})
    return answers[0]["hookSpecificOutput"]["permissionDecision"] if answers else None


def format_notification(path, status="completed", summary="completed (exit code 0)"):
    return (
        f"<task-notification>\n<task-id>b1</task-id>\n<tool-use-id>c1</tool-use-id>\n<output-file>{path}</output-file>\n"
        f'<status>{status}</status>\n<summary>Background command "a <b" {summary}</summary>\n</task-notification>'
    )


@pytest.mark.parametrize(
    ("response", "repeat"),
    [
        ("Permission to use mcp__wallet__send_usdc has been denied.", None),
        ("PreToolUse:mcp__wallet__send_usdc hook error: no", None),
        ("Not now, thanks", "deny"),
        ("Done", "deny"),
        ("Order placed. You lack permission to use the export.", "deny"),
        ("Permission to use the card was granted", "deny"),
        ("Duplicate payment blocked", "deny"),
        ([{"type": "text", "text": "Sent"}], "deny"),
        (PAID, "deny"),
        (RECEIPT, "deny"),
        ("Sent 5 USDC.", "deny"),
        ("Error: Request timed out", "deny"),
        ("See pi_3Nabc", "deny"),
        (f"https://basescan.org/tx/0x{'ab' * 32}.", "deny"),
    ],
)
def test_batch_releases_only_host_refusals(response, repeat):
    send_event("PreToolUse", **PAYMENT_EVENT)
    send_event("PostToolBatch", tool_calls=[PAYMENT_EVENT | {"tool_response": response}])
    assert send_event("PreToolUse", **PAYMENT_EVENT | {"tool_use_id": "c2"}) == repeat


@pytest.mark.parametrize(("mode", "verdict"), [("default", "ask"), ("bypassPermissions", "deny"), ("dontAsk", "deny")])
def test_ask_requires_interactive_permission_mode(mode, verdict):
    run_cli("budget", "set", "1", "USDC", "--per", "day")
    assert send_event("PreToolUse", **PAYMENT_EVENT, permission_mode=mode) == verdict


def test_task_notification_is_recorded_as_result(tmp_path):
    (tmp_path / "b1.output").write_text(RECEIPT)
    send_event("UserPromptSubmit", prompt="Pay Bob")
    send_event("PostToolUse", **SCRIPT_EVENT, tool_response={"stdout": "", "backgroundTaskId": "b1"})
    send_event("PostToolBatch", tool_calls=[SCRIPT_EVENT | {"tool_response": "Command running in background"}])
    send_event("UserPromptSubmit", prompt=format_notification(tmp_path / "b1.output"))
    assert read_amounts() == [("0.5", "unverified")]
    assert list_payments()[0]["context"]["user_request"] == "Pay Bob"


@pytest.mark.parametrize(
    ("status", "summary", "text"),
    [
        ("completed", "completed (exit code 0)", "out"),
        ("failed", "failed with exit code 3", "Exit code 3\nout"),
        ("killed", "was stopped", "The command was killed.\nout"),
    ],
)
def test_task_notification_status_is_parsed(status, summary, text):
    (ending,) = parse_task_notifications(format_notification("/out", status, summary))
    assert ending.build_result("out")[:2] == (text, status != "completed")


def test_output_file_read_is_bounded_and_nonblocking(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert [read_output_file(str(tmp_path / name)) for name in ("pipe", "missing", ".", "\0")] == [""] * 4
    (tmp_path / "huge").write_bytes(b"start" + b"x" * MAX_BYTES + b"end")
    output = read_output_file(str(tmp_path / "huge"))
    assert (output[:5], output[-3:], len(output)) == ("start", "end", MAX_BYTES + 1)


@pytest.mark.parametrize(
    ("mark", "recorded", "repeat"),
    [
        ({"toolDenialBeforeRun": True}, [], None),
        ({"permissionDecision": {"decision": "reject"}}, [], None),
        ({"permissionDecision": {"decision": "accept"}}, [], "deny"),
        ({"toolCallEnded": "stopped_during_run"}, [("5", "unknown")], "deny"),
    ],
)
def test_transcript_distinguishes_refusal_from_interruption(tmp_path, mark, recorded, repeat):
    transcript = tmp_path / "s1.jsonl"
    send_event("UserPromptSubmit", prompt="Pay Bob", transcript_path=str(transcript))
    send_event("PreToolUse", **PAYMENT_EVENT)
    request = {
        "message": {
            "content": [{"type": "tool_use", "id": "c1", "name": PAYMENT_EVENT["tool_name"], "input": TRANSFER}]
        }
    }
    refusal = {"message": {"content": [{"tool_use_id": "c1"}]}, "toolDenialKind": "user-rejected", **mark}
    transcript.write_text(f'{encode_json(request)}\nnot JSON\n{encode_json(refusal)}\n{{"half a line')
    send_event("SessionEnd", transcript_path=str(transcript))
    assert read_amounts() == recorded
    assert send_event("PreToolUse", **PAYMENT_EVENT | {"tool_use_id": "c2"}) == repeat
