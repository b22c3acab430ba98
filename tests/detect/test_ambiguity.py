"""Errors that may follow a payment, and amounts that a budget cannot price."""

from decimal import Decimal

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.model.call import Call
from tests.support.detection import ADDRESS, HASH, PUBKEY, make_shell_call, run_detection, summarize_payments

SEND = Call("send_usdc", {"to": ADDRESS, "amount": "5"})
CAST = "cast send <address> --value 9ether"


def list_outcomes(call, result):
    return [payment.partition(" ")[0] for payment in summarize_payments(call, result)]


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (SEND, "Error: FileNotFoundError: [Errno 2] No such file or directory: 'wallet/1.json'"),
        (SEND, "Error: PermissionError: [Errno 13] Permission denied: 'accounts.db'"),
        (SEND, "Error: ValueError: invalid literal for int() with base 10: '0x1a'"),
        (SEND, "Error: ValueError: Invalid isoformat string: 'soon'"),
        (SEND, "Error: InvalidOperation: [<class 'decimal.ConversionSyntax'>]"),
        (SEND, "Error: LookupError: receipt not found"),
        (SEND, "Error: Transaction not found"),
        (SEND, "Error: TypeError: save() missing 1 required positional argument: 'path'"),
        (SEND, {"status": "error", "tx_hash": HASH}),
        (make_shell_call(f"{CAST} --json | jq .x"), "Exit code 127\nbash: jq: command not found"),
        (make_shell_call(f"{CAST} --json | jq --x"), "Exit code 2\njq: Unknown option --x"),
        (
            make_shell_call(f"{CAST} >/dev/null && cat cast/x.json"),
            "Exit code 1\ncat: cast/x.json: No such file or directory",
        ),
        (make_shell_call("python pay.py"), "Exit code 127\nSending 5 USDC...\nbash: jq: command not found"),
        (make_shell_call("./pay.sh"), "Exit code 127\n./pay.sh: line 9: jq: command not found"),
    ],
)
def test_possible_post_payment_error_is_unknown(call, result):
    assert list_outcomes(call, result) == ["unknown"]


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (SEND, "Error: ValueError: recipient address is not a valid checksum"),
        (SEND, "TypeError: send_usdc() missing 1 required positional argument: 'chain'"),
        (SEND, {"status": "failed", "tx_hash": HASH, "error": "execution reverted"}),
        (make_shell_call(CAST), "Exit code 127\nbash: line 1: cast: command not found"),
        (make_shell_call("./pay.sh"), "Exit code 126\nbash: ./pay.sh: Permission denied"),
        (make_shell_call("python pay.py"), "Exit code 2\npython: can't open file '/w/pay.py': [Errno 2] No such file"),
        (make_shell_call("python pay.py"), "Exit code 2\nusage: pay.py [-h] --to TO"),
    ],
)
def test_pre_payment_error_is_rejection(call, result):
    assert list_outcomes(call, result) == ["rejected"]


def test_failure_with_hash_is_post_payment_failure():
    assert list_outcomes(SEND, {"status": "failed", "tx_hash": HASH}) == ["lost"]


def test_partial_batch_failure_releases_no_leg():
    call = Call("batch_transfer", {"token": "USDC", "transfers": [{"to": to, "amount": 1} for to in ("ann", "bob")]})
    assert list_outcomes(call, "Error: transfer 2 of 2 failed: insufficient funds") == ["unknown", "unknown"]


@pytest.mark.parametrize(
    ("call", "amount", "cap", "is_ambiguous"),
    [
        (Call("send_usdc", {"to": ADDRESS, "amount": "1000000"}), 1000000, None, False),
        (Call("transfer", {"to": ADDRESS, "amount": "1000000", "token": "USDC"}), None, "1000000 USDC", True),
        *((Call("send_usdc", {"to": ADDRESS, "amount": text}), None, None, True) for text in ("all", "9_000", "0x3e8")),
        (
            Call("send_token", {"recipient": ADDRESS, "amountInBaseUnits": "5", "tokenAddress": ADDRESS}),
            None,
            None,
            True,
        ),
        (make_shell_call("solana transfer <pubkey> ALL"), None, None, True),
        (
            Call("x402_fetch", {"url": "https://a.example/", "max_amount": "500", "currency": "USDC"}),
            None,
            "500 USDC",
            False,
        ),
        (
            Call("stripe_create_payment_intent", {"amount": 1100, "currency": "usd", "confirm": True}),
            None,
            "1100 USD",
            True,
        ),
        (Call("purchase", {"sku": "a"}), None, None, False),
    ],
)
def test_intent_has_amount_or_cap(call, amount, cap, is_ambiguous):
    (expected,) = analyze_call(call).intent.expected
    assert (expected.amount, expected.cap and str(expected.cap)) == (amount and Decimal(amount), cap)
    assert expected.is_amount_ambiguous is is_ambiguous


@pytest.mark.parametrize("flag", ["dry_run", "simulate", "preview"])
def test_dry_run_is_guarded_and_recorded_only_with_evidence(flag):
    call = SEND._replace(args=SEND.args | {flag: True})
    assert analyze_call(call).intent.expected[0].amount == 5
    assert list_outcomes(call, {"status": "success", "tx_hash": HASH}) == ["paid"]
    assert list_outcomes(call, "Error: request timed out") == ["unknown"]
    assert list_outcomes(call, {"status": "ok", "id": "quote_1", "fee": "0.01"}) == []
    assert list_outcomes(call, {"status": "confirmed", "tx_hash": HASH, "simulated": True}) == []


