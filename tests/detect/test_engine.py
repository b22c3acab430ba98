"""The engine's entry points: patterns, partial output, repeated scripts, errors, explanations and the prefilter."""

import subprocess
import sys
from decimal import Decimal

import iso4217
import pytest

from owl_ledger.detect import pipeline
from owl_ledger.detect.engine import analyze_call, analyze_repeated_script, explain_call
from owl_ledger.detect.patterns import validate_pattern
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import FIAT_DECIMALS
from owl_ledger.model.payment import Pattern, Payment
from tests.support.detection import ADDRESS, HASH, format_payment, make_shell_call, run_detection, summarize_payments

WIDGET = Call("mcp__acme__widget", {"basket": [{"worth": "12.50"}], "shop": "Acme"})
SEND = Call("send_usdc", {"to": ADDRESS, "amount": "5"})


def test_user_pattern_guards_tool_with_field_paths():
    pattern = Pattern(
        "WIDG.T$", category="tools", amount_path="args.basket.0.worth", payee_path="args.shop", currency="usd"
    )
    assert analyze_call(WIDGET).intent is None
    intent = analyze_call(WIDGET, [pattern]).intent
    assert (intent.intent_type, intent.expected[0].payee, intent.expected[0].category) == ("transfer", "Acme", "tools")
    assert summarize_payments(WIDGET, "fine", [pattern]) == ["unverified 12.5 USD"]
    assert summarize_payments(WIDGET, "Error: insufficient funds", [pattern]) == ["rejected 12.5 USD"]
    by_result = Pattern("widget", amount_path="result.bill.due", currency="result.bill.in")
    assert summarize_payments(WIDGET, {"bill": {"due": 3, "in": "EUR"}}, [by_result]) == ["unverified 3 EUR"]


def test_community_pattern_is_monitor_only_with_lowest_priority():
    community_pattern = Pattern(".", community=True)
    assert analyze_call(WIDGET, [community_pattern]).intent.intent_type == "watch"
    assert analyze_call(WIDGET, [community_pattern, Pattern("widget")]).intent.intent_type == "transfer"
    assert analyze_call(Call("pay", {"amount": 5}), [community_pattern]).intent.intent_type == "transfer"
    assert analyze_call(Call("owl_spend_list", {}), [community_pattern]).intent is None


def test_rule_overrides_pattern():
    assert summarize_payments(SEND, HASH, [Pattern("send", amount_path="args.missing")]) == [f"paid 5 USDC {HASH}"]


@pytest.mark.parametrize("others", [0, 50])
def test_invalid_pattern_matches_literal_name(others):
    patterns = [Pattern("odd(name"), *(Pattern(f"^other{number}$") for number in range(others))]
    assert analyze_call(Call("ODD(name", {}), patterns).intent is not None
    assert analyze_call(Call("odd(name2", {}), patterns).intent is None
    with pytest.raises(InvalidInputError, match="missing \\)"):
        validate_pattern("odd(name")


def test_union_prefilter_preserves_matches():
    patterns = [Pattern(f"^tool{number}$") for number in range(50)]
    assert analyze_call(Call("TOOL49", {}), patterns).intent.rule == "pattern"
    assert analyze_call(Call("tool50", {}), patterns).intent is None


def test_partial_output_reports_only_confirmed_payments():
    call = make_shell_call("skills/payment/scripts/pay --to <address> --amount 2")
    assert summarize_payments(call, "Decrypting wallet...", running=True) == []
    assert summarize_payments(call, "Transaction sent: <hash>\nConfirmed in block 7", running=True) == [
        f"paid 2 {HASH}"
    ]


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (Result("Exit code 1\nError: insufficient funds"), ["rejected ? USDC"]),
        (Result("Exit code 1\nError: file not found"), ["unknown ? USDC"]),
        (Result("Nothing to pay today."), []),
        (Result("Done."), ["unknown ? USDC"]),
    ],
)
def test_repeated_script_outcome_is_classified(result, expected):
    payments = analyze_repeated_script([Payment(amount=Decimal(2), currency="USDC", service="feed")], result)
    assert list(map(format_payment, payments)) == expected
    assert all(
        payment.service == "feed" and payment.is_unconfirmed_success == (result.value == "Done.")
        for payment in payments
    )


