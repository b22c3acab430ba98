"""When the network fails, a call that may pay is denied, all else runs, and everything arrives later, once."""

import os
import socket
import threading
import time
from contextlib import closing, nullcontext

import pytest

from owl_ledger import Call, Result
from owl_ledger.client import remote_backend
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.queries import list_refusals, list_running_calls
from owl_ledger.ledger.tokens import create_token, revoke_token
from owl_ledger.rpc.errors import TransportError
from owl_ledger.rpc.http_connection import HttpConnectionPool
from tests.support.builders import list_payments, make_success_result, make_transfer_call, record_payment
from tests.support.hooks import DUPLICATE
from tests.support.server import list_call_activity, make_lookup_call


@pytest.fixture
def ledger(deployment, faulty_proxy):
    ledger = deployment.open_ledger(url=faulty_proxy.url)
    ledger.before(make_lookup_call())  # It has the patterns from here on.
    return ledger


def test_outage_denies_payments_and_loses_nothing(deployment, faulty_proxy, ledger):
    running, refused, other = make_transfer_call(), make_transfer_call(), make_lookup_call()
    assert ledger.before(running).verdict == "allow"
    faulty_proxy.fault = "refuse"
    assert ledger.after(running, make_success_result()) == []
    decision = ledger.before(refused)
    assert decision.verdict == "deny" and f"{faulty_proxy.url} can't be reached" in decision.reason
    ledger.prompt("s1", "now buy the rest")
    for text in ("first", "second"):
        assert ledger.before(other).verdict == "allow"
        ledger.after(other, Result(text))

    faulty_proxy.fault = None
    assert DUPLICATE in ledger.before(running).reason
    assert record_payment(ledger, refused)["context"]["user_request"] == "now buy the rest"
    assert [record["status"] for record in list_payments(ledger.context)] == ["confirmed"] * 2
    assert [row["result"] for row in list_call_activity(deployment, other)] == ["first", "second"]
    assert [row["status"] for row in list_call_activity(deployment, refused)] == ["error", "ok"]
    assert not os.path.exists(ledger.context.home.spool)


def test_ordinary_call_flushes_spool(deployment, faulty_proxy, ledger):
    call = make_lookup_call()
    faulty_proxy.fault = "refuse"
    for number in range(60):
        ledger.after(call, Result(str(number)))
    faulty_proxy.fault = None
    while os.path.exists(ledger.context.home.spool):
        ledger.after(make_lookup_call(), Result("back"))
    assert [row["result"] for row in list_call_activity(deployment, call)] == [str(number) for number in range(60)]


def test_spooled_prompt_does_not_replace_newer_prompt(faulty_proxy, ledger, monkeypatch):
    faulty_proxy.fault = "refuse"
    ledger.prompt("s1", "the old request")
    faulty_proxy.fault = None
    monkeypatch.setattr(remote_backend, "_SPOOL_TIMEOUT_SECONDS", -1)  # As with a long backlog.
    ledger.prompt("s1", "the new request")
    assert record_payment(ledger)["context"]["user_request"] == "the new request"


def test_retry_after_lost_response_returns_original_decision(deployment, faulty_proxy, ledger):
    call = make_transfer_call(call_id="c1")
    faulty_proxy.responses_to_drop = 1
    assert ledger.before(call).verdict == "allow"
    assert len(list_running_calls(ledger.context)) == 1
    faulty_proxy.responses_to_drop = 1
    repeat = ledger.before(call)
    assert repeat.verdict == "deny" and "still without a result" in repeat.reason
    assert [(each["id"], each["times"]) for each in list_refusals(ledger.context)] == [(repeat.id, 1)]
    faulty_proxy.responses_to_drop = 1
    asked = ledger.before(call._replace(session="s2", can_ask=True))
    assert asked.verdict == "ask" and f"owl approve {asked.id}" in asked.reason
    assert len(list_running_calls(ledger.context)) == 2


