"""Count a payment once when both a wallet's policy and the `owl run` proxy report it.

The wallet's policy records it as pending, under a duplicate key that identifies the signed content. The proxy's call
has the same key, and completes that record.
"""

from collections.abc import Container, Sequence
from typing import Final

from owl_ledger.guard import payment_state
from owl_ledger.guard.violations import DUPLICATE_CODES
from owl_ledger.ledger import deduplication
from owl_ledger.ledger.proxy_calls import find_replaced_transaction
from owl_ledger.ledger.records import append_amendment
from owl_ledger.model.call import ViolationCode
from owl_ledger.model.entries import Reservation
from owl_ledger.model.money import ZERO
from owl_ledger.model.payment import Intent
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import CallContext, Leg, PaymentRecord, RecordChanges, encode_money, get_money
from owl_ledger.store import duplicate_index, reservations
from owl_ledger.store.budget_counters import build_leg_charge
from owl_ledger.store.store import Transaction

SIGNING_TOOL_NAME: Final = "ows_sign"
SIGNATURE_KEY_PREFIX: Final = "signed:"
_LIMIT_CODES: Final = frozenset[ViolationCode](("large", "new_payee", "unlisted_payee", "rate"))
_BUDGET_CODES: Final = frozenset[ViolationCode](("budget", "uncovered", "unpriced"))


def _is_unsent(record: PaymentRecord) -> bool:
    return record["status"] == "pending" and record["context"].get("tool_name") == SIGNING_TOOL_NAME


def _select_signature_keys(keys: Sequence[str], context: CallContext) -> list[str]:
    """A second signature of the same content may be another account's, so the wallet's own call joins nothing."""
    is_signing = context.get("tool_name") == SIGNING_TOOL_NAME
    return [] if is_signing else [key for key in keys if key.startswith(SIGNATURE_KEY_PREFIX)]


def _find_unsent_record(
    transaction: Transaction, keys: Sequence[str], leg: Leg, claimed_ids: Container[str]
) -> PaymentRecord | None:
    records = [
        record
        for key in keys
        for _, _, record in duplicate_index.find_by_call_key(transaction.db, key)
        if record.get("token", "") == transaction.token_name
        and _is_unsent(record)
        and deduplication.is_compatible(record, leg)
    ]
    return deduplication.find_same_leg(records, leg, claimed_ids)


def link_signed_legs(
    transaction: Transaction, reservation: Reservation, intent: Intent, policy: Policy
) -> frozenset[ViolationCode]:
    """Link each leg to the record of its signature. Return the violation codes that the wallet has checked already."""
    keys = [
        key
        for key in _select_signature_keys(reservation["keys"], reservation["context"])
        if not reservations.find_by_key(transaction.db, key, transaction.token_name)
    ]
    linked_ids: set[str] = set()
    # The wallet checks a transfer for duplicates, but not a paid request, whose URL it does not receive.
    codes = _LIMIT_CODES | _BUDGET_CODES | (DUPLICATE_CODES if intent.intent_type == "transfer" else frozenset())
    for leg in reservation["legs"]:
        record = _find_unsent_record(transaction, keys, leg, linked_ids)
        if record is None or payment_state.get_reserved_amount(record) != payment_state.get_reserved_amount(leg):
            codes = frozenset()
            continue
        linked_ids.add(record["id"])
        leg["replaces"] = record["id"]
        if _has_new_budget(policy, leg, reservation["context"], record):
            codes -= _BUDGET_CODES
        elif amount := get_money(leg["amount"]):
            leg["budget_hold"], leg["hold_stays"] = encode_money(amount._replace(value=ZERO)), True
    return codes if linked_ids else frozenset()


def _has_new_budget(policy: Policy, leg: Leg, context: CallContext, record: PaymentRecord) -> bool:
    """Whether a budget applies to `leg` and not to `record`, such as one for a service that `record` lacks."""
    charge, signed = (
        build_leg_charge(*item, record["timestamp"]) for item in ((leg, context), (record, record["context"]))
    )
    if charge is None or signed is None:
        return charge is not None
    return any(
        not budget.name_scope.includes_spend(signed.attributes)
        or (budget.per == "session" and charge.attributes.session != signed.attributes.session)
        for budget in policy.budgets
        if budget.name_scope.includes_spend(charge.attributes)
    )


def settle_signature(
    transaction: Transaction, draft: PaymentRecord, claimed_ids: Container[str]
) -> PaymentRecord | None:
    """Complete and return the record of the signature that the HTTP payment `draft` carries."""
    keys = _select_signature_keys(draft["guard"][0]["keys"], draft["context"])
    record = _find_unsent_record(transaction, keys, draft, claimed_ids)
    if record is None:
        return None
    if (replaced := find_replaced_transaction(transaction, draft)) and replaced["status"] != "failed":
        changes = payment_state.build_status_changes(record, "declined", "result")
        append_amendment(transaction, record, "hook", f"It has the sender and nonce of {replaced['id']}.", **changes)
        return None
    changes = payment_state.build_replacement_changes(record, draft)
    changes.update(payment_state.build_status_changes(record, payment_state.get_outcome(draft), "statement"))
    del changes["corrected_timestamp"]  # It counts in the period that admitted its signature.
    changes["guard"] = draft["guard"]
    return append_amendment(transaction, record, "hook", "The signed payment was sent.", **changes)


def build_host_changes(record: PaymentRecord, draft: PaymentRecord, policy: Policy) -> RecordChanges:
    """Return what the result of a host's call adds to `record`, if only a wallet has reported that payment."""
    if _is_unsent(record) and draft["status"] in ("pending", "confirmed"):
        return payment_state.build_observation_changes(record, draft, "other_call", policy)
    return {}
