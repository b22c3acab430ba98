"""Close and reopen a month, and supply the entries and inclusion proofs of its audit bundle."""

from functools import cache, partial
from typing import Final, NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.model.errors import InvalidInputError, LedgerError, NotFoundError, VerificationError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json
from owl_ledger.model.local_time import get_month_range, resolve_time_range
from owl_ledger.model.redact import redact_text_prefix
from owl_ledger.store.closed_months import STATE_PREFIX, find_affected_month, load_closed_months
from owl_ledger.store.store import Transaction
lazy from owl_ledger.proof.note import encode_base64
lazy from owl_ledger.proof.tree import prove_inclusion
lazy from owl_ledger.store.inclusion_proofs import load_entry, load_payment_entries
lazy from owl_ledger.store.jsonl_mirror import iterate_lines
lazy from owl_ledger.store.payments import find_by_id
lazy from owl_ledger.store.signing import load_subtree_hash

MAX_BATCH_SIZE: Final = 1000
_MAX_REASON_LENGTH: Final = 500


class StoredEntry(NamedTuple):
    seq: int
    body: str


def require_open_month(transaction: Transaction, timestamp: object) -> None:
    """Raise InvalidInputError if a manual entry or an edit at `timestamp` would change a closed month."""
    if month := find_affected_month(transaction.db, {"timestamp": timestamp}, load_closed_months(transaction.db)):
        raise InvalidInputError(
            f"The month {month} is closed, so nothing was changed. "
            f'To change it, run `owl close {month} --reopen --reason "..."`.'
        )


@operation("owner", name="close_month")
def close_month(context: LedgerContext, month: str, bundle: JsonObject, entry_count: int) -> StoredEntry:
    """Lock `month` with an entry that signs `bundle`, its totals and digests. Return that entry.

    `entry_count` is the ledger's size when the bundle was started. A later line in the month is a conflict.
    """
    time_range = resolve_time_range(*get_month_range(month), context.load_settings().zone)
    with context.open_transaction() as transaction:
        if integrity_error := transaction.get_integrity_error():
            raise VerificationError(f"{integrity_error} The month was not closed. Run `owl verify`.")
        for line in iterate_lines(transaction.db, entry_count):
            if find_affected_month(transaction.db, decode_stored_json(line.decode()), {month: time_range}):
                raise LedgerError(f"A payment of {month} changed while the bundle was written. Run the command again.")
        seq, state = transaction.entry_count, {f"{STATE_PREFIX}:{month}": list(time_range)}
        log_owner_action(transaction, "close_month", state, month=month, bundle=bundle)
        return StoredEntry(*load_entry(transaction.db, seq))


@operation("owner", name="reopen_month")
def reopen_month(context: LedgerContext, month: str, reason: str) -> None:
    get_month_range(month)
    with context.open_transaction() as transaction:
        if month not in load_closed_months(transaction.db):
            raise NotFoundError(f"The month {month} is not closed.")
        reason = redact_text_prefix(reason, _MAX_REASON_LENGTH)
        log_owner_action(transaction, "reopen_month", {f"{STATE_PREFIX}:{month}": None}, month=month, reason=reason)


@operation("viewer", name="payment_entries")
def list_payment_entries(context: LedgerContext, payment_ids: list[str]) -> list[list[StoredEntry]]:
    """Return each payment's entry and amendments."""
    _validate_batch_size(len(payment_ids))
    payments = (find_by_id(context.db, payment_id) for payment_id in payment_ids)
    return [
        list(map(StoredEntry._make, load_payment_entries(context.db, payment.seq))) if payment else []
        for payment in payments
    ]


@operation("viewer", name="inclusion_proofs")
def prove_entries(context: LedgerContext, indexes: list[int], tree_size: int) -> list[list[str]]:
    """Return the inclusion proof of each entry in a signed tree of `tree_size` entries, as base64 hashes."""
    _validate_batch_size(len(indexes))
    read_hash = cache(partial(load_subtree_hash, context.db))
    return [list(map(encode_base64, prove_inclusion(index, tree_size, read_hash))) for index in indexes]


def _validate_batch_size(size: int) -> None:
    if size > MAX_BATCH_SIZE:
        raise InvalidInputError(f"A batch has at most {MAX_BATCH_SIZE} items, not {size}.")
