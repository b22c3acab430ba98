"""Builders of calls, results and records that all tests share."""

import os

from owl_ledger import Call, Result
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.queries import iterate_activity, iterate_payments
from owl_ledger.model.query import ActivityQuery, PaymentQuery


def make_address():
    return f"0x{os.urandom(20).hex()}"


def make_tx_hash():
    return f"0x{os.urandom(32).hex()}"


def make_transfer_call(amount="5", to=None, session="s1", **call_fields):
    """Return a USDC transfer, to a new address unless `to` is given."""
    return Call("send_usdc", {"to": to or make_address(), "amount": amount}, session, **call_fields)


def make_success_result(tx_hash=None):
    return Result({"status": "success", "tx_hash": tx_hash or make_tx_hash()})


def record_payment(ledger, call=None, result=None):
    """Run a call that must be allowed, and return the one record that it adds."""
    call = call or make_transfer_call()
    decision = ledger.before(call)
    assert decision.verdict == "allow", decision.reason
    (record,) = ledger.after(call, result or make_success_result())
    return record


def log_manual_payment(context, /, money="1 USD", service="Acme", chain=None, **fields):
    """Log a payment such as "5 USDC", or "? USDC" for an unknown amount, and return its record."""
    value, currency = money.split()
    amount = {"value": None if value == "?" else value, "currency": currency, "chain": chain}
    return log_payment(context, {"service": {"name": service}, "amount": amount, **fields})


def list_payments(context=None, **query):
    """Return the payments of `context`, or else of the test's home: oldest first, with amendments applied."""
    if context:
        return list(iterate_payments(context, PaymentQuery(**query)))
    with LedgerContext() as context:
        return list_payments(context, **query)


def list_activity(context=None, **query):
    """Return the activity rows of `context`, or else of the test's home, oldest first."""
    if context:
        return list(iterate_activity(context, ActivityQuery(**query)))[::-1]
    with LedgerContext() as context:
        return list_activity(context, **query)
