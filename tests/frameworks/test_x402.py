"""The real x402 client, with a throwaway key, against a seller on loopback that settles by itself."""

import asyncio
import base64
import contextlib
import json
import secrets
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from eth_account import Account
from x402 import x402Client, x402ClientSync
from x402.http import x402HTTPClientSync
from x402.http.clients import x402_requests, x402HttpxClient
from x402.mcp import x402MCPClient, x402MCPClientSync
from x402.mechanisms.evm import EthAccountSigner
from x402.mechanisms.evm.exact.register import register_exact_evm_client
from x402.schemas import PaymentRequired

from owl_ledger.hosts.frameworks.x402 import guard_client, paying_for
from tests.support.builders import list_payments
from tests.support.cli import invoke_cli
from tests.support.integrations import DUPLICATE, TRANSFER, inject_ledger_fault, list_amounts

OFFER = {
    "scheme": "exact",
    "network": "eip155:8453",
    "asset": "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913",
    "payTo": TRANSFER["to"],
    "maxTimeoutSeconds": 60,
    "extra": {"name": "USD Coin", "version": "2"},
}


class SellerHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = f"https://data.example{self.path}"
        challenge = {"x402Version": 2, "resource": {"url": url}, "accepts": [{**OFFER, "amount": "10000"}]}
        is_signed = self.headers.get("PAYMENT-SIGNATURE") or self.headers.get("X-PAYMENT")
        if not is_signed and self.path.startswith("/v1"):
            offer = {**OFFER, "network": "base", "maxAmountRequired": "10000", "resource": url, "description": ""}
            return self.send_reply(402, {}, {"x402Version": 1, "accepts": [offer]})
        if not is_signed:
            return self.send_reply(402, {"PAYMENT-REQUIRED": challenge})
        if self.path == "/poor":
            return self.send_reply(402, {"PAYMENT-REQUIRED": {**challenge, "error": "insufficient_funds"}})
        self.server.charges.append("0x" + secrets.token_hex(32))
        if self.path == "/dropped":
            return None
        if self.path == "/broken":
            return self.send_reply(500, {})
        receipt = {"success": True, "transaction": self.server.charges[-1], "network": OFFER["network"]}
        return self.send_reply(
            200, {"X-PAYMENT-RESPONSE" if self.path == "/v1-receipt" else "PAYMENT-RESPONSE": receipt}
        )

    def send_reply(self, status, headers, body=None):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, base64.b64encode(json.dumps(value).encode()).decode())
        self.end_headers()
        self.wfile.write(json.dumps(body or {}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def seller(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), SellerHandler) as server:
        server.charges = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def signer():
    return EthAccountSigner(Account.create())


@pytest.fixture(params=["sync", "async"])
def resource_fetcher(request, ledger, seller, signer):
    client = x402ClientSync() if request.param == "sync" else x402Client()
    register_exact_evm_client(client, signer)
    guard_client(ledger, client)

    async def get_async(url):
        async with x402HttpxClient(client) as http:
            return await http.get(url)

    def fetch_resource(path):
        url = f"http://127.0.0.1:{seller.server_port}{path}"
        return (x402_requests(client).get(url) if request.param == "sync" else asyncio.run(get_async(url))).status_code

    return fetch_resource


def test_resource_is_paid_for_once(resource_fetcher, seller):
    assert (resource_fetcher("/a"), resource_fetcher("/b")) == (200, 200)
    with pytest.raises(Exception, match=DUPLICATE):
        resource_fetcher("/a")
    assert [item["tx_hash"] for item in list_payments()] == seller.charges and len(seller.charges) == 2
    record = list_payments()[0]
    assert (record["status"], record["service"]["url"]) == ("confirmed", "https://data.example/a")
    assert record["amount"] == {"value": "0.01", "currency": "USDC", "chain": "base"}


def test_paying_for_distinguishes_requests_to_one_url(resource_fetcher, seller):
    for question in ("one", "two"):
        with paying_for({"question": question}):
            resource_fetcher("/a")
    with paying_for({"question": "one"}), pytest.raises(Exception, match=DUPLICATE):
        resource_fetcher("/a")
    assert len(seller.charges) == 2


def test_budget_stops_a_payment_before_it_is_signed(resource_fetcher, seller):
    invoke_cli("budget", "set", "0.01", "USDC", "--per", "session")
    resource_fetcher("/a")
    with pytest.raises(Exception, match="budget"):
        resource_fetcher("/b")
    assert len(seller.charges) == 1


def test_refused_payment_may_be_tried_again(resource_fetcher):
    assert (resource_fetcher("/poor"), resource_fetcher("/poor")) == (402, 402)
    assert list_amounts() == [("0.01", "failed")] * 2


@pytest.mark.parametrize(
    ("path", "expected"),
    [("/broken", [("0.01", "unknown")]), ("/v1", [("0.01", "unknown")]), ("/dropped", [("0.01", "unknown")])],
)
def test_payment_with_no_receipt_is_not_made_again(resource_fetcher, seller, path, expected):
    with contextlib.suppress(Exception):
        resource_fetcher(path)
    with pytest.raises(Exception, match=DUPLICATE):
        resource_fetcher(path)
    assert len(seller.charges) == 1 and list_amounts() == expected


def test_signing_failure_releases_reservation(resource_fetcher, signer, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Exception, match="division"):
        patch.setattr(signer, "sign_typed_data", lambda *_, **__: 1 / 0)
        resource_fetcher("/a")
    assert resource_fetcher("/a") == 200 and list_amounts() == [("0.01", "confirmed")]


def test_corrupt_ledger_denies_a_payment_with_the_cause(resource_fetcher, seller, home):
    with inject_ledger_fault(home, "corrupt"), pytest.raises(Exception, match="not a database"):
        resource_fetcher("/a")
    assert seller.charges == []


def test_version_1_receipt_is_recorded(resource_fetcher, seller):
    resource_fetcher("/v1-receipt")
    assert [(record["status"], record["tx_hash"]) for record in list_payments()] == [("confirmed", seller.charges[0])]


def test_restarted_process_does_not_repeat_payment_without_response(resource_fetcher, seller, monkeypatch):
    with pytest.raises(Exception, match=r"disconnected|closed"):
        resource_fetcher("/dropped")
    monkeypatch.setattr("owl_ledger.client.guarded_call.PROCESS_SESSION", "python-restarted")
    with pytest.raises(Exception, match="unknown"):
        resource_fetcher("/dropped")
    assert len(seller.charges) == 1


CHALLENGE = {"x402Version": 2, "resource": {"url": "mcp://tool/forecast"}, "accepts": [{**OFFER, "amount": "10000"}]}


def make_receipt():
    return {"success": True, "transaction": "0x" + secrets.token_hex(32), "network": OFFER["network"]}


@pytest.mark.parametrize("is_async", [False, True])
def test_mcp_client_records_receipt_and_timeout(ledger, signer, is_async):
    def call_tool(params, **_):
        if "_meta" not in params:
            return SimpleNamespace(content=[], isError=True, structuredContent=CHALLENGE)
        if params["arguments"]["city"] == "slow":
            raise TimeoutError
        return SimpleNamespace(content=[], isError=False, _meta={"x402/payment-response": make_receipt()})

    async def call_tool_async(params, **_):
        return call_tool(params)

    def get_forecast(city):
        if is_async:
            mcp_client = x402MCPClient(SimpleNamespace(call_tool=call_tool_async), client)
            return asyncio.run(mcp_client.call_tool("forecast", {"city": city}))
        return x402MCPClientSync(SimpleNamespace(call_tool=call_tool), client).call_tool("forecast", {"city": city})

    client = guard_client(ledger, x402Client() if is_async else x402ClientSync())
    register_exact_evm_client(client, signer)
    hashes = [get_forecast(city).payment_response.transaction for city in ("Oslo", "Lima")]
    with pytest.raises(Exception, match=DUPLICATE):
        get_forecast("Oslo")
    with pytest.raises(TimeoutError):
        get_forecast("slow")
    assert [record["tx_hash"] for record in list_payments()] == [*hashes, None]
    assert list_amounts() == [("0.01", "confirmed")] * 2 + [("0.01", "unknown")]


def test_manually_sent_payload_is_unknown_until_its_receipt(ledger, signer):
    client = guard_client(ledger, x402ClientSync())
    register_exact_evm_client(client, signer)
    payload = client.create_payment_payload(PaymentRequired.model_validate(CHALLENGE))
    assert list_amounts() == [("0.01", "unknown")]
    headers = {"PAYMENT-RESPONSE": base64.b64encode(json.dumps(make_receipt()).encode()).decode()}
    x402HTTPClientSync(client).process_payment_result(payload, headers.get, 200)
    assert list_amounts() == [("0.01", "confirmed")]