def test_unacknowledged_reservation_is_cancelled(faulty_proxy, ledger):
    call = make_transfer_call()
    faulty_proxy.fault = "lose"
    assert ledger.before(call).verdict == "deny"
    faulty_proxy.fault = None
    assert len(list_running_calls(ledger.context)) == 1
    record_payment(ledger, call)
    assert list_running_calls(ledger.context) == [] and len(list_payments(ledger.context)) == 1


def test_cancelling_duplicate_keeps_original_reservation(faulty_proxy, ledger):
    call = make_transfer_call()
    assert ledger.before(call).verdict == "allow"
    faulty_proxy.fault = "refuse"
    assert ledger.before(call).verdict == "deny"
    ledger.after(call, Result("blocked by the hook", ran=False))
    faulty_proxy.fault = None
    assert "still without a result" in ledger.before(call).reason


@pytest.mark.parametrize("call_id", ["", "c1"])
def test_result_that_arrives_three_times_counts_once(deployment, faulty_proxy, ledger, call_id):
    payment, other = make_transfer_call(call_id=call_id), make_lookup_call()._replace(call_id=call_id)
    ledger.before(payment)
    for call, result in ((payment, Result({"status": "success"})), (other, Result("text"))):
        faulty_proxy.fault = "lose"
        ledger.after(call, result)
        faulty_proxy.fault = None
        ledger.end_turn()
        assert len(list_call_activity(deployment, call)) == 1
    assert len(list_payments(ledger.context)) == 1


