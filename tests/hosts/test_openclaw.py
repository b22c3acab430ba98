"""OpenClaw's sessions, background commands and approvals, from the lines that the plugin sends."""

import itertools

import pytest

from tests.support.builders import list_activity, list_payments
from tests.support.cli import run_cli
from tests.support.hooks import PAID, RECEIPT, TRANSFER, read_amounts, send_hook_events

MAIN = {"sessionKey": "agent:main:main", "sessionId": "one"}
CHILD = {"sessionKey": "agent:main:subagent:7", "sessionId": "child"}
OWNER_IN_CHAT = MAIN | {"requester": {"channel": "telegram", "senderIsOwner": True}}
SCRIPT = {"command": "python3 scripts/run.py"}
IDS = itertools.count()


def make_event(hook, ctx=MAIN, **event):
    return {"hook": hook, "event": event, "ctx": ctx}


def make_call_events(tool, params, text="", ctx=MAIN, **details):
    names = {"toolName": tool, "params": params, "toolCallId": f"c{next(IDS)}", "runId": "r"}
    result = {"content": [{"type": "text", "text": text}], "details": details}
    return make_event("before_tool_call", ctx, **names), make_event("after_tool_call", ctx, **names, result=result)


def is_blocked(ctx=MAIN, tool="send_usdc", params=TRANSFER):
    """Check the call in a new adapter instance, as after a restart."""
    return send_hook_events("openclaw", make_call_events(tool, params, ctx=ctx)[0])[0].get("block", False)


@pytest.mark.parametrize(
    ("between", "session_id", "blocked"),
    [
        ([], "one", True),
        ([make_event("session_end", reason="shutdown")], "one", True),
        ([make_event("session_end", reason="compaction")], "two", True),
        ([make_event("after_compaction")], "two", True),
        ([*make_call_events("read", {}, ctx=MAIN | {"sessionId": "a run beside it"})], "one", True),
        ([make_event("session_end", reason="new")], "one", False),
        ([make_event("session_end", reason="daily")], "two", False),
        ([], "two", False),
    ],
)
def test_only_reset_starts_new_session(between, session_id, blocked):
    send_hook_events("openclaw", *make_call_events("send_usdc", TRANSFER, PAID), *between)
    assert is_blocked(MAIN | {"sessionId": session_id}) == blocked


def test_reset_count_persists_across_restart():
    send_hook_events(
        "openclaw", make_event("session_end", reason="new"), *make_call_events("send_usdc", TRANSFER, PAID)
    )
    assert is_blocked()


@pytest.mark.parametrize(
    "spawn",
    [
        make_call_events("sessions_spawn", {"task": "pay"}, childSessionKey=CHILD["sessionKey"]),
        [
            make_event(
                "subagent_spawned", {"requesterSessionKey": MAIN["sessionKey"]}, childSessionKey=CHILD["sessionKey"]
            )
        ],
    ],
)
def test_subagent_inherits_session_and_request(spawn):
    start = make_event("before_model_resolve", CHILD, prompt="[Subagent Context] You are running as a subagent")
    send_hook_events(
        "openclaw",
        make_event("message_received", content="Pay Bob"),
        *spawn,
        start,
        *make_call_events("send_usdc", TRANSFER, PAID, CHILD),
    )
    assert is_blocked(MAIN)
    assert list_payments()[0]["context"]["user_request"] == "Pay Bob"


def test_message_that_triggers_reset_is_recorded_in_new_session():
    fresh = MAIN | {"sessionId": "two"}
    start = make_event("before_model_resolve", fresh, prompt="[Mon 09:00] Pay Bob")
    send_hook_events(
        "openclaw",
        *(make_event("message_received", content="Pay Bob"), make_event("session_end", reason="daily"), start),
        *make_call_events("send_usdc", TRANSFER, PAID, fresh),
    )
    assert list_payments()[0]["context"]["user_request"] == "Pay Bob"


