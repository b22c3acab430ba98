"""Replays across sessions, business references, loops, and tools that return protocol receipts."""

import base64
import json
from decimal import Decimal

import pytest

from owl_ledger import LedgerError, Result
from owl_ledger.ledger import policy
from owl_ledger.ledger.deduplication import is_plausible_identifier
from owl_ledger.ledger.review import dismiss_tool, resolve_payment
from owl_ledger.model.payment import Payment
from owl_ledger.model.policy import Limits
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE
from owl_ledger.reports.review_queue import load_review_queue
from tests.support.agent import ALICE, BOB, TIMED_OUT
from tests.support.builders import make_success_result, make_tx_hash

TRANSFER = Payment(amount=Decimal(5), currency="USDC", payee=ALICE, service=ALICE)


def pay(agent, payment=TRANSFER, **options):
    verdict, call, analysis = agent.admit_payment(payment, **options)
    assert verdict == "allow"
    return agent.report_payments(call, analysis, payment._replace(status="confirmed", tx_hash=make_tx_hash()))


def get_verdict(agent, payment=TRANSFER, **options):
    return agent.admit_payment(payment, can_ask=True, **options)[0]


@pytest.mark.parametrize("reference", ["INV-2041", "inv 2041", "Invoice #002041", "2041"])
def test_same_invoice_asks_in_any_session_and_for_any_amount(agent, reference):
    pay(agent, TRANSFER._replace(reference="INV-2041"))
    agent.advance_clock(89 * DAY)
    replay = TRANSFER._replace(reference=reference, amount=Decimal(6), payee=ALICE.upper())
    assert get_verdict(agent, replay, session="s2") == "ask"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"invoice_id": "INV-31", "order_id": "9931"}, {"order_id": "9931"}, "ask"),
        ({"order_id": "9931"}, {"invoice_id": "INV-31", "order_id": "9931"}, "ask"),
        ({"memo": "Invoice 31 for order #9931"}, {"memo": "Order 9931"}, "ask"),
        ({"invoice_id": "INV-31", "memo": "PO 9931"}, {"po_number": "PO-9931"}, "ask"),
        ({"invoice_id": "INV-31", "order_id": "9931"}, {"invoice_id": "INV-32", "order_id": "9931"}, "allow"),
        ({"invoice_id": "INV-31", "order_id": "9931"}, {"order_id": "9932"}, "allow"),
    ],
)
def test_order_number_beside_an_invoice_matches_a_call_with_only_that_order(agent, first, second, expected):
    arguments = {"to": ALICE, "amount": "5"}
    call = agent.make_call("send_usdc", arguments | first)
    assert agent.ledger.before(call).verdict == "allow"
    agent.ledger.after(call, make_success_result())
    assert agent.probe_verdict(agent.make_call("send_usdc", arguments | second, "s2")) == expected


def test_same_invoice_is_allowed_for_another_payee_or_after_90_days(agent):
    invoice = TRANSFER._replace(reference="17")
    pay(agent, invoice)
    pay(agent, invoice._replace(payee=BOB), session="s2")
    agent.advance_clock(90 * DAY)
    assert get_verdict(agent, invoice, session="s3") == "allow"


def test_same_invoice_asks_under_another_token(agent):
    agent.context.token_name = "buyer-1"
    pay(agent, TRANSFER._replace(reference="17"))
    agent.context.token_name = "buyer-2"
    assert get_verdict(agent, TRANSFER._replace(reference="17")) == "ask"


def test_different_invoices_are_different_payments_but_omitting_the_number_asks(agent):
    for number in range(15):
        pay(agent, TRANSFER._replace(reference=f"INV-{number}"))
    assert get_verdict(agent) == "ask"


def test_adding_an_invoice_number_to_a_retry_asks(agent):
    pay(agent)
    assert get_verdict(agent, TRANSFER._replace(reference="INV-1")) == "ask"


def test_idempotency_key_matches_across_sessions_but_never_distinguishes(agent):
    pay(agent, TRANSFER._replace(idempotency_key="a"))
    assert get_verdict(agent, TRANSFER._replace(idempotency_key="b")) == "ask"
    assert get_verdict(agent, TRANSFER._replace(idempotency_key="a", amount=Decimal(6)), session="s2") == "ask"


def test_unnamed_session_asks_for_the_same_transfer_within_12_hours(agent):
    agent.run_call(agent.make_transfer(session="process-1", is_session_implicit=True))
    restarted = agent.make_transfer(session="process-2", is_session_implicit=True)
    agent.advance_clock(12 * HOUR - 1)
    assert (agent.probe_verdict(restarted), agent.probe_verdict(agent.make_transfer(session="named"))) == (
        "ask",
        "allow",
    )
    agent.advance_clock(1)
    assert agent.probe_verdict(restarted) == "allow"


def test_unnamed_session_asks_for_a_paid_request_that_is_still_running(agent):
    call = agent.make_call("Bash", {"command": "npx awal x402 pay https://data.example.com/a"})
    agent.ledger.before(call)
    assert agent.probe_verdict(call._replace(session="s2")) == "allow"
    assert agent.probe_verdict(call._replace(session="s2", is_session_implicit=True)) == "ask"


