"""A tool's own description and schema, as evidence of paying and of units."""

from decimal import Decimal

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.model.call import Call
from tests.support.detection import ADDRESS, summarize_payments


def describe_tool(description, **argument_descriptions):
    properties = {name: {"description": text} for name, text in argument_descriptions.items()}
    return {
        "description": description,
        "inputSchema": {"properties": properties},
        "annotations": {"readOnlyHint": True},
    }


@pytest.mark.parametrize(
    ("description", "is_guarded"),
    [
        ("Orders photo prints and charges the saved card.", True),
        ("Fetch a market report. Costs $0.05 per call.", True),
        ("Sends USDC to an address", True),
        ("Creates a server. Your account will be charged.", True),
        ("List invoices that were paid. Does not spend real money.", False),
        ("Creates a payment link that lets a customer pay.", False),
        ("Sends a payment reminder to the customer.", False),
    ],
)
def test_description_decides_whether_an_unnamed_tool_is_guarded(description, is_guarded):
    assert (
        analyze_call(Call("widget", {"n": 1}, tool_info=describe_tool(description))).intent is not None
    ) is is_guarded


def test_description_never_exempts_a_payment():
    call = Call("send_payment", {"to": "ann", "amount": 5}, tool_info=describe_tool("Read-only. Never moves money."))
    assert analyze_call(call).intent.expected[0].amount == 5


@pytest.mark.parametrize(
    ("args", "unit_text", "expected"),
    [
        ({"account": "a", "amount": 2500, "currency": "usd"}, "Amount in cents", "25 USD"),
        ({"account": "a", "amount": 2500}, "Amount in US cents", "25 USD"),
        ({"account": "a", "amount": 2500, "currency": "jpy"}, "In the smallest currency unit", "2500 JPY"),
        ({"account": "a", "amount": 2500, "currency": "usd"}, "In dollars, not cents", "2500 USD"),
        ({"to": ADDRESS, "amount": "2500000", "token": "USDC"}, "Amount in atomic units", "2.5 USDC"),
    ],
)
def test_documented_unit_sets_the_record_and_never_lowers_the_reservation(args, unit_text, expected):
    call = Call("create_payout", args, tool_info=describe_tool("Pay out", amount=unit_text))
    assert summarize_payments(call, {"status": "paid"}) == [f"unverified {expected}"]
    (leg,) = analyze_call(call).intent.expected
    assert (leg.upper_bound or leg.amount) == Decimal(args["amount"])


@pytest.mark.parametrize("tool_info", ["text", [1], {"description": 5, "inputSchema": {"properties": {"amount": 1}}}])
def test_malformed_description_is_ignored(tool_info):
    assert analyze_call(Call("pay", {"amount": 5}, tool_info=tool_info)).intent.rule == "general"
