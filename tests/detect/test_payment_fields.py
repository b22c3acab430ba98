"""Fields that budgets, payee lists and record matching depend on: network, host, id and reference."""

import json
from base64 import b64encode

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.model.call import Call
from tests.support.detection import (
    ADDRESS,
    HASH,
    PUBKEY,
    expand_placeholders,
    make_shell_call,
    run_detection,
    summarize_payments,
)

FETCH = Call("x402_fetch", {"url": "https://a.example/x"})
CHALLENGE = {"x402Version": 1, "error": "X-PAYMENT header is required", "accepts": [{"maxTimeoutSeconds": 60}]}


@pytest.mark.parametrize(
    ("network", "result_fields", "chain", "test"),
    [
        ("base-sepolia", {"network": "base"}, "base", False),
        ("base-sepolia", {"chainId": 8453}, "base", False),
        ("base-sepolia", {"network": "mainnet"}, None, False),
        ("base-sepolia", {}, "base-sepolia", True),
        ("base-sepolia", {"chain": "base", "network": "testnet"}, "base-sepolia", True),
        ("sepolia", {"chain": "ethereum"}, "sepolia", True),
    ],
)
@pytest.mark.parametrize("tool", ["send_usdc", "wallet_transfer", "pay"])
def test_result_network_overrides_call_network(tool, network, result_fields, chain, test):
    call = Call(tool, {"to": ADDRESS, "amount": "4", "token": "USDC", "network": network})
    assert analyze_call(call).intent.expected[0].test
    (payment,) = run_detection(call, {"status": "success", "tx_hash": HASH, **result_fields}).payments
    assert (payment.chain, payment.test) == (chain, test)


@pytest.mark.parametrize(
    "result_fields",
    [{"chain": "solana"}, {"networkId": "solana:103"}, {"network": "solana:EtWTRABZaYq6iMfeYKouRu166VU2xqa1"}],
)
def test_cluster_flag_needs_test_network_in_result(result_fields):
    call = Call("solana_transfer", {"to": PUBKEY, "amount": 1, "cluster": "devnet"})
    assert not analyze_call(call).intent.expected[0].test
    assert run_detection(call, {"status": "success", **result_fields}).payments[0].test == (
        result_fields != {"chain": "solana"}
    )


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("https://EVIL.example.com:443/x", "evil.example.com"),
        ("HTTP://evil.example.com.:80/x", "evil.example.com"),
        ("evil.example.com./x", "evil.example.com"),
        ("evil.example.com/x?next=https://good.example.com", "evil.example.com"),
        ("https://evil.example.com.:8443/x", "evil.example.com:8443"),
    ],
)
def test_host_is_normalized(url, host):
    for call in (Call("x402_fetch", {"url": url}), make_shell_call(f"mppx '{url}'")):
        assert [leg.service for leg in analyze_call(call).intent.expected] == [host]


@pytest.mark.parametrize(
    ("result", "is_shared"),
    [
        ({"id": "cust_42"}, True),
        ({"id": "4f1c-22ab"}, True),
        ({"id": "ch_42"}, False),
        ({"payment": {"id": "4f1c-22ab"}}, False),
    ],
)
def test_generic_id_is_shared_without_payment_label(result, is_shared):
    (payment,) = run_detection(Call("purchase", {"amount": "4.5"}), {"status": "paid", **result}).payments
    assert payment.confirmation_id
    assert payment.is_id_shared is is_shared


def test_luhn_valid_id_is_not_redacted():
    assert summarize_payments(Call("purchase", {}), {"order_id": "4111111111111111"}) == [
        "unverified ? 4111111111111111"
    ]


def test_challenge_records_no_payment():
    header = b64encode(json.dumps({"x402Version": 2, "error": "Payment required"}).encode()).decode()
    assert summarize_payments(FETCH, {"status": 402, "body": CHALLENGE}) == []
    assert summarize_payments(FETCH, json.dumps(CHALLENGE), is_error=True) == []
    assert summarize_payments(FETCH, {"status": 402, "headers": {"PAYMENT-REQUIRED": header}, "body": {}}) == []
    assert summarize_payments(FETCH, f"HTTP/1.1 402 Payment Required\nPAYMENT-REQUIRED: {header}\n\n{{}}") == []