def test_timeout_opens_circuit_breaker(deployment, faulty_proxy, ledger, monkeypatch):
    monkeypatch.setattr(remote_backend, "HOOK_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(remote_backend, "PAYMENT_TIMEOUT_SECONDS", 0.2)
    call, sent = make_lookup_call(), faulty_proxy.request_count
    faulty_proxy.fault = "hang"
    for _ in range(5):
        assert ledger.before(call).verdict == "allow"
        ledger.after(call, Result("text"))
    assert faulty_proxy.request_count - sent == 1
    assert "timed out" in ledger.before(make_transfer_call()).reason
    monkeypatch.undo()
    faulty_proxy.fault = None
    record_payment(ledger)
    assert len(list_call_activity(deployment, call)) == 5


def test_script_that_paid_does_not_run_again_unguarded(faulty_proxy, ledger):
    script = Call("Bash", {"command": f"python job_{os.urandom(3).hex()}.py"}, "s1")
    faulty_proxy.fault = "refuse"
    assert ledger.before(script).verdict == "allow"
    ledger.after(script, Result(f"Amount: 0.5 USDC\nTransaction confirmed\nTransaction hash: 0x{os.urandom(32).hex()}"))
    assert ledger.before(script).verdict == "deny"
    faulty_proxy.fault = None
    assert DUPLICATE in ledger.before(script).reason


def test_background_call_is_found_in_spool(faulty_proxy, ledger):
    call = make_lookup_call()._replace(call_id="c7")
    faulty_proxy.fault = "refuse"
    ledger.after(call, Result("started", running=True))
    assert ledger.find_call("s1", "c7") == call


def test_rotated_token_delivers_spool_of_revoked_token(deployment, monkeypatch, capsys):
    token, call = create_token(deployment.owner, "rotated"), make_transfer_call()
    ledger = deployment.open_ledger(token)
    ledger.before(call)
    revoke_token(deployment.owner, "rotated")
    ledger.after(call, make_success_result())
    decision = ledger.before(make_transfer_call())
    assert decision.verdict == "deny" and "refused the token" in decision.reason
    assert ledger.before(make_lookup_call()).verdict == "allow"
    assert token not in decision.reason + capsys.readouterr().err

    monkeypatch.setenv("OWL_SERVER", deployment.url)
    monkeypatch.setenv("OWL_TOKEN", create_token(deployment.owner, "rotated"))
    successor = LedgerClient(ledger.context.home.path)
    assert DUPLICATE in successor.before(call).reason
    assert [record["status"] for record in list_payments(successor.context)] == ["confirmed"]


def open_in_same_home(ledger, monkeypatch, token):
    monkeypatch.setenv("OWL_SERVER", ledger.context.server_url if token else "")
    monkeypatch.setenv("OWL_TOKEN", token)
    return LedgerClient(ledger.context.home.path)


@pytest.mark.parametrize("role", ["agent", "viewer", "owner", None])
def test_spooled_result_is_delivered_only_by_its_token(deployment, faulty_proxy, ledger, monkeypatch, capsys, role):
    call = make_transfer_call()
    ledger.before(call)
    faulty_proxy.fault = "refuse"
    ledger.after(call, make_success_result())
    faulty_proxy.fault = None
    capsys.readouterr()
    with open_in_same_home(ledger, monkeypatch, deployment.create_token(role) if role else "") as other_client:
        run_maintenance(other_client.context)
        assert call.args["to"] not in str(list_payments(other_client.context))
    assert capsys.readouterr().err == ""
    run_maintenance(ledger.context)
    assert [record["status"] for record in list_payments(ledger.context)] == ["confirmed"] and list_running_calls(
        ledger.context
    ) == []


@pytest.mark.parametrize("wrong", ["unknown", "viewer", "none"])
def test_valid_token_delivers_spool_of_invalid_token(deployment, ledger, monkeypatch, wrong):
    token = {"unknown": "owl_" + "0" * 64, "viewer": deployment.create_token("viewer"), "none": " "}[wrong]
    assert open_in_same_home(ledger, monkeypatch, token).after(make_transfer_call(), make_success_result()) == []
    run_maintenance(ledger.context)
    assert len(list_payments(ledger.context)) == 1 and not os.path.exists(ledger.context.home.spool)


def test_corrupt_spool_file_is_quarantined(deployment, faulty_proxy, ledger):
    call = make_lookup_call()
    faulty_proxy.fault = "refuse"
    ledger.after(call, Result("kept"))
    damaged = {
        f"{number}.{ledger.context.rpc_client.token_digest}.json": text for number, text in enumerate(("{", "[5]"))
    }
    for name, text in damaged.items():
        with open(os.path.join(ledger.context.home.spool, name), "w") as file:
            file.write(text)
    faulty_proxy.fault = None
    record_payment(ledger)
    assert sorted(os.listdir(ledger.context.home.get_path("unreadable"))) == list(damaged)
    assert len(list_call_activity(deployment, call)) == 1


def test_deadline_applies_to_slow_response():
    def send_slowly(listener):
        with listener.accept()[0] as client, pytest.raises(OSError):
            for byte in b"HTTP/1.1 200 OK\r\nX: " + b"x" * 1000:
                client.send(bytes([byte]))
                time.sleep(0.02)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_slowly, args=(listener,), daemon=True).start()
        with pytest.raises(TransportError, match="timed out"):
            HttpConnectionPool(f"http://127.0.0.1:{listener.getsockname()[1]}").post(
                "/", b"", {}, time.monotonic() + 0.2
            )


@pytest.mark.parametrize(
    "response",
    [
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n1\r\n}\r\n0\r\n\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n{}",
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}",
        b"SSH-2.0\r\n",
        b"",
    ],
)
def test_response_framing_variants_are_parsed(response):
    def send_response(listener):
        with listener.accept()[0] as client:
            client.recv(1 << 16)
            client.sendall(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_response, args=(listener,), daemon=True).start()
        line = HttpConnectionPool(f"http://127.0.0.1:{listener.getsockname()[1]}")
        with closing(line), nullcontext() if response.startswith(b"HTTP") else pytest.raises(TransportError):
            assert line.post("/", b"", {}, time.monotonic() + 10) == (200, b"{}")


def test_deadline_applies_to_dns_resolution(monkeypatch):
    never = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: never.wait() and [])
    with pytest.raises(TransportError, match="timed out"):
        HttpConnectionPool("http://localhost:1").post("/", b"", {}, time.monotonic() + 0.1)
    never.set()
