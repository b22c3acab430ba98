"""Append the corrections and the missing payments. A payment that the statement lacks is never marked unpaid."""

from collections.abc import Sequence
from itertools import batched
from typing import Final, Literal

from owl_ledger.detect.registry.chains import build_explorer_url
from owl_ledger.guard.payment_state import build_amount_changes, build_status_changes
from owl_ledger.ledger.policy import load_policy, log_owner_action
from owl_ledger.ledger.records import (
    CONTEXT_FIELDS,
    append_amendment,
    build_record,
    build_record_fields,
    generate_payment_id,
)
from owl_ledger.model.money import Money, format_decimal
from owl_ledger.model.payment import Payment
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import PaymentRecord, RecordChanges, encode_money
from owl_ledger.model.redact import mask_key_material, redact_json
from owl_ledger.model.timestamps import format_timestamp
from owl_ledger.reconcile.comparison import Comparison, Correction, is_conversion
from owl_ledger.reconcile.links import RowLink
from owl_ledger.reconcile.model import SOURCE, Rail, RowMatch, Statement, StatementRow
from owl_ledger.store.bulk_queries import load_payment_by_seq
from owl_ledger.store.store import Transaction

# A bank's reference can repeat every month, so it never becomes a payment's id.
_REFERENCE_FIELDS: Final[dict[Rail, Literal["tx_hash", "confirmation_id"]]] = {
    "chain": "tx_hash",
    "stripe": "confirmation_id",
    "paypal": "confirmation_id",
}
_MAX_NAME_LENGTH: Final = 200
_BATCH_SIZE: Final = 2000


def apply_comparison(transaction: Transaction, comparison: Comparison, links: Sequence[RowLink]) -> None:
    statement = comparison.statement
    new_links = {link.state_key: link.payment.record["id"] for link in links if link.state_key and link.payment}
    linked_ids = set(new_links.values())
    amended = [
        (match, correction) for match, correction in comparison.matched if correction or match.payment.id in linked_ids
    ]
    if not amended and not comparison.only_in_statement:
        return
    counts = {"amended": len(amended), "recorded": len(comparison.only_in_statement)}
    log_owner_action(transaction, "reconcile", new_links, statement=statement.name, **counts)
    policy = load_policy(transaction.db)
    for match, correction in amended:
        record = load_payment_by_seq(transaction.db, match.payment.seq).record
        note = f"{'Linked to' if match.by == 'link' else 'By'} the {statement.name}"
        note += f", line {match.row.line}." if match.row.line else "."
        append_amendment(
            transaction, record, SOURCE, note, **_build_changes(record, match, correction, statement, policy)
        )
    for rows in batched(comparison.only_in_statement, _BATCH_SIZE, strict=False):
        records: dict[str, PaymentRecord] = {}
        for row in rows:
            timestamp = format_timestamp(row.instant.timestamp()) if row.instant else str(row.day)
            record_id = generate_payment_id(transaction, timestamp, records)
            fields = build_record_fields(_build_payment(row, statement), policy)
            origin = {"statement": statement.name, "statement_reference": next(iter(row.references), None)}
            # A charge in the owner's own account is revenue, unless `owl shop --not-mine` says otherwise.
            defaults = {"collected": True} if row.category == "revenue" else {}
            redacted = redact_json({**defaults, **fields, "context": dict.fromkeys(CONTEXT_FIELDS) | origin})
            records[record_id] = build_record(record_id, timestamp, mask_key_material(redacted) | {"source": SOURCE})
        transaction.append_payments(list(records.values()))


def _build_changes(
    record: PaymentRecord, match: RowMatch, correction: Correction, statement: Statement, policy: Policy
) -> RecordChanges:
    row = match.row
    changes: RecordChanges = {}
    if correction.status:
        changes = build_status_changes(
            record, "declined" if correction.status == "failed" else correction.status, "statement"
        )
        field = _REFERENCE_FIELDS.get(statement.rail)
        if field and row.references and match.is_unique and not record.get(field):
            changes[field] = row.references[0]
    if row.amount is not None and correction.changes_amount:
        if row.currency:
            changes.update(build_amount_changes(record, Money(row.amount, row.currency), policy, row.chain))
        else:
            changes["corrected_amount"] = {"value": format_decimal(row.amount), "currency": None, "chain": row.chain}
        if match.payment.is_refund:  # Spend Ledger marked a refund only by a negative amount.
            changes["kind"] = "refund"
    elif row.amount is not None and row.currency and is_conversion(row, match.payment):
        changes["billed_amount"] = encode_money(Money(row.amount, row.currency))
    if record.get("review") and (correction.changes_amount or correction.status == "failed"):
        changes["review"] = None
    return changes


def _build_payment(row: StatementRow, statement: Statement) -> Payment:
    reference, field = next(iter(row.references), None), _REFERENCE_FIELDS.get(statement.rail)
    tx_hash = reference if field == "tx_hash" else None
    name = "Stripe" if statement.rail == "stripe" else row.counterparty or row.description
    return Payment(
        status="confirmed" if row.outcome == "settled" else "pending",
        kind="payment" if row.direction == "out" else "refund",
        amount=row.amount,
        currency=row.currency,
        chain=row.chain,
        payee=row.payee,
        service=" ".join(name.split())[:_MAX_NAME_LENGTH],
        tx_hash=tx_hash,
        confirmation_id=reference if field == "confirmation_id" else None,
        receipt_url=tx_hash and build_explorer_url(row.chain, tx_hash),
        test=row.test,
        charge=row.category == "revenue",
    )
