"""The file names and row format that a bundle's writer and verifier share."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Final

from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import EXACT, ZERO, format_decimal
from owl_ledger.model.query import Sum
from owl_ledger.model.record import get_bucket, get_currency, get_money, get_section, get_service_name

STATEMENT, ROWS, CLOSING, PROOFS, CHECKPOINT = FILE_NAMES = (
    "statement.html",
    "rows.jsonl",
    "closing.json",
    "proofs.jsonl",
    "checkpoint.txt",
)
_RECORD_KEYS: Final = ("payee", "status", "tx_hash", "confirmation_id", "reference", "memo", "adjustment")


def build_row(record: Mapping[str, Any]) -> JsonObject:
    """Return the fields of a payment that need no time zone and hold no prompt."""
    amount, context = get_section(record, "amount"), get_section(record, "context")
    money = get_money(amount)
    return {
        "id": record.get("id"),
        "timestamp": record.get("timestamp"),
        "service": get_service_name(record),
        "amount": format_decimal(money.value) if money else None,
        "currency": get_currency(amount),
        "bucket": get_bucket(record),
        **{key: record.get(key) for key in _RECORD_KEYS},
        "agent": context.get("agent"),
        "tags": context.get("tags"),
    }


def sum_rows(rows: Iterable[JsonObject]) -> list[Sum]:
    """Sum by day, bucket and currency."""
    totals: dict[tuple[str, str, str], tuple[Decimal, int, int]] = {}
    for row in rows:
        key = row["date"], row["bucket"], row["currency"] or ""
        amount, count, unpriced_count = totals.get(key, (ZERO, 0, 0))
        totals[key] = EXACT.add(amount, Decimal(row["amount"] or 0)), count + 1, unpriced_count + (not row["amount"])
    return [Sum("", bucket, currency, *values, 0, day) for (day, bucket, currency), values in totals.items()]
