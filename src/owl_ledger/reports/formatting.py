"""Amount, status and time labels that commands, statements and pages share."""

from collections.abc import Mapping
from datetime import tzinfo
from typing import Any, Final

from owl_ledger.model.leg_summary import format_payee as format_payee
from owl_ledger.model.local_time import is_date_only
from owl_ledger.model.money import format_amount
from owl_ledger.model.record import get_bucket, get_currency, get_section
from owl_ledger.model.timestamps import parse_datetime

BUCKET_LABELS: Final = {
    "spent": "Spent",
    "unverified": "Unverified",
    "unknown": "Outcome unknown",
    "collected": "Collected",
    "test": "Test",
    "swap": "Swapped",
    "refund": "Refunded",
    "none": "Not paid",
}
VIOLATION_LABELS: Final = {
    "duplicate": "Duplicate payment",
    "running": "Duplicate of a running call",
    "unknown": "Retry that may pay twice",
    "running_elsewhere": "Running in another session",
    "unknown_elsewhere": "Retry that may pay twice",
    "similar": "Same payee and amount",
    "same_reference": "Invoice or order already paid",
    "replay": "Possible replay of a job",
    "similar_rejected": "Like a call you rejected",
    "budget": "Over budget",
    "uncovered": "No budget for this currency",
    "unpriced": "Price not known",
    "large": "Large payment",
    "new_payee": "New payee",
    "unlisted_payee": "Payee not on your list",
    "refused_payee": "Refused payee",
    "rate": "Rate limit",
    "frozen": "Payments frozen",
    "rejected": "You rejected it",
    "owner_only": "Only you may do this",
    "ledger": "Ledger fault",
}


def format_record_amount(record: Mapping[str, Any]) -> str:
    amount = get_section(record, "amount")
    value, currency = amount.get("value"), get_currency(amount)
    if value is None:
        return f"? {currency}" if currency else "?"
    return f"{format_amount(value, currency)} {currency or '(no currency)'}"


def format_status(record: Mapping[str, Any]) -> str:
    """Return the status label, with the bucket where that excludes the payment from the spent total."""
    status, bucket = str(record.get("status")), get_bucket(record)
    if bucket == "none":
        status = "not paid" if record.get("resolved") else "rejected"
    elif status == "failed":
        status = "paid, then failed"
    notes = [bucket] * (bucket in ("test", "collected", "swap", "refund")) + ["adjustment"] * bool(
        record.get("adjustment")
    )
    return f"{status} ({', '.join(notes)})" if notes else status


def format_local_time(timestamp: object, zone: tzinfo | None) -> str:
    """Format to the minute in `zone`, or the system's if None. A date, or invalid text, is returned as stored."""
    parsed = parse_datetime(timestamp)
    has_time = parsed and 1 < parsed.year < 9999 and not is_date_only(timestamp)
    return f"{parsed.astimezone(zone):%Y-%m-%d %H:%M}" if parsed and has_time else str(timestamp)
