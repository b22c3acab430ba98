"""Closed months: their time ranges, and the `adjustment` flag on payment lines that are appended to one."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from owl_ledger.model.local_time import TimeRange, is_date_only, to_index_timestamp
from owl_ledger.store.database import Database
from owl_ledger.store.payments import find_by_id
from owl_ledger.store.state import load_state_by_prefix

STATE_PREFIX: Final = "closed"
# An amendment without any of these keys changes no total.
_TOTAL_KEYS: Final = frozenset(("status", "corrected_amount", "corrected_timestamp", "kind", "test", "collected"))


def load_closed_months(db: Database) -> dict[str, TimeRange]:
    """Return each closed month's range, as resolved in the ledger's time zone when it was closed."""
    return {month: TimeRange(*bounds) for month, bounds in load_state_by_prefix(db, STATE_PREFIX).items()}


def is_in_range(timestamp: object, time_range: TimeRange) -> bool:
    start, end = time_range[2:] if is_date_only(timestamp) else time_range[:2]
    return start <= (to_index_timestamp(timestamp) or "") < end


def find_affected_month(db: Database, line: Mapping[str, Any], months: Mapping[str, TimeRange]) -> str | None:
    """Return the month in `months` that a payment is dated in, or that an amendment's payment is or will be."""
    if "amends" in line:
        stored = find_by_id(db, line["amends"])
        timestamps = [stored and stored.record.get("timestamp"), line.get("corrected_timestamp")]
    else:
        timestamps = [line.get("timestamp")]
    return next((month for month, bounds in months.items() for at in timestamps if is_in_range(at, bounds)), None)


def flag_adjustments(db: Database, lines: Sequence[Any]) -> set[int]:
    """Set `adjustment` on each line that changes the totals of a closed month, and return their indexes."""
    months, flagged = load_closed_months(db), set()
    for index, line in enumerate(lines if months else ()):
        changes_totals = "amends" not in line or not _TOTAL_KEYS.isdisjoint(line)
        if changes_totals and (month := find_affected_month(db, line, months)):
            line["adjustment"] = month
            flagged.add(index)
    return flagged
