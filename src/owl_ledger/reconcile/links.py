"""Matches that the owner states with --link. Applied links are stored, so later runs repeat them."""

from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from typing import Final, NamedTuple

from owl_ledger.model.errors import UsageError
from owl_ledger.model.money import ZERO, format_decimal
from owl_ledger.reconcile.model import StatementRow
from owl_ledger.store import payments
from owl_ledger.store.database import Database
from owl_ledger.store.payments import StoredPayment
from owl_ledger.store.state import load_state_by_prefix

NEW_PAYMENT: Final = "new"
_STATE_PREFIX: Final = "statement_link"


class RowLink(NamedTuple):
    row: StatementRow
    payment: StoredPayment | None  # None: the row is a payment that the ledger lacks.
    state_key: str = ""  # Empty if the link is already stored.


def resolve_links(
    db: Database, rows: Sequence[StatementRow], requested: Sequence[tuple[str, str]]
) -> tuple[list[StatementRow], list[RowLink]]:
    """Return the unlinked rows and the links. `requested` maps a line or a reference to an id or NEW_PAYMENT."""
    stored_ids, requested_ids = load_state_by_prefix(db, _STATE_PREFIX), dict(requested)
    if not stored_ids and not requested:
        return list(rows), []
    payment_ids = [payment_id for _, payment_id in requested if payment_id != NEW_PAYMENT]
    if len(requested_ids) < len(requested) or len(set(payment_ids)) < len(payment_ids):
        raise UsageError("--link names a row or a payment twice. A link is one row and one payment.")
    unlinked, links, linked_ids = [], [], set(payment_ids)
    occurrences: Counter[str] = Counter()
    for row in rows:
        content = f"{row.day}|{format_decimal(row.amount or ZERO)}|{row.currency}|{row.direction}|{row.description}"
        occurrences[content] += 1
        digest = sha256(f"{content}|{occurrences[content]}".encode(errors="replace")).hexdigest()[:32]
        row_name = str(row.line) if row.line else next(iter(row.references), "")
        payment_id = requested_ids.pop(row_name, None)
        if payment_id == NEW_PAYMENT:
            links.append(RowLink(row._replace(exclusion_reason=""), None))
        elif payment_id is not None:
            payment = payments.find_by_id(db, payment_id)
            if payment is None:
                raise UsageError(f"--link {row_name}={payment_id[:80]}: no payment has this id.")
            links.append(RowLink(row, payment, f"{_STATE_PREFIX}:{digest}"))
        elif (stored_id := stored_ids.get(digest)) and stored_id not in linked_ids:
            linked_ids.add(stored_id)
            links.append(RowLink(row, payments.find_by_id(db, stored_id)))
        else:
            unlinked.append(row)
    if requested_ids:
        raise UsageError(f"--link {next(iter(requested_ids))[:80]}: the statement has no such row that can be linked.")
    return unlinked, links
