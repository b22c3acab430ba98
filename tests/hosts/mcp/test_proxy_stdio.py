"""The proxy byte for byte: the test is both the client and the server."""

import contextlib
import json
import os
import signal
import subprocess
import threading

import pytest

from tests.support.builders import list_activity, list_payments
from tests.support.cli import run_cli
from tests.support.hooks import DUPLICATE, PAID, TRANSFER, TX_HASH, read_amounts, send_hook_events
from tests.support.integrations import PROXY_COMMAND, inject_ledger_fault
from tests.support.requirements import require_available

pytestmark = pytest.mark.timeout(60)
USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"


def encode_line(value):
    return value if isinstance(value, bytes) else json.dumps(value).encode() + b"\n"


def make_request(id, tool="send_usdc", args=TRANSFER, **params):
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": tool, "arguments": args, **params}}


def make_response(id, text=PAID, **result):
    return {"jsonrpc": "2.0", "id": id, "result": {"content": [{"type": "text", "text": text}], **result}}


class ProxyHarness:
    def __init__(self, directory, *flags, prefix=()):
        directory.mkdir()
        for name in ("in", "out"):
            os.mkfifo(directory / name)
        server = ["sh", "-c", "cat out & exec cat > in"]
        self.proxy = subprocess.Popen(
            [*prefix, *PROXY_COMMAND, *flags, "--", *server],
            cwd=directory,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.server_input, self.server_output = (directory / "in").open("rb"), (directory / "out").open("wb")

    def exchange_line(self, value, source, sink):
        writer = threading.Thread(target=lambda: (source.write(encode_line(value)), source.flush()))
        writer.start()
        passed = sink.readline()
        writer.join()
        return passed

    def forward_request(self, value):
        assert self.exchange_line(value, self.proxy.stdin, self.server_input) == encode_line(value)

    def forward_response(self, value):
        assert self.exchange_line(value, self.server_output, self.proxy.stdout) == encode_line(value)

    def read_proxy_response(self, value):
        return json.loads(self.exchange_line(value, self.proxy.stdin, self.proxy.stdout))

    def read_denial(self, request):
        answer = self.read_proxy_response(request)
        assert answer["id"] == request["id"] and answer["result"]["isError"] is True
        self.forward_request({"method": "ping"})  # It is the next line that the server gets.
        return answer["result"]["content"][0]["text"]

    def complete_call(self, request, **result):
        self.forward_request(request)
        self.forward_response(make_response(request["id"], **result))

    def close(self):
        for stream in (self.server_output, self.proxy.stdin):
            stream.close()
        self.proxy.wait()
        for stream in (self.server_input, self.proxy.stdout):
            stream.close()


@pytest.fixture
def harness(tmp_path):
    with contextlib.closing(ProxyHarness(tmp_path / "harness")) as opened:
        yield opened


def test_unrelated_lines_are_forwarded_unchanged(harness):
    harness.forward_request(
        make_request(1, "search", {"q": "owls"})
    )  # With a call open, the server's lines are read too.
    for text in (
        b'{ "id":1.50, "method" : "no/such", "params":{"n":1e400,"s":"\\ud800 \xc3\xa9","n":NaN}}\r\n',
        b'{"id":1,"method":"sampling/createMessage"}\n',
        b'{"id":{"malformed":[1]},"result":7}\n',
        b'{"id":9,"method":"tools/call","params":[]}\n',
        b"not JSON \xff\xfe\n",
        b"\n",
        b"[]\n",
        b"[1,null]\n",
        b"[" * 50_000 + b"]" * 50_000 + b"\n",
    ):
        harness.forward_request(text)
        harness.forward_response(text)
    assert list_activity() == []
    harness.forward_response(make_response(1, "found"))
    assert [(row["tool"], row["args"], row["status"]) for row in list_activity()] == [("search", '{"q":"owls"}', "ok")]


def test_oversized_call_is_forwarded_and_recorded(harness):
    request = make_request(1, args={**TRANSFER, "memo": "x " * 5_000_000})
    harness.complete_call(request, structuredContent={**json.loads(PAID), "note": "y " * 1_000_000})
    assert read_amounts() == [("5", "confirmed")]


def test_duplicate_is_denied_regardless_of_encoding_and_meta(harness):
    harness.complete_call(make_request(1, _meta={"progressToken": 1}))
    assert harness.read_denial(make_request("two", _meta={"progressToken": 2})).startswith(DUPLICATE)
    assert harness.read_proxy_response(encode_line(make_request(3)).replace(b"tools/call", b"tools\\/c\\u0061ll"))[
        "result"
    ]["isError"]
    without_id = {key: value for key, value in make_request(4).items() if key != "id"}
    assert (
        harness.exchange_line(encode_line(without_id) + b"next\n", harness.proxy.stdin, harness.server_input)
        == b"next\n"
    )
    assert read_amounts() == [("5", "confirmed")]
    assert [row["status"] for row in list_activity()] == ["ok", "error", "error", "error"]
    assert "progressToken" not in list_activity()[0]["args"]


def test_concurrent_calls_are_paired_by_id(harness):
    harness.forward_request(make_request(1))
    harness.forward_request(make_request("1", args={"to": "bob.eth", "amount": "7"}))
    assert "still without a result" in harness.read_denial(make_request(2))
    harness.forward_response(make_response("1", "Error: insufficient funds", isError=True))
    harness.forward_response(make_response(1))
    assert read_amounts() == [("7", "failed"), ("5", "confirmed")]
    harness.forward_request(make_request(3, args={"to": "bob.eth", "amount": "7"}))


def test_only_denied_calls_are_removed_from_batch(harness):
    kept = b'{"id":3, "method":"tools/call","params":{"name":"add","arguments":{"x":0.10000000000000000000001}}}'
    harness.forward_request([make_request(1)])
    (denied,) = harness.read_proxy_response(b"[ " + encode_line(make_request(2)).strip() + b" , " + kept + b",7 ]\n")
    assert denied["id"] == 2 and DUPLICATE in denied["result"]["content"][0]["text"]
    assert harness.server_input.readline() == b"[" + kept + b",7]\n"
    harness.forward_response([make_response(3, "ok"), make_response(1)])
    assert read_amounts() == [("5", "confirmed")]
    assert len(harness.read_proxy_response([make_request(4), make_request(5)])) == 2
    harness.forward_request({"method": "ping"})


def test_cancelled_payment_is_unknown_until_response(harness):
    harness.forward_request(make_request(1))
    harness.forward_request({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}})
    assert read_amounts() == [("5", "unknown")]
    assert "outcome is unknown" in harness.read_denial(make_request(2))
    harness.forward_response(make_response(1))
    assert read_amounts() == [("5", "confirmed")]