def test_loop_reserves_count_times_amount_until_each_receipt_is_recorded(agent):
    agent.set_budget("20 USDC")
    verdict, call, analysis = agent.admit_payment(TRANSFER._replace(repeat_count=4))
    assert (verdict, agent.get_budget_amounts()) == ("allow", [("0", "20", "0")])
    receipts = [TRANSFER._replace(status="confirmed", tx_hash=make_tx_hash()) for _ in range(3)]
    assert len(agent.report_payments(call, analysis, *receipts)) == 3
    assert agent.get_budget_amounts() == [("15", "0", "5")]


def test_loop_without_a_result_keeps_its_whole_reservation(agent):
    agent.set_budget("20 USDC")
    agent.admit_payment(TRANSFER._replace(repeat_count=4))
    agent.advance_clock(15 * MINUTE)
    assert get_verdict(agent, TRANSFER._replace(payee=BOB)) == "ask"
    assert agent.get_budget_amounts()[0][0] == "20"


@pytest.mark.parametrize("limit", ["budget", "threshold", "rate"])
def test_unknown_loop_count_asks_under_any_limit(agent, limit):
    if limit == "budget":
        agent.set_budget("1000 USDC", assume="1")
    else:
        thresholds = policy.validate_limits(Limits(ask_above=((1000, "USDC"),)))
        policy.set_limits(agent.context, thresholds if limit == "threshold" else Limits(per_minute=1000))
    assert get_verdict(agent, TRANSFER._replace(repeat_count=None)) == "ask"


def test_upper_bound_is_reserved_and_kept_until_the_amount_is_proven(agent):
    agent.set_budget("100 USDC")
    with_tip = TRANSFER._replace(upper_bound=Decimal(60))
    (record,) = pay(agent, with_tip)
    assert (record["amount"]["value"], agent.get_budget_amounts()) == ("5", [("60", "0", "40")])


def test_script_that_paid_three_times_reserves_all_three(agent):
    agent.set_budget("25 USDC")
    call = agent.make_call("Bash", {"command": "python3 nightly.py"})
    analysis = agent.client.analyze_call(call)[1]
    receipts = [TRANSFER._replace(status="confirmed", tx_hash=make_tx_hash()) for _ in range(3)]
    agent.report_payments(call, analysis, *receipts)
    assert agent.probe_verdict(call._replace(session="s2")) == "ask"


@pytest.mark.parametrize(
    "value", ["pending", "N/A", "1", "0x" + "0" * 64, "not available yet 1", "awaiting_confirmation"]
)
def test_placeholder_is_not_an_identifier(value):
    assert not is_plausible_identifier(value)


def test_reverted_transactions_count_toward_the_rate_limit(agent):
    policy.set_limits(agent.context, Limits(per_minute=2))
    for amount in "12":
        agent.run_call(agent.make_transfer(amount), Result({"status": "reverted", "tx_hash": make_tx_hash()}))
    assert agent.probe_verdict(agent.make_transfer("3")) == "deny"


def test_tool_that_returned_a_receipt_is_guarded_for_any_arguments_until_dismissed(agent):
    def make_lookup(city):
        return agent.make_call("get_forecast", {"city": city})

    receipt = {"success": True, "transaction": make_tx_hash(), "network": "eip155:8453", "payer": BOB}
    headers = {"PAYMENT-RESPONSE": base64.b64encode(json.dumps(receipt).encode()).decode()}
    (record,) = agent.run_call(make_lookup("Oslo"), Result({"status": 200, "headers": headers, "body": "rain"}))
    assert agent.run_call(make_lookup("Rome"), Result("sun")) == []
    assert [added["status"] for added in agent.run_call(make_lookup("Bern"), TIMED_OUT)] == ["unknown"]
    policy.set_frozen(agent.context, True)
    assert agent.probe_verdict(make_lookup("Lima")) == "deny"
    dismiss_tool(agent.context, record["id"])
    assert (agent.probe_verdict(make_lookup("Lima")), len(agent.list_payments())) == ("allow", 2)


def test_not_paid_does_not_override_an_earlier_receipt_unless_forced(agent):
    call = agent.make_transfer()
    agent.ledger.before(call)
    refusal_id = agent.ledger.before(agent.make_transfer()).id
    agent.ledger.after(call, make_success_result())
    with pytest.raises(LedgerError, match="shows that it was paid"):
        resolve_payment(agent.context, refusal_id, paid=False)
    assert agent.probe_verdict(call) == "deny"
    resolve_payment(agent.context, refusal_id, paid=False, force=True)
    assert agent.probe_verdict(call) == "allow"


@pytest.mark.parametrize("first_result", [None, TIMED_OUT])
def test_later_receipt_overrides_not_paid_and_is_flagged_for_review(agent, first_result):
    call = agent.make_transfer()
    agent.ledger.before(call)
    if first_result:
        agent.ledger.after(call, first_result)
    resolve_payment(agent.context, agent.ledger.before(agent.make_transfer()).id, paid=False)
    agent.ledger.after(call, make_success_result())
    assert (agent.get_totals()["totals"], agent.probe_verdict(call)) == ({"USDC": "5"}, "deny")
    assert [item["kind"] for item in load_review_queue(agent.context)] == ["flagged"]


def test_text_of_a_denial_does_not_release_an_allowed_call(agent):
    agent.run_call(agent.make_transfer(to=BOB))
    reason = agent.ledger.before(agent.make_transfer(to=BOB)).reason
    agent.run_call(agent.make_transfer(), Result(reason, is_error=True))
    assert agent.probe_verdict(agent.make_transfer()) == "deny"
