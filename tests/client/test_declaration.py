import os
from decimal import Decimal

import pytest

from owl_ledger import Call, ExpectedPayment, Ledger, LedgerError, PaymentBlocked, Result
from owl_ledger.client.ledger_client import LedgerClient
from tests.support.builders import list_activity, list_payments
from tests.support.cli import invoke_cli

pytestmark = pytest.mark.sqlite_only


def make_stripe_transfer(cents=1250):
    return {
        "id": f"tr_{os.urandom(12).hex()}",
        "object": "transfer",
        "amount": cents,
        "currency": "usd",
        "livemode": True,
    }


def price_prints(count, order):
    return ExpectedPayment(Decimal("2.50") * count, "usd", "Print Shop", order) if count else None


def test_declared_tool_is_recorded_and_blocked_as_duplicate_or_when_frozen(ledger):
    @ledger.guard(pays=True)
    def order_prints(count):
        return make_stripe_transfer()

    order_prints(5)
    with pytest.raises(PaymentBlocked, match="Duplicate"):
        order_prints(5)
    invoke_cli("freeze")
    with pytest.raises(PaymentBlocked, match="frozen"):
        order_prints(6)
    assert [record["amount"]["value"] for record in list_payments()] == ["12.5"]


def test_declared_price_is_charged_to_budget_and_none_is_exempt(ledger):
    invoke_cli("budget", "set", "20", "USD", "--per", "day")

    @ledger.guard(pays=price_prints)
    def order_prints(order, count=4, paper="matte"):
        return "Order placed."

    order_prints("A-1001")
    with pytest.raises(PaymentBlocked, match=r"12\.50? USD"):
        order_prints("A-1002", 5)
    order_prints("A-1003", 0), order_prints("A-1003", 0)
    (record,) = list_payments()
    assert (record["amount"]["value"], record["amount"]["currency"], record["payee"]) == ("10", "USD", "Print Shop")


def test_declaration_replaces_heuristic_amount(ledger):
    @ledger.guard(pays=lambda *values: ExpectedPayment(values[1] * 1000, "USD"))
    def send_payment(to, amount):
        return {"status": "paid"}

    send_payment("acme", 2)
    assert [record["amount"]["value"] for record in list_payments()] == ["2000"]


def test_unpriced_declaration_is_held_under_budget(ledger):
    invoke_cli("budget", "set", "20", "USD", "--per", "day")
    assert ledger.before(Call("order_prints", {}, can_ask=True, pays=True)).verdict == "ask"


def test_declared_reference_is_held_in_another_session(ledger):
    first, second = (Call("settle", {"try": name}, name, pays=price_prints(1, "INV-20417")) for name in ("a", "b"))
    ledger.before(first), ledger.after(first, Result({"status": "paid"}))
    assert ledger.before(second._replace(can_ask=True)).verdict == "ask"


@pytest.mark.parametrize(
    ("pays", "message"),
    [
        (ExpectedPayment("5"), "no currency"),
        (ExpectedPayment("-5", "USD"), "pays.amount"),
        (ExpectedPayment("NaN", "USD"), "pays.amount"),
        ({"amount": "5", "currency": "USD", "to": "x"}, "only the fields"),
        ("5 USD", "must be true"),
        (1, "must be true"),
    ],
)
def test_invalid_declaration_fails_before_but_is_still_recorded_after(ledger, pays, message):
    call = Call("order_prints", {}, pays=pays)
    with pytest.raises(LedgerError, match=message):
        ledger.before(call)
    assert list_activity() == []
    assert len(ledger.after(call, Result("Order placed."))) == 1


def test_tags_of_guard_override_tags_of_environment(monkeypatch):
    monkeypatch.setenv("OWL_TAGS", "project=apollo, run=7")
    with Ledger() as ledger:
        ledger.guard(name="order_prints", pays=True, tags={"project": "gemini"})(make_stripe_transfer)()
    assert list_payments()[0]["context"]["tags"] == {"project": "gemini", "run": "7"}


def test_declaration_with_other_parameter_names_is_called_by_position(ledger):
    @ledger.guard(pays=lambda payee, price: ExpectedPayment(price, "USD", payee))
    def order_prints(shop, total, note=""):
        return "Order placed."

    order_prints(total=7, shop="acme")
    assert [(record["payee"], record["amount"]["value"]) for record in list_payments()] == [("acme", "7")]


@pytest.mark.parametrize(
    "arguments",
    [
        {"to": "vendor-7", "amount": "5.00", "currency": "USD"},
        {"to": "vendor-7", "amount": 5, "currency": "USD", "description": "March prints", "timeout": 30},
        {"to": "vendor-7", "amount": "5", "currency": "USD", "api_key": "sk_live_" + "a1" * 12},
    ],
)
def test_declaring_a_detected_tool_keeps_its_duplicate_keys(arguments):
    call = Call("send_payment", arguments, "s1")
    with LedgerClient() as client:
        _, detected = client.analyze_call(call)
        _, declared = client.analyze_call(call._replace(pays=ExpectedPayment("5", "USD", "vendor-7")))
    assert declared.intent.rule == "declared"
    assert (declared.fingerprint, declared.keys) == (detected.fingerprint, detected.keys)