def make_poll_events(status, **details):
    return make_call_events(
        "process", {"action": "poll", "sessionId": "wild-seaslug"}, RECEIPT, status=status, **details
    )


COMPLETION_PROMPT = "An async command you ran earlier has completed.\n\nExec completed (wild-sea, code 0) :: "


@pytest.mark.parametrize(
    "ending",
    [
        [*make_poll_events("running", sessionId="wild-seaslug", aggregated="Sending")]
        + [*make_poll_events("completed", sessionId="wild-seaslug", exitCode=0, aggregated=RECEIPT)] * 2,
        make_poll_events("completed", sessionId="wild-seaslug", exitCode=0, output=RECEIPT),
        make_call_events(
            "process", {"action": "list"}, sessions=[{"sessionId": "wild-seaslug", "endedAt": 1, "tail": RECEIPT}]
        ),
        [make_event("before_model_resolve", prompt=COMPLETION_PROMPT + " ".join(RECEIPT.split()))],
    ],
)
def test_background_command_is_correlated_with_later_output(ending):
    send_hook_events(
        "openclaw",
        *make_call_events("exec", SCRIPT, "Command still running", status="running", sessionId="wild-seaslug"),
        *ending,
    )
    assert read_amounts() == [("0.5", "unverified")]
    assert [row["tool"] for row in list_activity()].count("exec") == 1
    assert is_blocked(tool="exec", params=SCRIPT | {"yieldMs": 500})


def test_code_mode_wrapper_call_is_ignored():
    before, after = make_call_events("exec", {"code": "await send_usdc()", "command": "await send_usdc()"}, RECEIPT)
    before["event"]["toolKind"] = "code_mode_exec"
    send_hook_events("openclaw", before, *make_call_events("send_usdc", TRANSFER, PAID), after)
    assert [row["tool"] for row in list_activity()] == ["send_usdc"]


def test_rejected_approval_releases_reservation():
    run_cli("budget", "set", "1", "USDC", "--per", "day")
    before, after = make_call_events(
        "send_usdc", TRANSFER, "Some words that a later version chose", OWNER_IN_CHAT, status="error"
    )
    retry = make_call_events("send_usdc", TRANSFER, ctx=OWNER_IN_CHAT)[0]
    answers = send_hook_events("openclaw", before, before | {"hook": "approval_refused"}, after, retry)
    assert answers[0]["requireApproval"]["allowedDecisions"] == ["allow-once", "deny"]
    assert "owl approve" in answers[3]["blockReason"]
    assert list_payments() == []


def test_tool_status_blocked_keeps_reservation():
    send_hook_events("openclaw", *make_call_events("send_usdc", TRANSFER, "The gateway timed out", status="blocked"))
    assert is_blocked()


@pytest.mark.parametrize("result", [RECEIPT, [{"type": "text", "text": RECEIPT}]])
def test_bare_result_of_cli_runtime_is_recorded(result):
    before, after = make_call_events("exec", SCRIPT)
    after["event"]["result"] = result
    send_hook_events("openclaw", before, after)
    assert read_amounts() == [("0.5", "unverified")]
    assert is_blocked(tool="exec", params=SCRIPT)


def test_bare_rejection_of_cli_runtime_allows_retry():
    params = {"command": f"cast send {TRANSFER['to']} --value 1ether"}
    before, after = make_call_events("exec", params)
    after["event"] |= {"result": "Error: insufficient funds for gas * price + value", "error": "failed"}
    send_hook_events("openclaw", before, after)
    assert read_amounts() == [("1", "failed")]
    assert not is_blocked(tool="exec", params=params)


def test_payment_typed_into_running_shell_is_guarded():
    run_cli("freeze")
    params = {"action": "write", "sessionId": "wild-seaslug", "data": f"cast send {TRANSFER['to']} --value 1ether\n"}
    assert is_blocked(tool="process", params=params)
    assert not is_blocked(tool="process", params=params | {"data": "ls\n"})
