"""Payments in date order, with the fields that every accounting export needs."""

from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import iterate_payments, load_time_zone
from owl_ledger.model.local_time import to_local_date
from owl_ledger.model.money import EXACT
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import (
    Bucket,
    PaymentRecord,
    get_bucket,
    get_currency,
    get_money,
    get_section,
    to_stored_text,
)
from owl_ledger.reports.conversion import ExchangeRate, RateTable


class ExportRow(NamedTuple):
    record: PaymentRecord
    day: date | None  # In the ledger's time zone.
    bucket: Bucket
    amount: Decimal | None  # Negative for a refund.
    currency: str
    rate: ExchangeRate | None

    @property
    def converted_amount(self) -> Decimal | None:
        """Not rounded, so that the rows add up to the converted total."""
        return None if self.amount is None or self.rate is None else EXACT.multiply(self.amount, self.rate.value)

    @property
    def rate_date(self) -> str:
        return (self.rate.rate_date or str(self.day or "")) if self.rate else ""

    def get_text(self, key: str) -> str:
        return to_stored_text(self.record.get(key))

    def get_context_text(self, key: str) -> str:
        return to_stored_text(get_section(self.record, "context").get(key))

    def format_tags(self) -> str:
        tags = get_section(self.record, "context").get("tags")
        return ", ".join(f"{key}={value}" for key, value in tags.items()) if isinstance(tags, dict) else ""


def iterate_export_rows(context: LedgerContext, query: PaymentQuery, rates: RateTable | None) -> Iterator[ExportRow]:
    zone = load_time_zone(context)
    for record in iterate_payments(context, query, oldest_first=True):
        section, bucket, day = (
            get_section(record, "amount"),
            get_bucket(record),
            to_local_date(record.get("timestamp"), zone),
        )
        money = get_money(section)
        amount = money and (money.value.copy_negate() if bucket == "refund" and money.value else money.value)
        rate = rates.find_rate(money.currency, str(day or "")) if rates and money else None
        yield ExportRow(record, day, bucket, amount, get_currency(section) or "", rate)
