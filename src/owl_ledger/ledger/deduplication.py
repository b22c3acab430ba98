"""Find the existing record of an observed payment."""

from collections.abc import Container, Iterator, Sequence
from typing import Final

from owl_ledger.model.record import (
    Leg,
    PaymentRecord,
    get_bucket,
    get_money,
    get_section,
    get_service_name,
    is_failed_before_payment,
    normalize_reference,
)
from owl_ledger.store import payments
from owl_ledger.store.database import Database

_MIN_GLOBAL_ID_LENGTH: Final = 16  # Ids this long do not collide between providers.


def is_plausible_identifier(value: str) -> bool:
    """Reject placeholders such as "pending", "n/a", "1" and a hash of zeros, which many payments can share."""
    digits = value.removeprefix("0x")
    is_mixed_case = not (value.islower() or value.isupper())
    is_random = any(map(str.isdigit, digits)) or (
        len(value) >= _MIN_GLOBAL_ID_LENGTH and (is_mixed_case or digits != value)
    )
    return is_random and len(value) > 3 and len(set(digits) - {"-"}) > 1 and " " not in value


def is_manual_entry(record: PaymentRecord) -> bool:
    return record.get("source") == "manual"


def _is_conflicting(first: object, second: object) -> bool:
    """Whether both values are known and differ."""
    return bool(first and second) and normalize_reference(str(first)) != normalize_reference(str(second))


def _has_conflicting_references(record: Leg, observed: Leg) -> bool:
    return any(_is_conflicting(record.get(key), observed.get(key)) for key in ("tx_hash", "confirmation_id"))


def _has_conflicting_amounts(record: Leg, observed: Leg) -> bool:
    first, second = get_money(record.get("amount")), get_money(observed["amount"])
    return bool(first and second) and first != second


def _has_conflicting_payees(record: Leg, observed: Leg) -> bool:
    return _is_conflicting(record.get("payee"), observed.get("payee"))


def _is_distinct_payment(record: PaymentRecord, observed: Leg) -> bool:
    """An id may be a customer's or a subscription's. Only a pending or unknown payment may change its amount."""
    is_final = record.get("status") not in ("pending", "unknown")
    return not is_manual_entry(record) and (
        _has_conflicting_payees(record, observed)
        or (is_final and _has_conflicting_amounts(record, observed))
        or _is_conflicting(record.get("reference"), observed.get("reference"))
    )


def _is_same_service(record: PaymentRecord, observed: Leg) -> bool:
    name, observed_name = get_service_name(record).casefold(), get_service_name(observed).casefold()
    if not is_manual_entry(record):
        return name == observed_name
    # The service of a manual entry is free text.
    description = f"{name} {get_section(record, 'service').get('url')} {record.get('payee')}".casefold()
    return name == "unknown" or observed_name in description or name in observed_name


def _iterate_candidates(db: Database, observed: Leg) -> Iterator[PaymentRecord]:
    tx_hash, confirmation_id = observed.get("tx_hash"), observed.get("confirmation_id")
    if tx_hash and is_plausible_identifier(tx_hash):
        chain = (observed["amount"]["chain"] or "").casefold()
        for _, record in payments.find_by_reference(db, tx_hash):
            record_chain = str(get_section(record, "amount").get("chain") or "").casefold()
            if is_manual_entry(record) or not _is_conflicting(record_chain, chain):
                yield record
    if confirmation_id and is_plausible_identifier(confirmation_id) and not observed.get("shared_id"):
        for _, record in payments.find_by_reference(db, confirmation_id):
            is_in_scope = len(confirmation_id) >= _MIN_GLOBAL_ID_LENGTH or _is_same_service(record, observed)
            is_distinct = _is_conflicting(record.get("tx_hash"), tx_hash) or _is_distinct_payment(record, observed)
            if is_in_scope and not is_distinct:
                yield record
    if key := observed.get("idempotency_key"):  # Some providers ignore keys, so any conflict means a new payment.
        for _, record in payments.find_by_idempotency_key(db, key):
            is_global = is_manual_entry(record) and len(key) >= _MIN_GLOBAL_ID_LENGTH
            is_in_scope = is_global or _is_same_service(record, observed)
            if is_in_scope and is_compatible(record, observed) and not _is_distinct_payment(record, observed):
                yield record


def is_compatible(record: Leg, observed: Leg) -> bool:
    return not (_has_conflicting_references(record, observed) or _has_conflicting_amounts(record, observed))


def find_existing_record(
    db: Database, observed: Leg, claimed_ids: Container[str], *, include_declined: bool = False
) -> PaymentRecord | None:
    """Match by hash, provider id or idempotency key. `claimed_ids` are the records of the call's other legs."""
    candidates = [
        record
        for record in _iterate_candidates(db, observed)
        if record["id"] not in claimed_ids
        and (include_declined or not is_failed_before_payment(record))
        and (is_manual_entry(record) or (record.get("kind") == "refund") == (observed.get("kind") == "refund"))
        # The legs of one batch share a hash.
        and not (_has_conflicting_payees(record, observed) and _has_conflicting_amounts(record, observed))
    ]
    return min(candidates, key=lambda record: _compute_distance(record, observed)) if candidates else None


def find_same_leg(records: Sequence[PaymentRecord], observed: Leg, claimed_ids: Container[str]) -> PaymentRecord | None:
    """Return the one of `records`, all from the same call, that is closest to `observed`."""
    return min(
        (
            record
            for record in records
            if record["id"] not in claimed_ids and not _has_conflicting_references(record, observed)
        ),
        key=lambda record: (record["status"] != observed["status"], _compute_distance(record, observed)),
        default=None,
    )


def has_same_budget_usage(record: PaymentRecord, observed: Leg) -> bool:
    is_exempt = get_bucket(record) in ("test", "collected", "refund", "swap") or record.get("watched")
    is_same_amount = get_money(observed["amount"]) in (None, get_money(record.get("amount")))
    return is_same_amount and (not is_exempt or get_bucket(record) == get_bucket(observed))


def _compute_distance(record: PaymentRecord, observed: Leg) -> tuple[bool, ...]:
    return (
        _has_conflicting_payees(record, observed),
        _has_conflicting_amounts(record, observed),
        is_failed_before_payment(record),
    )