@pytest.mark.parametrize(
    ("call", "value", "failed"),
    [
        (Call("get_weather", {}), "Error: no such city", True),
        (Call("get_weather", {}), {"content": [{"type": "text", "text": '{"ok": false}'}]}, True),
        (Call("get_weather", {}), {"content": [], "isError": True}, True),
        (Call("get_weather", {}), {"error": None, "note": "Error: none"}, False),
        (Call("Read", {}), "Error: this file starts so", False),
        (make_shell_call("cat log"), "Error: an old one", False),
        (make_shell_call("cat log"), "Exit code 1\nno such file", True),
    ],
)
def test_error_result_sets_failed(call, value, failed):
    assert run_detection(call, value).failed is failed


def test_payment_fields_contain_no_secret():
    key, preimage = "0x" + "ab" * 32, "cd" * 32
    calls = [
        (make_shell_call(f"./pay.sh --to 4242424242424242 --amount 5 --private-key {key}"), f"{key}\nPayment sent"),
        (make_shell_call(f"wallet transfer <address> {key} 5"), "Payment sent"),
        (make_shell_call("./pay.sh --amount 5"), f"Using signer {key}\nSent 5 USDC"),
        (make_shell_call("./pay.sh --amount 5"), f"{key}\nSent 5 USDC tx: {HASH}"),
        (make_shell_call("./pay.sh --amount 5"), f"ValueError: bad account {key}"),
        (Call("pay_invoice", {"id": 1}), {"preimage": preimage, "receipt_url": "https://a:hunter2@example.com/r?k=1"}),
    ]
    text = repr([run_detection(call, result).payments for call, result in calls])
    assert "unverified" in text
    assert not any(secret in text for secret in (key[2:], preimage, "4242424242424242", "hunter2"))


def test_detection_exception_fails_closed(monkeypatch):
    monkeypatch.setattr(pipeline, "detect_actions", lambda *arguments: 1 / 0)
    assert analyze_call(SEND).intent.rule == "unreadable"
    assert summarize_payments(SEND, HASH) == ["unknown ?"]
    assert summarize_payments(make_shell_call("python job.py"), "Amount: 5 USDC\nTransaction confirmed") == [
        "unknown ?"
    ]
    assert summarize_payments(make_shell_call("python job.py"), "Done") == []


def test_explanation_names_rule_and_payments():
    assert explain_call(make_shell_call("solana transfer bob 2"), Result("Signature: " + "4" * 88)).splitlines() == [
        "solana: rule solana.transfer: `solana transfer PAYEE AMOUNT`.",
        "The call may pay, so it is guarded.",
        "Expected: payment of 2 SOL on solana to bob",
        "Found: payment of 2 SOL on solana to bob, confirmed",
    ]
    assert explain_call(make_shell_call("ls")).startswith("No rule or pattern matches")


def test_ordinary_call_loads_no_parser_or_rules():
    program = """
import sys
from owl_ledger.detect.engine import Call, Result, analyze_call, analyze_result
for call in (Call("Bash", {"command": "git log --grep payment | head"}), Call("Bash", {"command": "npm run dev"}),
             Call("Edit", {"new_string": "pay(5)"}), Call("get_weather", {"city": "Oslo"})):
    analyze_result(call, Result("The request was sent, and the amount of work is large."), analyze_call(call))
print(*[name for name in ("tree_sitter", "tomllib", "re2", "owl_ledger.detect.pipeline") if name in sys.modules])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""


def test_decimals_are_those_of_iso_4217():
    assert {code: iso4217.Currency(code).exponent for code in FIAT_DECIMALS} == FIAT_DECIMALS
