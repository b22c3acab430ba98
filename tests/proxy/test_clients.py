"""Real SDKs under `owl run`, against a provider that counts charges."""

import json
import threading

import pytest
from websockets.sync.server import serve

from tests.proxy.programs import build_client_command, read_amounts, start_program
from tests.support.cli import invoke_cli


@pytest.mark.parametrize(
    ("client", "currency", "status", "retried_status"),
    [
        ("python:stripe", "USD", "confirmed", "confirmed"),
        ("node:stripe", "USD", "confirmed", "confirmed"),
        ("python:aiohttp", "USD", "confirmed", "unknown"),
        ("python:httpx", "USD", "confirmed", "unknown"),
        ("python:curl", "USD", "confirmed", "unknown"),
        ("node:x402", "USDC", "confirmed", "unknown"),
        ("node:viem", "USDC", "pending", "unknown"),
        ("node:solana", "USDC", "pending", "unknown"),
    ],
)
def test_client_is_guarded(provider, home, capfd, client, currency, status, retried_status):
    invoke_cli("budget", "set", "100", "USD", "--per", "day", "--rate", "USDC=1")
    command = build_client_command(client, provider.url)
    with start_program(*command) as pay:
        assert pay("1 4950") == "paid"
        assert read_amounts() == [("49.5", currency, status)]
        assert "Duplicate payment blocked" in pay("1 4950")
        assert "budget of 100 USD" in pay("2 5100")
        invoke_cli("freeze")
        assert "frozen" in pay("3 100")
        invoke_cli("unfreeze")
        assert len(provider.charges) == 1
        provider.drop_count = 1
        assert (pay("4 1825") == "paid") == (retried_status == "confirmed")
    with start_program(*command) as pay:
        assert "Payment held for the owner" in pay("4 1825")
    assert len(provider.charges) == 2
    assert read_amounts() == [("49.5", currency, status), ("18.25", currency, retried_status)]
    assert capfd.readouterr().err.count("owl-ledger: ") == 4
    assert not any(b"Zq7madeUp" in path.read_bytes() for path in home.rglob("*") if path.is_file())


@pytest.mark.parametrize("client", ["python:urllib3", "python:http_client"])
def test_client_without_proxy_support_is_guarded(provider, client):
    invoke_cli("freeze")
    with start_program(*build_client_command(client, provider.url)) as pay:
        assert "frozen" in pay("1 100")
    assert provider.requests == []


def test_declined_payment_can_be_retried(provider):
    with start_program(*build_client_command("python:stripe", provider.url)) as pay:
        assert ["Insufficient funds" in pay("declined 100") for _ in range(2)] == [True, True]
    assert read_amounts() == [("1", "USD", "failed")] * 2


def test_websocket_transaction_is_guarded():
    messages = []

    def answer_calls(connection):
        for message in connection:
            messages.append(message)
            connection.send(json.dumps({"jsonrpc": "2.0", "id": json.loads(message)["id"], "result": "0x" + "ab" * 32}))

    with serve(answer_calls, "127.0.0.1", 0) as node:
        threading.Thread(target=node.serve_forever, daemon=True).start()
        command = build_client_command("node:viemWebSocket", f"ws://127.0.0.1:{node.socket.getsockname()[1]}")
        with start_program(*command) as pay:
            assert pay("1 500") == "paid"
            assert "Duplicate payment blocked" in pay("1 500")
    assert len(messages) == 1
    assert read_amounts() == [("5", "USDC", "pending")]
