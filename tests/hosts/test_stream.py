import json
import subprocess

import pytest

from tests.support.builders import list_activity
from tests.support.cli import run_cli
from tests.support.hooks import DUPLICATE, PAID, TRANSFER, TX_HASH, read_amounts, send_hook_events
from tests.support.requirements import BIN


def make_event(kind, call_id="c1", **fields):
    return {"event": kind, "session": "s1", "call_id": call_id, "tool": "send_usdc", "args": TRANSFER, **fields}


def test_each_response_is_flushed():
    pipe = subprocess.PIPE
    with subprocess.Popen([BIN / "owl", "hook", "stream"], stdin=pipe, stdout=pipe, text=True) as stream:

        def send_event(message):
            print(json.dumps(message), file=stream.stdin, flush=True)
            return json.loads(stream.stdout.readline())

        assert send_event({"event": "prompt", "session": "s1", "text": "Pay Bob"}) == {}
        assert send_event(make_event("before", agent="acme/m1", skill="bills")) == {"decision": "allow"}
        (record,) = send_event(make_event("after", result=PAID, duration_ms=12.5))["payments"]
        assert send_event(make_event("after", result=PAID)) == {"payments": []}
        denial = send_event(make_event("before", "c2"))
        assert send_event({"event": "end_turn"}) == {}
    assert stream.returncode == 0
    assert (record["tx_hash"], record["execution_time_ms"]) == (TX_HASH, 12)
    assert (record["context"]["user_request"], record["context"]["skill"]) == ("Pay Bob", "bills")
    assert denial["decision"] == "deny"
    assert denial["reason"].startswith(DUPLICATE)
    assert f"owl approve {denial['id']}" in denial["reason"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "empty"),
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ("[" * 100_000, "JSON"),
        ('{"event": ["before"]}', '"event"'),
        ('{"event": "before"}', '"tool"'),
        ('{"event": "before", "tool": 7}', '"tool" must be a string'),
        ('{"event": "prompt", "session": {}}', '"session" must be a string'),
        (json.dumps(make_event("after", ran="maybe")), '"ran" must be true or false'),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_line_returns_error_and_stream_continues(line, cause):
    lines = run_cli("hook", "stream", stdin=f"{line}\n{json.dumps(make_event('before'))}").stdout.splitlines()
    assert cause in json.loads(lines[0])["error"]
    assert lines[1:] == ['{"decision":"allow"}']


def test_oversized_and_malformed_calls_are_recorded():
    deep = "[" * 5000 + "]" * 5000
    malformed = json.dumps(
        make_event("after", result=PAID, args=TRANSFER | {"memo": "DEEP", "n": float("nan"), "s": "\ud800"})
    )
    large = json.dumps(make_event("after", "c2", tool="read", args="text", result="x" * 40_000_000))
    answers = run_cli("hook", "stream", stdin=malformed.replace('"DEEP"', deep) + f"\n{large}\n").stdout.splitlines()
    assert [len(json.loads(answer)["payments"]) for answer in answers] == [1, 0]
    assert [row["tool"] for row in list_activity()] == ["send_usdc", "read"]


def test_running_call_stays_reserved_until_final_result():
    answers = send_hook_events(
        "stream",
        make_event("before"),
        make_event("after", result="Sending", running=True),
        make_event("before", "c2"),
        make_event("after", result=PAID),
    )
    assert answers[2]["decision"] == "deny"
    assert read_amounts() == [("5", "confirmed")]
    assert len(list_activity()) == 2  # The call and the denied repeat.


def test_rejected_ask_releases_reservation():
    run_cli("budget", "set", "1", "USDC", "--per", "day")
    asks = make_event("before", can_ask=True), make_event("after", ran=False), make_event("before", "c2", can_ask=True)
    assert [answer.get("decision") for answer in send_hook_events("stream", *asks)] == ["ask", None, "ask"]


def test_optional_field_of_wrong_type_is_coerced():
    malformed = make_event("after", agent={"provider": "openai", "model": "m1"}, is_error="timeout", result="timed out")
    (payment,) = json.loads(run_cli("hook", "stream", stdin=json.dumps(malformed)).stdout)["payments"]
    assert (payment["context"]["agent"], payment["status"]) == ("openai/m1", "unknown")


@pytest.mark.parametrize(
    ("pays", "amount"), [({"amount": "7.5", "currency": "EUR", "payee": "Lab"}, "7.5"), (True, None)]
)
def test_declared_payment_is_guarded_and_recorded(pays, amount):
    call = {"tool": "order_prints", "args": {"count": 3}, "pays": pays}
    events = make_event("before", **call), make_event("after", result="ok", **call), make_event("before", "c2", **call)
    first, result, duplicate = send_hook_events("stream", *events)
    assert (first["decision"], result["payments"][0]["amount"]["value"]) == ("allow", amount)
    assert duplicate["reason"].startswith(DUPLICATE)


def test_result_uses_its_own_arguments_if_they_changed():
    changed_event = make_event("after", args=TRANSFER | {"amount": "9"}, result={"status": "confirmed"})
    send_hook_events("stream", make_event("before"), changed_event)
    assert read_amounts() == [("9", "confirmed")]
