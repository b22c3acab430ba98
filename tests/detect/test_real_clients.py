"""Payments through the real `stripe`, `x402` and `web3` clients, to providers on loopback."""

import json
import shlex
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from shutil import which
from urllib.parse import parse_qs

import pytest

from owl_ledger import Ledger, PaymentBlocked
from owl_ledger.model.call import Call, Result
from tests.support.accounting import load_payments
from tests.support.requirements import require_available

USDC_ON_BASE_SEPOLIA = "0x036CbD53842c5426634e7929541eC2318f3dCF7e"
SELLER = "0x" + "12" * 20


@contextmanager
def serve_json(respond):
    """`respond(headers, body)` gives a status, headers and a JSON body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self.headers, self.rfile.read(int(self.headers["Content-Length"] or 0)))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def get_status_and_amount(record):
    return record["status"], record["amount"]["value"], record["amount"]["currency"]


@pytest.fixture
def stripe_api():
    charged = []

    def respond(_, body):
        form = {name: values[0] for name, values in parse_qs(body.decode()).items()}
        if form["payment_method"] == "pm_card_chargeDeclined":
            return 402, {}, {"error": {"type": "card_error", "code": "card_declined", "message": "No."}}
        charged.append(form)
        intent = {"id": f"pi_{len(charged)}", "object": "payment_intent", "status": "succeeded", "livemode": False}
        return 200, {}, intent | {"amount": int(form["amount"]), "currency": form["currency"]}

    with serve_json(respond) as url:
        yield url, charged


def test_stripe_sdk_payments_are_recorded_and_deduplicated(stripe_api):
    import stripe

    url, charged = stripe_api
    client = stripe.StripeClient("sk_test_madeup", base_addresses={"api": url})
    with Ledger() as ledger:

        @ledger.guard(session="s")
        def charge_card(amount, currency, card="pm_card_visa"):
            parameters = {"amount": amount, "currency": currency, "payment_method": card, "confirm": True}
            return client.v1.payment_intents.create(parameters)

        charge_card(2499, "usd")
        charge_card(4800, "jpy")
        with pytest.raises(PaymentBlocked, match="Duplicate payment blocked"):
            charge_card(2499, "usd")
        for _ in range(2):  # A decline may be tried again.
            with pytest.raises(stripe.CardError):
                charge_card(700, "eur", "pm_card_chargeDeclined")
    assert len(charged) == 2
    paid = sorted(
        (*get_status_and_amount(record), record["confirmation_id"], record["test"])
        for record in load_payments()
        if record["status"] != "failed"
    )
    assert paid == [("confirmed", "24.99", "USD", "pi_1", True), ("confirmed", "4800", "JPY", "pi_2", True)]


@pytest.fixture
def x402_seller():
    from x402.http import utils
    from x402.schemas import PaymentRequired, PaymentRequirements, SettleResponse

    offer = PaymentRequirements(
        scheme="exact",
        network="eip155:84532",
        asset=USDC_ON_BASE_SEPOLIA,
        amount="12500",
        pay_to=SELLER,
        max_timeout_seconds=60,
        extra={"name": "USDC", "version": "2"},
    )
    challenge, settled = PaymentRequired(accepts=[offer]), []

    def respond(headers, _):
        if not headers["PAYMENT-SIGNATURE"]:
            return 402, {"PAYMENT-REQUIRED": utils.encode_payment_required_header(challenge)}, {}
        settled.append(utils.decode_payment_signature_header(headers["PAYMENT-SIGNATURE"]))
        receipt = SettleResponse(success=True, transaction=f"0x{len(settled):064x}", network=offer.network)
        return 200, {"PAYMENT-RESPONSE": utils.encode_payment_response_header(receipt)}, {"price": 189.4}

    with serve_json(respond) as url:
        yield f"{url}/quote", challenge, settled


@pytest.fixture
def x402_client():
    from eth_account import Account
    from x402 import x402ClientSync
    from x402.mechanisms.evm.exact.register import register_exact_evm_client
    from x402.mechanisms.evm.signers import EthAccountSigner

    client = x402ClientSync()
    register_exact_evm_client(client, EthAccountSigner(Account.create()))
    return client


def test_x402_header_in_curl_is_recorded_and_deduplicated(x402_seller, x402_client):
    from x402.http.utils import encode_payment_signature_header

    require_available(which("curl"), "curl")
    url, challenge, settled = x402_seller

    def build_signed_call():
        header = encode_payment_signature_header(x402_client.create_payment_payload(challenge))
        return Call("Bash", {"command": f"curl -si {url} -H 'PAYMENT-SIGNATURE: {header}'"}, "s")

    with Ledger() as ledger:
        call = build_signed_call()
        assert ledger.before(call).verdict == "allow"
        output = subprocess.run(shlex.split(call.args["command"]), capture_output=True, check=True).stdout.decode()
        (record,) = ledger.after(call, Result(output))
        assert ledger.before(build_signed_call()).verdict == "deny"
    assert (*get_status_and_amount(record), record["amount"]["chain"]) == (
        "confirmed",
        "0.0125",
        "USDC",
        "base-sepolia",
    )
    assert (record["tx_hash"], len(settled)) == (f"0x{1:064x}", 1)


def test_x402_client_receipt_is_recorded_and_deduplicated(x402_seller, x402_client):
    from x402.http.clients.requests import x402_requests

    url, _, settled = x402_seller
    with Ledger() as ledger, x402_requests(x402_client) as session:

        @ledger.guard(session="s")
        def fetch_quote(url):
            response = session.get(url)
            return {"status": response.status_code, "headers": response.headers, "body": response.json()}

        fetch_quote(url)
        with pytest.raises(PaymentBlocked):
            fetch_quote(url)
    (record,) = load_payments()
    # A receipt has no amount, and the price in the body is what was bought.
    assert (*get_status_and_amount(record)[:2], record["tx_hash"], len(settled)) == (
        "confirmed",
        None,
        f"0x{1:064x}",
        1,
    )


def test_web3_transfer_is_recorded_and_deduplicated():
    from web3 import EthereumTesterProvider, Web3

    chain = Web3(EthereumTesterProvider())
    owner, payee = chain.eth.accounts[0], Web3.to_checksum_address(SELLER)
    with Ledger() as ledger:

        @ledger.guard(session="s")
        def send_eth(to, amount):
            sent = chain.eth.send_transaction({"from": owner, "to": to, "value": Web3.to_wei(amount, "ether")})
            return chain.eth.wait_for_transaction_receipt(sent)

        receipt = send_eth(payee, "0.25")
        with pytest.raises(PaymentBlocked):
            send_eth(payee, "0.250")
        for _ in range(2):  # More than the owner has: refused by the chain, and so not held.
            with pytest.raises(Exception, match="balance"):
                send_eth(payee, "9000000.5")
    assert chain.eth.get_balance(payee) == Web3.to_wei("0.25", "ether")
    (record,) = [record for record in load_payments() if record["status"] != "failed"]
    assert (*get_status_and_amount(record), record["tx_hash"]) == (
        "confirmed",
        "0.25",
        "ETH",
        receipt["transactionHash"].to_0x_hex(),
    )
