"""Every status transition, amount correction and budget-usage rule of a payment.

Each `build_*` function returns the keys of an amendment, and an empty dict if nothing changes.
"""

from collections.abc import Mapping
from typing import Final, Literal, get_args

from owl_ledger.model.money import Money
from owl_ledger.model.payment import FailureType, PaymentStatus
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import (
    Leg,
    PaymentRecord,
    RecordChanges,
    encode_money,
    get_bucket,
    get_money,
    get_section,
    get_service_name,
    is_failed_before_payment,
)

# "reverted" is a decline with a transaction hash: many wallets report success before the block is mined.
Outcome = Literal["unknown", "pending", "unverified", "confirmed", "failed_after_payment", "declined", "reverted"]
State = Literal[Outcome, "expired", "manual", "resolved_paid", "resolved_unproven"]
# "result" is the paying call's own result or a status lookup; "other_call" only shows the same reference.
Source = Literal["result", "other_call", "usage_log", "statement", "owner", "forced"]

_ANY: Final = frozenset[Outcome](get_args(Outcome))
_KNOWN: Final = _ANY - {"unknown"}
_PAID: Final = _KNOWN - {"declined", "reverted"}
_CONFIRMED: Final = frozenset[Outcome](["confirmed"])
_NONE: Final = frozenset[Outcome]()

# The outcomes that each source may assign in each state. A statement and a forced resolution may assign any.
_SOURCES: Final[tuple[Source, ...]] = ("result", "other_call", "usage_log", "owner")
TRANSITIONS: Final[Mapping[State, tuple[frozenset[Outcome], ...]]] = {
    "expired": (_ANY, _PAID | {"unknown"}, _NONE, _ANY),
    "unknown": (_KNOWN, _PAID, _NONE, _ANY),
    "pending": (_KNOWN - {"pending"}, _PAID - {"pending"}, _NONE, _PAID),
    "unverified": (_CONFIRMED | {"reverted"}, _CONFIRMED, _PAID, _ANY),
    "confirmed": (frozenset(["reverted"]), _NONE, _NONE, _PAID),
    "failed_after_payment": (_NONE, _NONE, _NONE, _PAID),
    "declined": (_CONFIRMED, _CONFIRMED, _NONE, _ANY),
    "reverted": (_CONFIRMED, _CONFIRMED, _NONE, _ANY),
    "manual": (_KNOWN, _PAID, _NONE, _ANY),
    "resolved_paid": (_NONE, _NONE, _NONE, _ANY),
    # Resolved as not paid, or before any result arrived: evidence of payment overrules the owner.
    "resolved_unproven": (_PAID, _PAID, _NONE, _ANY),
}
_STATUS_FIELDS: Final[Mapping[Outcome, tuple[PaymentStatus, FailureType | None]]] = {
    "unknown": ("unknown", None),
    "pending": ("pending", None),
    "unverified": ("unverified", None),
    "confirmed": ("confirmed", None),
    "failed_after_payment": ("failed", "post_payment"),
    "declined": ("failed", "pre_payment"),
    "reverted": ("failed", "pre_payment"),
}
_BUDGET_BUCKETS: Final = ("spent", "unverified", "unknown", "swap")
_FILLABLE_KEYS: Final = ("tx_hash", "confirmation_id", "idempotency_key", "receipt_url", "payee", "reference")
_HOLD_KEYS: Final = ("budget_hold", "hold_stays", "repeat_count")
_FLAG_KEYS: Final = ("kind", "test", "charge", "collected", "silent", "watched", *_HOLD_KEYS)
_OVERRULED_MESSAGE: Final = "It was resolved as not paid, but a later result shows that it was paid."


def get_outcome(payment: Leg) -> Outcome:
    status = payment.get("status")
    if is_failed_before_payment(payment):
        return "reverted" if payment.get("tx_hash") else "declined"
    if status == "failed":
        return "failed_after_payment"
    return status if status in ("unknown", "pending", "confirmed") else "unverified"


def get_state(record: PaymentRecord) -> State:
    if resolution := record.get("resolved"):
        return "resolved_paid" if resolution == "paid" and not record.get("no_result") else "resolved_unproven"
    if record.get("no_result"):
        return "expired"
    return "manual" if record.get("source") == "manual" else get_outcome(record)


def can_transition(record: PaymentRecord, outcome: Outcome, source: Source) -> bool:
    if source == "usage_log" and record.get("silent"):  # The call succeeded, so its signed payment was settled.
        return outcome in _PAID
    if source not in _SOURCES or (source == "owner" and record.get("review")):
        return True
    state = get_state(record)
    has_late_receipt = "amendments" in record and (record.get("tx_hash") or record.get("confirmation_id"))
    if source == "owner" and state == "unverified" and has_late_receipt:  # The owner may have seen it as unknown.
        state = "confirmed"
    return outcome in TRANSITIONS[state][_SOURCES.index(source)]


def build_status_changes(record: PaymentRecord, outcome: Outcome, source: Source) -> RecordChanges:
    """Move `record` to `outcome`, if TRANSITIONS permits `source` to."""
    if not can_transition(record, outcome, source):
        return {}
    status, failure_type = _STATUS_FIELDS[outcome]
    changes: RecordChanges = {"status": status, "failure_type": failure_type}
    if source in ("owner", "forced"):
        changes["resolved"] = "paid" if outcome in _PAID else "not paid"
        if record.get("review"):
            changes["review"] = None
    else:
        for key in ("silent", "no_result"):
            if record.get(key):
                changes[key] = None
        if record.get("resolved") == "not paid" and outcome in _PAID:
            changes["resolved"], changes["review"] = None, _OVERRULED_MESSAGE
    if record.get("watched") and outcome in _PAID and source in ("owner", "forced", "statement"):
        changes["watched"] = None
    return changes