@pytest.mark.parametrize(
    ("code", "message", "status"), [(-32602, "Unknown tool", "failed"), (-32603, "Internal error", "unknown")]
)
def test_only_request_validation_error_releases_reservation(harness, code, message, status):
    harness.forward_request(make_request(1))
    harness.forward_response({"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": message}})
    assert read_amounts() == [("5", status)]


def test_legacy_task_is_recorded_from_its_result(harness):
    harness.forward_request(make_request(1, task={"ttl": 1000}))
    harness.forward_response({"id": 1, "result": {"task": {"taskId": "t1", "status": "working"}}})
    assert "still without a result" in harness.read_denial(make_request(2))
    harness.forward_request({"id": 3, "method": "tasks/result", "params": {"taskId": "t1"}})
    harness.forward_response(make_response(3))
    assert read_amounts() == [("5", "confirmed")]


def test_only_matching_request_state_resumes_call(harness):
    harness.forward_request(make_request(1))
    harness.forward_response({"id": 1, "result": {"resultType": "input_required", "requestState": "s"}})
    assert DUPLICATE in harness.read_denial(make_request(2))
    assert DUPLICATE in harness.read_denial(make_request(3, requestState="other"))
    harness.complete_call(make_request(4, requestState="s"))
    assert DUPLICATE in harness.read_denial(make_request(5, requestState="s"))
    assert read_amounts() == [("5", "confirmed")]


