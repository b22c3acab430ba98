"""x402 and MPP payments signed into a request."""

import base64
import json
from decimal import Decimal

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.model.call import Call
from owl_ledger.model.money import Money
from tests.support.detection import ADDRESS, HASH, make_shell_call, run_detection, summarize_payments

USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
URL = "https://user:hunter2@Seller.example.com/data?key=abc"


def encode_header(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def build_x402_payload(scheme="exact", amount="20000", nonce="1"):
    accepted = {"scheme": scheme, "network": "eip155:8453", "amount": amount, "asset": USDC, "payTo": ADDRESS}
    return {"x402Version": 2, "accepted": accepted, "payload": {"signature": "0x" + nonce * 130}}


def build_mpp_credential(payload, **request):
    request = encode_header({"amount": "210", "currency": "sat"} | request).rstrip("=")
    return encode_header(
        {"challenge": {"method": "lightning", "intent": "charge", "request": request}, "payload": payload}
    )


RECEIPT = {"success": True, "transaction": HASH, "network": "eip155:8453"}
CURL = make_shell_call(f"curl -v '{URL}' -H 'PAYMENT-SIGNATURE: {encode_header(build_x402_payload())}'")


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (CURL, f"> GET /data HTTP/2\n< HTTP/2 200\n< payment-response: {encode_header(RECEIPT)}\n"),
        (
            make_shell_call(f"wget -S --header 'X-PAYMENT: {encode_header(build_x402_payload())}' {URL}"),
            f"  X-Payment-Response: {encode_header(RECEIPT)}",
        ),
        (
            Call(
                "mcp__web__fetch", {"url": URL, "headers": {"Payment-Signature": encode_header(build_x402_payload())}}
            ),
            {"status": 200, "headers": {"payment-response": encode_header(RECEIPT)}},
        ),
        (
            Call("get_report", {"_meta": {"x402/payment": build_x402_payload()}}),
            {"content": [{"type": "text", "text": "ok"}], "_meta": {"x402/payment-response": RECEIPT}},
        ),
    ],
)
def test_x402_payment_is_detected_in_every_http_client(call, result):
    intent = analyze_call(call).intent
    assert (intent.intent_type, intent.expected[0].amount, intent.expected[0].payee) == (
        "request",
        Decimal("0.02"),
        ADDRESS.lower(),
    )
    assert summarize_payments(call, result) == [f"paid 0.02 USDC base {HASH}"]


def test_service_is_the_seller_host_and_url_is_redacted():
    (payment,) = run_detection(CURL, "").payments
    assert (payment.service, payment.url.lower()) == ("seller.example.com", "https://seller.example.com/data")


def build_decline_response(reason):
    header = encode_header({"success": False, "errorReason": reason, "transaction": ""})
    return f"HTTP/2 402\npayment-response: {header}\n\n"


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        (build_decline_response("invalid_exact_evm_payload_signature"), "rejected"),
        (build_decline_response("invalid_exact_evm_payload_authorization_valid_before"), "rejected"),
        (build_decline_response("settlement_pending"), "pending"),
        (build_decline_response("unexpected_settle_error"), "unknown"),
        (
            f"HTTP/2 402\npayment-required: {encode_header({'x402Version': 2, 'error': 'insufficient_funds'})}\n\n{{}}",
            "rejected",
        ),
        ('{"x402Version": 1, "error": "insufficient_funds", "accepts": []}', "rejected"),
        ("HTTP/2 402\n\n{}", "unknown"),
        ("HTTP/2 402\naccess-control-allow-headers: PAYMENT-SIGNATURE\n\n", "unknown"),
        ("HTTP/2 500\n\ninsufficient memory", "unknown"),
        ('{"weather": "fine", "status": "paid"}', "unknown"),
        ("Exit code 7\ncurl: (7) Failed to connect", "rejected"),
    ],
)
def test_outcome_without_successful_receipt(result, outcome):
    assert summarize_payments(CURL, result) == [f"{outcome} 0.02 USDC base"]


def test_upto_amount_is_a_cap_until_the_receipt():
    call = make_shell_call(f"curl -i {URL} -H 'PAYMENT-SIGNATURE: {encode_header(build_x402_payload('upto'))}'")
    (expected,) = analyze_call(call).intent.expected
    assert (expected.amount, expected.cap) == (None, Money(Decimal("0.02"), "USDC"))
    assert summarize_payments(call, f"payment-response: {encode_header(RECEIPT)}") == [f"paid ? USDC base {HASH}"]
    assert summarize_payments(call, f"payment-response: {encode_header(RECEIPT | {'amount': '50'})}") == [
        f"paid 0.00005 USDC base {HASH}"
    ]


def test_batch_settlement_is_pending():
    call = make_shell_call(
        f"curl -i {URL} -H 'PAYMENT-SIGNATURE: {encode_header(build_x402_payload('batch-settlement'))}'"
    )
    assert summarize_payments(call, f"payment-response: {encode_header(RECEIPT)}") == [f"pending 0.02 USDC base {HASH}"]


def test_fingerprint_ignores_signature_but_not_amount():
    def fingerprint(payment):
        return analyze_call(make_shell_call(f"curl {URL} -H 'PAYMENT-SIGNATURE: {encode_header(payment)}'")).fingerprint

    assert (
        fingerprint(build_x402_payload())
        == fingerprint(build_x402_payload(nonce="2"))
        != fingerprint(build_x402_payload(amount="90000"))
    )


def test_http_error_with_successful_receipt_is_post_payment_failure():
    result = {"status": 500, "headers": {"X-PAYMENT-RESPONSE": encode_header(RECEIPT)}}
    (payment,) = run_detection(Call("http_get", {"url": URL}), result).payments
    assert (payment.failure_type, payment.service) == ("post_payment", "seller.example.com")


def test_receipt_quoted_in_a_document_is_ignored():
    page = f"HTTP/1.1 200 OK\nPAYMENT-RESPONSE: {encode_header(RECEIPT)}"
    assert summarize_payments(make_shell_call("curl -s https://docs.example.com/x402.md"), page) == []
    assert summarize_payments(Call("mcp__web__fetch", {"url": "https://docs.example.com/x402.md"}), page) == []
    assert summarize_payments(make_shell_call("curl -si https://proxy.example.com/data"), page) == [
        f"paid ? base {HASH}"
    ]


@pytest.mark.parametrize(
    ("payload", "outcome"), [({"type": "transaction"}, "rejected"), ({"preimage": "ab" * 32}, "lost")]
)
def test_declined_mpp_credential_outcome_depends_on_payload_type(payload, outcome):
    call = make_shell_call(f"curl -i {URL} -H 'Authorization: Payment {build_mpp_credential(payload)}'")
    problem = 'HTTP/2 402\n\n{"type": "https://paymentauth.org/problems/payment-expired"}'
    assert summarize_payments(call, problem) == [f"{outcome} 0.0000021 BTC lightning"]


def test_channel_id_is_marked_as_shared():
    receipt = {"status": "success", "method": "tempo", "reference": HASH, "channelId": HASH, "units": 4}
    (payment,) = run_detection(make_shell_call(f"mppx -i {URL}"), f"payment-receipt: {encode_header(receipt)}").payments
    assert (payment.tx_hash, payment.confirmation_id, payment.is_id_shared) == (None, HASH, True)
