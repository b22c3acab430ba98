"""Load the payments that a statement could show, and decide which of them it should."""

from collections.abc import Callable, Iterator
from datetime import date, timedelta, tzinfo
from sys import intern
from typing import NamedTuple

from owl_ledger.detect.registry.chains import resolve_chain
from owl_ledger.model.local_time import to_local_date
from owl_ledger.model.money import FIAT_DECIMALS, to_decimal
from owl_ledger.model.record import (
    PaymentRecord,
    get_currency,
    get_section,
    get_service_name,
    is_failed_before_payment,
    to_stored_text,
)
from owl_ledger.reconcile.model import SOURCE, LedgerItem, Statement, extract_references
from owl_ledger.store.bulk_queries import find_payments_by_references, iterate_payments_between
from owl_ledger.store.database import Database
from owl_ledger.store.payments import StoredPayment

type RecordPredicate = Callable[[PaymentRecord], bool]


class ReconcileScope(NamedTuple):
    first_day: date | None = None
    last_day: date | None = None
    window_days: int = 4  # A purchase on a Friday posts on the Tuesday after a long weekend.
    service: str = ""  # Only payments with this in their service's name or URL are expected.
    links: tuple[tuple[str, str], ...] = ()
    zone: tzinfo | None = None

    def includes_service(self, record: PaymentRecord) -> bool:
        service = get_section(record, "service")
        return self.service.casefold() in f"{service.get('name') or ''} {service.get('url') or ''}".casefold()


def iterate_payments_in_period(
    db: Database, first_day: date, last_day: date, zone: tzinfo | None, margin_days: int = 0
) -> Iterator[StoredPayment]:
    margin = timedelta(days=margin_days + 1)  # A local day overlaps two UTC days.
    start, end = max(first_day, date.min + margin) - margin, min(last_day, date.max - margin) + margin
    for payment in iterate_payments_between(db, str(start), f"{end}T24"):
        day = to_local_date(payment.record.get("timestamp"), zone)
        if day and (first_day - day).days <= margin_days and (day - last_day).days <= margin_days:
            yield payment


def load_ledger_items(
    db: Database, statement: Statement, scope: ReconcileScope, is_expected: RecordPredicate
) -> list[LedgerItem]:
    """Return the payments near the statement's period, and those of any date that it refers to."""
    nearby = iterate_payments_in_period(db, statement.first_day, statement.last_day, scope.zone, scope.window_days)
    items = {
        payment.seq: build_ledger_item(payment, statement, scope, is_expected(payment.record)) for payment in nearby
    }
    references = {text for row in statement.rows for text in extract_references(row)}
    references.difference_update(text for item in items.values() for text in item.references)
    for payment in find_payments_by_references(
        db, [*references, *map(str.lower, references)]
    ):  # Banks print upper case.
        items.setdefault(payment.seq, build_ledger_item(payment, statement, scope, False))
    return list(items.values())


def build_ledger_item(
    payment: StoredPayment, statement: Statement, scope: ReconcileScope, is_expected: bool
) -> LedgerItem:
    record = payment.record
    amount, day = get_section(record, "amount"), to_local_date(record.get("timestamp"), scope.zone) or date.min
    # A record from an earlier statement has that statement's date, so it cannot be a row of another period.
    is_from_other_period = (
        record.get("source") == SOURCE
        and record.get("status") != "pending"
        and not statement.first_day <= day <= statement.last_day
    )
    references = (record.get("tx_hash"), record.get("confirmation_id"), record.get("idempotency_key"), record["id"])
    currency = get_currency(amount)
    return LedgerItem(
        payment.seq,
        str(record["id"]),
        day.toordinal(),
        to_decimal(str(amount.get("value")).removeprefix("-")) or None,  # Spend Ledger wrote 0 for "unknown".
        currency and intern(currency),
        intern(get_service_name(record)),
        to_stored_text(record.get("payee")) or None,
        tuple(str(reference) for reference in references if reference),
        is_refund=is_refund(record),
        is_unpaid=is_failed_before_payment(record),
        is_expected=is_expected and not is_from_other_period,
        is_selected=scope.includes_service(record),
        status=intern(to_stored_text(record.get("status"))),
        kind="refund" if is_refund(record) else record.get("kind") or "payment",
        timestamp=record.get("timestamp", ""),
        chain=amount.get("chain"),
        provider_reference=references[0] or references[1],
    )


def is_refund(record: PaymentRecord) -> bool:
    return record.get("kind") == "refund" or str(get_section(record, "amount").get("value")).startswith("-")


def get_record_chain(record: PaymentRecord) -> str | None:
    name = get_section(record, "amount").get("chain")
    return (resolve_chain(str(name)) or str(name).lower()) if name else None


def is_on_chain(record: PaymentRecord) -> bool:
    is_token = (get_currency(get_section(record, "amount")) or "USD") not in FIAT_DECIMALS
    return is_token or bool(get_record_chain(record)) or str(record.get("tx_hash")).startswith("0x")


def build_expectation_predicate(statement: Statement) -> RecordPredicate:
    """A payment is expected on `statement` unless it clearly used another rail."""
    currencies = {row.currency for row in statement.rows} - {None}
    has_test_rows = any(row.test for row in statement.rows)
    other_provider = {"stripe": "paypal", "paypal": "stripe"}.get(statement.rail)

    def is_expected(record: PaymentRecord) -> bool:
        currency = get_currency(get_section(record, "amount"))
        if (record.get("test") and not has_test_rows) or (is_refund(record) and not statement.lists_refunds):
            return False
        if statement.rail == "chain":
            is_same_chain = statement.chain is None or get_record_chain(record) in (None, statement.chain)
            return is_same_chain and is_on_chain(record) and currency in (None, *currencies)
        if currency not in currencies and is_on_chain(record):  # A card can buy on a chain, in its own currency.
            return False
        if other_provider:
            names = f"{get_service_name(record)} {get_section(record, 'context').get('tool_name')}"
            return other_provider not in names.lower()
        return not record.get("collected")  # Revenue reaches the bank as aggregated payouts, net of fees.

    return is_expected
