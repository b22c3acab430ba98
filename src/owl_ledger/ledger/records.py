"""Build payment records and amendments, in the documented key order."""

import os
from collections.abc import Container
from typing import Unpack, cast

from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import format_decimal
from owl_ledger.model.payment import Payment
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import Amendment, Leg, PaymentRecord, RecordChanges, apply_amendment
from owl_ledger.model.timestamps import to_unix_time
from owl_ledger.store import payments
from owl_ledger.store.store import Transaction

CONTEXT_FIELDS = ("session_key", "skill", "user_request", "tool_name", "tool_args_summary", "input_hash")


def generate_payment_id(transaction: Transaction, timestamp: str, excluded_ids: Container[str] = ()) -> str:
    """Return an unused id. Its random suffix has four hex digits, and grows after repeated collisions."""
    prefix = f"txn_{max(int(to_unix_time(timestamp)), 0)}_"
    attempt = 0
    while True:
        payment_id = prefix + os.urandom(2 + attempt // 4).hex()
        if payment_id not in excluded_ids and not payments.is_id_taken(transaction.db, payment_id):
            return payment_id
        attempt += 1


def build_record(record_id: str, timestamp: str, fields: Leg | JsonObject) -> PaymentRecord:
    defaults: PaymentRecord = {
        "id": record_id,
        "timestamp": timestamp,
        "prev_hash": None,
        "service": {"url": None, "name": "unknown", "category": None},
        "amount": {"value": None, "currency": "unknown", "chain": None},
        "tx_hash": None,
        "idempotency_key": None,
        "receipt_url": None,
        "confirmation_id": None,
        "context": {},
        "execution_time_ms": None,
        "failure_type": None,
        "status": "confirmed",
        "source": "auto",
    }
    return cast("PaymentRecord", {**defaults, "context": dict.fromkeys(CONTEXT_FIELDS), **fields})


def build_record_fields(payment: Payment, policy: Policy) -> Leg:
    """Return the stored form of a detected payment, without its empty optional keys."""
    service = payment.service or "unknown"
    value = None if payment.amount is None else format_decimal(payment.amount)
    fields: Leg = {
        "service": {"url": payment.url, "name": service, "category": payment.category},
        "amount": {"value": value, "currency": payment.currency, "chain": payment.chain},
        "status": payment.status,
        "tx_hash": payment.tx_hash,
        "idempotency_key": payment.idempotency_key,
        "receipt_url": payment.receipt_url,
        "confirmation_id": payment.confirmation_id,
        "failure_type": payment.failure_type,
        "kind": None if payment.kind == "payment" else payment.kind,
        "shared_id": payment.is_id_shared,
        "payee": payment.payee,
        "reference": payment.reference,
        "test": payment.test,
        "charge": payment.charge,
        "silent": payment.is_unconfirmed_success,
    }
    leg = cast("Leg", {key: value for key, value in fields.items() if value})
    if payment.charge and service.casefold() in (*policy.own_merchants, *policy.other_merchants):
        leg["collected"] = service.casefold() in policy.own_merchants
    return leg


def append_amendment(
    transaction: Transaction, record: PaymentRecord, by: str, note: str, **changes: Unpack[RecordChanges]
) -> PaymentRecord:
    """Append an amendment, and return `record` with it applied. `guard.payment_state` builds `changes`."""
    amendment: Amendment = {
        "id": f"amd_{int(transaction.unix_time)}_{os.urandom(6).hex()}",
        "timestamp": transaction.timestamp,
        "prev_hash": None,
        "amends": record["id"],
        "by": by,
        "note": note,
        **changes,
    }
    transaction.append_amendment(amendment)
    return apply_amendment(record, amendment)