def should_retain_hold(policy: Policy, held: Money, settled: Money) -> bool:
    """Whether no budget would count `settled`, so that replacing `held` with it would free a budget."""
    return policy.has_budget_for(held.currency) and not policy.has_budget_for(settled.currency)


def build_amount_changes(
    record: PaymentRecord, amount: Money, policy: Policy, chain: str | None = None
) -> RecordChanges:
    """Correct the amount. If no budget in `policy` covers its currency, the earlier budget usage is retained."""
    stored = encode_money(amount)
    chain = chain or get_section(record, "amount").get("chain")
    changes: RecordChanges = {
        "corrected_amount": {"value": stored["value"], "currency": stored["currency"], "chain": chain}
    }
    held = get_money(record.get("budget_hold")) if record.get("source") == "manual" else get_reserved_amount(record)
    if held and should_retain_hold(policy, held, amount):
        changes["budget_hold"], changes["hold_stays"] = encode_money(held), True
    elif record.get("hold_stays"):
        changes["hold_stays"] = None
    return changes


def build_observation_changes(record: PaymentRecord, observed: Leg, source: Source, policy: Policy) -> RecordChanges:
    """Merge a later observation of the same payment. An outcome only becomes more certain."""
    outcome = get_outcome(observed)
    changes = build_status_changes(record, outcome, source)
    amount, known_amount = get_money(observed["amount"]), get_money(record.get("amount"))
    if amount and (known_amount is None or (changes and outcome in _PAID and amount != known_amount)):
        changes.update(build_amount_changes(record, amount, policy, observed["amount"]["chain"]))
    elif observed["amount"]["value"] is not None and get_section(record, "amount").get("value") is None:
        changes["corrected_amount"] = observed["amount"]  # A value without a currency.
    if "status" in changes:
        for flag in ("silent", "test"):
            if observed.get(flag):
                changes[flag] = True
        if "repeat_count" in record and amount and outcome in _PAID:  # Each iteration now has its own record.
            _copy_keys(changes, observed, _HOLD_KEYS)
    _copy_keys(changes, observed, tuple(key for key in _FILLABLE_KEYS if observed.get(key) and not record.get(key)))
    return changes


def build_resubmission_changes(record: PaymentRecord, observed: Leg, policy: Policy) -> RecordChanges:
    """Merge a transaction with the same sender and nonce. At most one is mined, so the larger amount counts."""
    outcome = get_outcome(observed)
    changes = build_status_changes(record, outcome, "other_call")
    amount, known_amount = get_money(observed["amount"]), get_money(record.get("amount"))
    if amount and (known_amount is None or amount.value > known_amount.value):
        changes.update(build_amount_changes(record, amount, policy))
        _copy_keys(changes, observed, ("payee", "service"))
    if observed.get("tx_hash") not in (None, record.get("tx_hash")):
        _copy_keys(changes, observed, ("tx_hash", "receipt_url"))
    return changes


def build_replacement_changes(manual: PaymentRecord, observed: PaymentRecord) -> RecordChanges:
    """Overwrite a manual entry with every field that the observed tool call provides."""
    changes = build_status_changes(manual, get_outcome(observed), "statement")
    if observed["status"] == "unknown" and not is_failed_before_payment(manual):
        changes = {}
    _copy_keys(changes, observed, tuple(key for key in (*_FILLABLE_KEYS, "execution_time_ms") if observed.get(key)))
    _copy_keys(changes, observed, tuple(key for key in _FLAG_KEYS if observed.get(key) != manual.get(key)))
    if observed["amount"]["value"] is not None:
        changes["corrected_amount"] = observed["amount"]
    if get_service_name(observed) != "unknown":
        changes["service"] = observed["service"]
    changes["context"] = {}
    context = observed["context"]
    _copy_keys(changes["context"], context, tuple(key for key, value in context.items() if value is not None))
    changes["corrected_timestamp"], changes["source"] = observed["timestamp"], observed["source"]
    return changes


def _copy_keys(target: Mapping[str, object], source: Mapping[str, object], keys: tuple[str, ...]) -> None:
    target.update({key: source.get(key) for key in keys})  # type: ignore[attr-defined]


def get_reserved_amount(payment: Leg, parsed_amount: Money | None = None) -> Money | None:
    """Return the amount that stands for `payment` in budgets: its own, or its `budget_hold`."""
    amount = None if payment.get("hold_stays") else parsed_amount or get_money(payment.get("amount"))
    return amount or get_money(payment.get("budget_hold"))


def is_budgeted(payment: Leg, bucket: str | None = None) -> bool:
    """Declines, test payments, income, refunds and matches of community patterns use no budget."""
    return (bucket or get_bucket(payment)) in _BUDGET_BUCKETS and not payment.get("watched")


def get_duplicate_state(record: PaymentRecord) -> Literal["paid", "unknown", "free"]:
    if is_failed_before_payment(record) or record.get("kind") == "refund" or record.get("watched"):
        return "free"
    return "unknown" if record["status"] == "unknown" and not record.get("silent") else "paid"


def get_review_reason(record: PaymentRecord) -> str | None:
    """Return why `record` is in the review queue, or None."""
    status = record.get("status")
    if status in ("unknown", "unverified"):
        return status
    if record.get("review"):
        return "flagged"
    return "charge" if record.get("charge") and "collected" not in record and get_bucket(record) == "spent" else None