@pytest.mark.parametrize(("key", "is_shared"), [("transaction_id", False), ("order_id", True), ("reference", True)])
def test_non_unique_id_is_marked_shared(key, is_shared):
    (payment,) = run_detection(Call("pay", {"amount": 5}), {key: "A-1042"}).payments
    assert (payment.confirmation_id, payment.is_id_shared) == ("A-1042", is_shared)


URL = {"url": "https://a.example/x"}
CAP_NAMES = (
    "max_amount maxAmount max_price max_payment max_usdc max_cost cap limit budget maxValue max_spend spend_limit"
)


def get_expected_payments(tool, args):
    return analyze_call(Call(tool, args)).intent.expected


@pytest.mark.parametrize("amount_text", ["0.5", "50"])
@pytest.mark.parametrize("key", CAP_NAMES.split())
def test_paid_request_cap_defaults_to_usdc(key, amount_text):
    for args in ({key: amount_text}, {"options": {key: amount_text}}):
        (leg,) = get_expected_payments("x402_fetch", URL | args)
        assert (leg.amount, str(leg.cap)) == (None, f"{amount_text} USDC")


@pytest.mark.parametrize(
    ("tool", "args", "cap"),
    [
        ("x402_fetch", URL | {"max_amount_atomic": "500000"}, "0.5 USDC"),
        ("x402_fetch", URL | {"max_amount": "3", "currency": "EURC"}, "3 EURC"),
        ("l402_fetch", URL | {"max_sats": 100}, "0.000001 BTC"),
        ("pay", URL | {"max_amount": 2}, "2 USDC"),
    ],
)
def test_cap_uses_explicit_unit(tool, args, cap):
    assert str(get_expected_payments(tool, args)[0].cap) == cap


@pytest.mark.parametrize(
    ("tool", "args"),
    [
        ("l402_fetch", URL | {"max_amount": 50}),
        ("x402_fetch", URL | {"max_amount": "unlimited"}),
        ("x402_fetch", URL | {"max_amount": "50", "token_address": ADDRESS}),
        ("purchase", {"item": "tv", "max_price": 500}),
        ("purchase", {"item": "tv", "price": "4.50", "quantity": 10, "currency": "USD"}),
        ("buy", {"item": "tv", "amount": 500}),
        ("checkout", {"items": [{"sku": "tv", "price": 500}]}),
        ("swap_tokens", {"from_token": "USDC", "to_token": "ETH", "amount_out": "3"}),
        ("place_order", {"symbol": "BTCUSDT", "side": "buy", "quantity": 3}),
        ("Bash", {"command": "npx awal x402 pay https://a.example/x --max-amount $MOST"}),
    ],
)
def test_unresolvable_amount_is_ambiguous(tool, args):
    (leg,) = get_expected_payments(tool, args)
    assert (leg.amount, leg.cap, leg.is_amount_ambiguous) == (None, None, True)


@pytest.mark.parametrize("args", [{}, {"limit": 10}, {"max_retries": 3}, {"body": {"max_price": 500, "value": "x"}}])
def test_unrelated_number_is_not_a_cap(args):
    (leg,) = get_expected_payments("x402_fetch", URL | args)
    assert (leg.amount, leg.cap, leg.is_amount_ambiguous) == (None, None, False)


def test_amount_without_currency_is_not_defaulted():
    call = Call("purchase", {"item": "tv", "amount": 500})
    legs = [*get_expected_payments(*call[:2]), *run_detection(call, {"status": "paid"}).payments]
    assert [(leg.amount, leg.currency) for leg in legs] == [(500, None)] * 2
    (on_chain,) = run_detection(call, {"tx_hash": HASH}).payments
    assert (on_chain.amount, on_chain.is_amount_ambiguous) == (None, True)


def test_payee_map_gives_one_leg_per_payee():
    legs = get_expected_payments("send_usdc", {"payments": {ADDRESS: "60", PUBKEY: 61, "Ann@example.com": "62"}})
    assert [(leg.payee, leg.amount, leg.currency) for leg in legs] == [
        (ADDRESS.lower(), 60, "USDC"),
        (PUBKEY, 61, "USDC"),
        ("ann@example.com", 62, "USDC"),
    ]


def test_small_integer_at_minor_unit_provider_is_cap():
    (leg,) = get_expected_payments("stripe_charge", {"amount": 25, "currency": "usd"})
    assert (leg.amount, str(leg.cap)) == (None, "25 USD")


def test_paid_request_body_is_ignored():
    body = {"amount": "5.50", "currency": "EUR", "to": "ann", "network": "base-sepolia"}
    (leg,) = get_expected_payments("x402_fetch", URL | {"body": body})
    assert (leg.amount, leg.currency, leg.payee, leg.test, leg.is_amount_ambiguous) == (None, None, None, False, True)
    (leg,) = get_expected_payments("x402_fetch", URL | {"body": body, "max_amount": "0.5"})
    assert (leg.amount, str(leg.cap)) == (None, "0.5 USDC")