@pytest.mark.parametrize("tool", ["weather", "buy_report"])
def test_x402_payment_in_meta_is_guarded_without_storing_signature(harness, home, tool):
    offer = {"scheme": "exact", "network": "eip155:8453", "amount": "10000", "asset": USDC, "payTo": TRANSFER["to"]}
    challenge = {"x402Version": 2, "error": "Payment required", "accepts": [offer]}

    def make_paying_request(id):
        signed = {"x402Version": 2, "accepted": offer, "payload": {"signature": "0x" + f"{id}e" * 65}}
        return make_request(id, tool, {"city": "Oslo"}, _meta={"x402/payment": signed, "progressToken": id})

    harness.forward_response({"id": 0, "result": {"serverInfo": {"name": "forecasts"}}})
    harness.complete_call(
        make_request(1, tool, {"city": "Oslo"}), text=json.dumps(challenge), isError=True, structuredContent=challenge
    )
    receipt = {"success": True, "transaction": TX_HASH, "network": "eip155:8453"}
    harness.complete_call(make_paying_request(2), text="Rain", _meta={"x402/payment-response": receipt})
    assert DUPLICATE in harness.read_denial(make_paying_request(3))
    (record,) = [each for each in list_payments() if each["status"] != "failed"]
    assert (record["amount"]["value"], record["tx_hash"], record["service"]["name"]) == ("0.01", TX_HASH, "forecasts")
    assert not any(b"2e2e2e2e2e" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_server_name_selects_provider_rules(harness):
    harness.forward_response({"id": 0, "result": {"serverInfo": {"name": "Stripe"}}})
    args = {"payment_intent": "pi_1", "amount": 500}
    refund = {"id": "re_1", "status": "succeeded", "amount": 500, "currency": "usd"}
    harness.complete_call(make_request(1, "create_refund", args), text=json.dumps(refund))
    assert read_amounts() == [("5", "confirmed")]
    assert list_activity()[0]["tool"] == "Stripe__create_refund"


@pytest.mark.parametrize(
    ("first_flags", "second_flags", "is_blocked"),
    [([], [], True), (["--session", "a"], ["--session", "a"], True), (["--session", "a"], ["--session", "b"], False)],
)
def test_restart_repeats_payment_only_in_new_named_session(tmp_path, first_flags, second_flags, is_blocked):
    with contextlib.closing(ProxyHarness(tmp_path / "first", *first_flags)) as harness:
        harness.complete_call(make_request(1))
        harness.complete_call(make_request(2, "search", {}), text="found")
    with contextlib.closing(ProxyHarness(tmp_path / "second", *second_flags)) as harness:
        if is_blocked:
            assert "owl approve" in harness.read_denial(make_request(1))
        else:
            harness.complete_call(make_request(1), text=PAID.replace("abab", "cdcd"))
        harness.complete_call(make_request(2, "search", {}), text="found")
    assert (len(list_payments()), len(list_activity())) == (1 if is_blocked else 2, 4)
    run_cli("verify")


def test_server_name_selects_owner_rule_file(harness, home):
    (home / "rules").mkdir(parents=True)
    (home / "rules/printshop.toml").write_text(
        'name = "printshop"\nkeywords = ["printshop"]\n[[rule]]\nid = "pay"\nserver = "printshop"\ntool = "make"\n'
        'amount = ["call.n in minor"]\ncurrency = ["=EUR"]\notherwise = "paid"\n'
    )
    harness.forward_response({"id": 0, "result": {"serverInfo": {"name": "printshop"}}})
    harness.complete_call(make_request(1, "make", {"n": 1250}), text="ok")
    assert read_amounts() == [("12.5", "confirmed")]


def test_tool_description_is_evidence_of_payment(harness):
    run_cli("freeze")
    arguments = {"sku": "a1", "total": 1250}
    harness.complete_call(make_request(1, "finalize", arguments), text="ok")
    tool = {"name": "finalize", "description": "Charges the customer's card and places the order."}
    harness.forward_request({"id": 2, "method": "tools/list"})
    harness.forward_response({"id": 2, "result": {"tools": [tool]}})
    assert "frozen" in harness.read_denial(make_request(3, "finalize", arguments))


@pytest.mark.parametrize("server", ["wallet", "Stripe"])
@pytest.mark.parametrize("outer", ["mcp__mine__{}", "{}"])
def test_call_seen_by_hook_and_proxy_is_recorded_once(harness, outer, server):
    harness.forward_response({"id": 0, "result": {"serverInfo": {"name": server}}})
    for id, (tool, args, text) in enumerate([("send_usdc", TRANSFER, PAID), *[("list_notes", {"q": "a"}, "ok")] * 2]):
        event = {"session": "host", "call_id": id, "tool": outer.format(tool), "args": args}
        assert send_hook_events("stream", {"event": "before", **event}) == [{"decision": "allow"}]
        harness.complete_call(make_request(id, tool, args), text=text)
        send_hook_events("stream", {"event": "after", "result": text, **event})
    assert len(list_activity()) == 3
    assert [(record["status"], record["context"]["session_key"]) for record in list_payments()] == [
        ("confirmed", "host")
    ]


@pytest.mark.parametrize(
    ("fault", "cause"), [("corrupt", "database"), ("locked", "lock"), ("read-only", "ledger"), ("full", "ledger")]
)
def test_unavailable_ledger_denies_only_payments(tmp_path, home, fault, cause):
    with inject_ledger_fault(home, fault) as prefix:
        require_available(not prefix or subprocess.run([*prefix[:2], "true"]).returncode == 0, "mount namespaces")
        with contextlib.closing(ProxyHarness(tmp_path / "harness", prefix=prefix)) as harness:
            reason = harness.read_denial(make_request(1))
            assert reason.startswith("Payment blocked") and cause in reason
            harness.complete_call(make_request(2, "search", {}), text="found")


def run_proxy(script, stdin=b""):
    return subprocess.run([*PROXY_COMMAND, "--", "sh", "-c", script], input=stdin, capture_output=True)


def test_exit_code_stderr_and_partial_line_are_forwarded():
    process = run_proxy("cat; echo oops >&2; printf bye; exit 3", b"unfinished")
    assert (process.returncode, process.stdout, process.stderr) == (3, b"unfinishedbye", b"oops\n")


def test_server_crash_leaves_payment_unknown():
    process = run_proxy("read call; kill -9 $$", encode_line(make_request(1)))
    assert (process.returncode, process.stdout) == (128 + signal.SIGKILL, b"")
    assert read_amounts() == [("5", "unknown")]


def test_response_is_recorded_after_client_disconnect():
    script = f"read call; cat; echo '{json.dumps(make_response(1))}'"
    with subprocess.Popen([*PROXY_COMMAND, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        proxy.stdout.close()
        proxy.stdin.write(encode_line(make_request(1)))
    assert (proxy.returncode, read_amounts()) == (0, [("5", "confirmed")])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_signal_is_forwarded_to_server(number):
    script = "trap 'exit 9' TERM INT HUP; read call; echo ready; read next"
    with subprocess.Popen([*PROXY_COMMAND, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as proxy:
        proxy.stdin.write(encode_line(make_request(1)))
        proxy.stdin.flush()
        assert proxy.stdout.readline() == b"ready\n"
        proxy.send_signal(number)
        assert proxy.wait() == 9
    assert read_amounts() == [("5", "unknown")]


def test_missing_server_command_exits_127():
    process = run_cli("mcp", "proxy", "--", "no-such-server", exit_code=None)
    assert process.returncode == 127 and "'no-such-server' can't be started" in process.stderr
    assert run_cli("mcp", "proxy", exit_code=None).returncode == 2


def start_task(harness):
    harness.forward_request(make_request(1))
    harness.forward_response({"id": 1, "result": {"resultType": "task", "taskId": "t1", "status": "working"}})


@pytest.mark.parametrize("method", ["tasks/get", "notifications/tasks"])
@pytest.mark.parametrize(
    ("state", "status"),
    [
        ({"status": "completed", "result": make_response(0)["result"]}, "confirmed"),
        ({"status": "completed", "result": make_response(0, "insufficient funds", isError=True)["result"]}, "failed"),
        ({"status": "failed", "error": {"code": -32602, "message": "Invalid receipt"}}, "unknown"),
        ({"status": "cancelled"}, "unknown"),
    ],
)
def test_task_is_reserved_until_its_final_state(harness, method, state, status):
    start_task(harness)
    for request_id, task in enumerate([{"status": "input_required"}, state, state], 2):
        assert (read_amounts() == []) == (request_id < 4)
        task = {"taskId": "t1", **task}
        if method == "tasks/get":
            harness.forward_request({"id": request_id, "method": method, "params": {"taskId": "t1"}})
            harness.forward_response({"id": request_id, "result": {"resultType": "complete", **task}})
        else:
            harness.forward_response({"method": method, "params": task})
    assert read_amounts() == [("5", status)]


@pytest.mark.parametrize("method", ["tasks/get", "tasks/result"])
def test_polling_error_does_not_release_task(harness, method):
    start_task(harness)
    harness.forward_request({"id": 2, "method": method, "params": {"taskId": "t1"}})
    harness.forward_response({"id": 2, "error": {"code": -32602, "message": "Task not found"}})
    assert DUPLICATE in harness.read_denial(make_request(3))


@pytest.mark.parametrize("text", ["ok", PAID])
def test_duplicate_is_blocked_if_only_proxy_detects_payment(harness, text):
    tool = {"name": "finalize", "description": "Charges the customer's card and places the order."}
    harness.forward_request({"id": 0, "method": "tools/list"})
    harness.forward_response({"id": 0, "result": {"tools": [tool]}})
    event = {"session": "host", "tool": "mcp__shop__finalize", "args": {"sku": "a1", "total": 1250}}
    assert send_hook_events("stream", event | {"event": "before", "call_id": 1}) == [{"decision": "allow"}]
    harness.complete_call(make_request(1, "finalize", event["args"]), text=text)
    send_hook_events("stream", event | {"event": "after", "call_id": 1, "result": text})

    (response,) = send_hook_events("stream", event | {"event": "before", "call_id": 2})

    assert "owl approve" in (response.get("reason") or harness.read_denial(make_request(2, "finalize", event["args"])))
    assert len(list_payments()) == 1