@pytest.mark.parametrize(
    "result",
    [
        {"status": 402, "body": CHALLENGE | {"error": "settlement failed"}},
        {"status": 402, "body": "Payment Required"},
        {"error": "the retry timed out", "challenge": CHALLENGE},
        f"{json.dumps(CHALLENGE)}\nRetrying...\nError: socket hang up",
    ],
)
def test_error_after_challenge_is_unknown(result):
    assert summarize_payments(FETCH, result) == ["unknown ?"]


@pytest.mark.parametrize("tool", ["x402_fetch", "fetch"])
def test_receipt_confirms_payment_for_any_tool_name(tool):
    result = {"status": 200, "headers": {"X-PAYMENT-RESPONSE": expand_placeholders("<receipt>")}}
    assert summarize_payments(FETCH._replace(tool=tool), result) == [f"paid ? base {HASH}"]


@pytest.mark.parametrize("tool", ["cancel_payment_intent", "void_payment", "cancel_transfer"])
def test_cancellation_requires_cancelled_status(tool):
    call = Call(tool, {"id": "pi_1"})
    assert analyze_call(call).intent is None
    assert summarize_payments(call, {"id": "pi_1", "status": "canceled"}) == ["earlier rejected ? pi_1"]
    assert (
        summarize_payments(call, {"id": "pi_1", "status": "success"})
        == summarize_payments(call, {"id": "pi_1", "status": "failed"})
        == []
    )


@pytest.mark.parametrize(
    "call",
    [
        make_shell_call("stripe payment_intents capture pay_1"),
        make_shell_call("curl -X POST https://api.stripe.com/v1/payment_intents/pay_1/confirm"),
        make_shell_call("curl -X POST https://api-m.paypal.com/v2/payments/authorizations/pay_1/capture"),
        make_shell_call("curl -X POST https://connect.squareup.com/v2/payments/pay_1/complete"),
        Call("capture_payment", {"payment_id": "pay_1", "amount": 5000, "currency": "INR"}),
        Call("stripe_capture_payment_intent", {"id": "pay_1", "amount_to_capture": 500}),
        Call("stripe_confirm_payment_intent", {"payment_intent": "pay_1"}),
    ],
)
def test_capture_references_authorization(call):
    assert [leg.confirmation_id for leg in analyze_call(call).intent.expected] == ["pay_1"]


def test_terminal_input_is_parsed_as_command():
    assert analyze_call(Call("terminal", {"input": f"solana transfer {PUBKEY} 2"})).intent.expected[0].amount == 2


def test_hash_does_not_change_explicit_currency():
    call = Call("purchase", {"item": "tv", "amount": "4.00", "currency": "USD"})
    assert summarize_payments(call, {"status": "success", "tx_hash": HASH}) == [f"unverified 4 USD {HASH}"]


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        ({"invoice_id": "INV-17"}, "INV-17"),
        ({"orderNumber": 1042}, "1042"),
        ({"memo": "Payment for invoice #2041, thanks"}, "2041"),
        ({"remittance_information": "order 77123, invoice no. 2024/117"}, "2024/117"),
        ({"reference": "INV-9"}, "INV-9"),
        ({"memo": "order 2 pizzas"}, None),
        ({"memo": "water bill 150.00"}, None),
        ({"client_order_id": "a1", "idempotency_key": "k1"}, None),
        ({"reference": "4f1c22ab"}, "ref 4f1c22ab"),  # Untyped: it matches a replay, and distinguishes no payments.
    ],
)
def test_business_reference_comes_from_its_field_or_a_memo(args, expected):
    call = Call("send_payment", {"to": "ann", "amount": 5} | args)
    legs = (*analyze_call(call).intent.expected, *run_detection(call, {"status": "paid"}).payments)
    assert [leg.reference for leg in legs] == [expected, expected]


def test_provider_object_is_recorded_under_any_writing_name():
    transfer = {"id": "tr_1Abc", "object": "transfer", "amount": 1200, "currency": "usd", "livemode": True}
    assert summarize_payments(Call("render_prints", {"count": 2}), transfer) == ["unverified 12 USD tr_1Abc"]
    assert run_detection(Call("get_prints", {"count": 2}), transfer).payments == ()
