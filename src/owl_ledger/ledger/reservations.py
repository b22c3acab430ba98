"""Price, release and expire reservations. A call that may pay is on disk until its outcome is recorded."""

from typing import Final

from owl_ledger.detect.skills import find_skill_in_command
from owl_ledger.guard.budgets import find_assumed_price
from owl_ledger.guard.duplicates import RESULT_TIMEOUT_SECONDS
from owl_ledger.guard.payment_state import get_reserved_amount, should_retain_hold
from owl_ledger.ledger.activity import load_current_turn
from owl_ledger.ledger.records import build_record, build_record_fields, generate_payment_id
from owl_ledger.model.call import Call
from owl_ledger.model.entries import ReleaseEntry, Reservation
from owl_ledger.model.json_codec import encode_json
from owl_ledger.model.money import EXACT, Money
from owl_ledger.model.payment import Payment
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import CallContext, Leg, PaymentRecord, encode_money, get_money
from owl_ledger.model.timestamps import DAY, format_timestamp
from owl_ledger.store import payments, reservations
from owl_ledger.store.budget_counters import build_leg_charge
from owl_ledger.store.database import Database
from owl_ledger.store.store import Transaction

_RECENT_PRICE_SECONDS: Final = 30 * DAY
_MAX_SUMMARY_LENGTH: Final = 300


def build_call_context(transaction: Transaction, call: Call, fingerprint: str) -> CallContext:
    turn, summary = load_current_turn(transaction, call.session), encode_json(call.args)
    context: CallContext = {
        "session_key": call.session,
        "skill": call.skill or find_skill_in_command(call) or turn["skill"],
        "user_request": turn["request"],
        "tool_name": call.tool,
        "tool_args_summary": summary
        if len(summary) <= _MAX_SUMMARY_LENGTH
        else f"{summary[: _MAX_SUMMARY_LENGTH - 1]}…",
        "input_hash": fingerprint,
        "agent": call.agent or None,
    }
    if call.tags:
        context["tags"] = call.tags
    return context


def build_empty_reservation(transaction: Transaction, call: Call, fingerprint: str) -> Reservation:
    reservation: Reservation = {
        "entry": "reserve",
        "timestamp": transaction.timestamp,
        "id": generate_payment_id(transaction, transaction.timestamp),
        "session": call.session,
        "call_id": call.call_id,
        "fingerprint": fingerprint,
        "context": build_call_context(transaction, call, fingerprint),
        "legs": [],
        "leg_keys": [],
        "keys": [],
    }
    if call.proxy_run and not call.is_http:
        reservation["proxy_run"] = call.proxy_run
    return reservation


def get_unit_price(leg: Leg) -> Money | None:
    """Return the amount that is reserved for one iteration of `leg`."""
    total = get_reserved_amount(leg)
    return total and Money(EXACT.divide(total.value, leg.get("repeat_count") or 1), total.currency)


def build_priced_leg(
    transaction: Transaction, payment: Payment, context: CallContext, policy: Policy, reserved: Money | None = None
) -> Leg:
    """Return the stored form of `payment`, with a `budget_hold` if its amount is unknown or is not an upper bound.

    `reserved` is the unit price that admission reserved, when `payment` comes from a result.
    """
    leg = build_record_fields(payment, policy)
    price = amount = get_money(leg["amount"])
    if amount is None:
        price = reserved or payment.cap
        may_estimate = price is None and payment.amount is None and not payment.is_amount_ambiguous
        if may_estimate and (charge := build_leg_charge(leg, context, transaction.timestamp)):
            price = _find_recent_price(transaction, payment, context) or find_assumed_price(policy.budgets, charge)
            if price:
                leg["estimated"] = True
    elif reserved and should_retain_hold(policy, reserved, amount):
        price = reserved
    elif payment.upper_bound:
        price = amount._replace(value=max(amount.value, payment.upper_bound))
    if payment.repeat_count != 1:
        leg["repeat_count"] = payment.repeat_count
    total = price and Money(EXACT.multiply(price.value, payment.repeat_count or 1), price.currency)
    if total and total != amount:
        leg["budget_hold"] = encode_money(total)
        if amount:
            leg["hold_stays"] = True
    return leg


def _find_recent_price(transaction: Transaction, payment: Payment, context: CallContext) -> Money | None:
    """Return the highest recent price of the same URL or, if `payment` has none, of the same call."""
    since = format_timestamp(transaction.unix_time - _RECENT_PRICE_SECONDS)
    prices = [
        price
        for record in payments.find_recent_priced(transaction.db, payment.service or "unknown", since)
        if "guard" in record
        if (
            record["service"]["url"] == payment.url
            if payment.url
            else record["context"].get("input_hash") == context["input_hash"]
        )
        if (price := get_money(record["amount"])) and price.value and payment.currency in (None, price.currency)
    ]
    return max((price for price in prices if price.currency == prices[0].currency), default=None)


def release_reservation(
    transaction: Transaction, reservation: Reservation, reason: str, *, has_run: bool = False
) -> None:
    entry: ReleaseEntry = {
        "entry": "release",
        "timestamp": transaction.timestamp,
        "id": reservation["id"],
        "why": reason,
    }
    if has_run and "asked" in reservation:  # The host's user approved it, so it leaves the review queue.
        entry["answers"], entry["answer"] = reservation["asked"], "approved"
    transaction.append(entry)


def expire_reservation(transaction: Transaction, reservation: Reservation) -> list[PaymentRecord]:
    """Replace `reservation` with an unknown payment for each leg, because a missing result does not prove failure."""
    release_reservation(transaction, reservation, "no result")
    timestamp = reservation["timestamp"]
    records: dict[str, PaymentRecord] = {}
    for leg, leg_keys in zip(reservation["legs"], reservation["leg_keys"], strict=True):
        record_id = generate_payment_id(transaction, timestamp, records) if records else reservation["id"]
        record = records[record_id] = build_record(record_id, timestamp, leg)
        record["context"], record["status"], record["no_result"] = reservation["context"], "unknown", True
        record["guard"] = [{"session": reservation["session"], "keys": reservation["keys"] + leg_keys}]
        if transaction.token_name or "token" in reservation:  # Another token's transaction may expire it.
            record["token"] = reservation.get("token", "")
    if records:
        transaction.append_payments(list(records.values()))
    return list(records.values())


def find_overdue_reservations(db: Database, unix_time: float, limit: int = 1) -> list[Reservation]:
    return reservations.find_older_than(db, format_timestamp(unix_time - RESULT_TIMEOUT_SECONDS), limit)


def expire_overdue_reservations(transaction: Transaction) -> None:
    while overdue := find_overdue_reservations(transaction.db, transaction.unix_time, 500):
        for reservation in overdue:
            expire_reservation(transaction, reservation)
