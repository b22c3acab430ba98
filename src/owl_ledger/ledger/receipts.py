"""Exports for third-party verification: the public key, checkpoints and payment receipts."""

import os
from functools import reduce
from typing import NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.model.errors import InvalidInputError, NotFoundError, VerificationError
from owl_ledger.model.json_codec import decode_json, encode_json
from owl_ledger.model.record import PaymentRecord, apply_amendment
from owl_ledger.proof.note import Verifier
from owl_ledger.proof.receipt import open_receipt, sign_receipt
from owl_ledger.store import payments
from owl_ledger.store.anchors import ANCHOR, count_permanent_entries, is_last_entry_anchor
from owl_ledger.store.audit.target import load_verifier
from owl_ledger.store.files import fsync_path
from owl_ledger.store.inclusion_proofs import prove_payment
from owl_ledger.store.rows import get_entry_kind, to_index_key


class ProvenPayment(NamedTuple):
    payment: PaymentRecord  # With its amendments applied.
    amendments: list[PaymentRecord]
    entry: int
    origin: str
    size: int


@operation("agent", name="public_key")
def load_public_key(context: LedgerContext) -> str:
    if not os.path.exists(context.home.public_key):
        context.db.get_schema_version()  # Opening the store creates the key.
    return str(load_verifier(context.home))


@operation("viewer", name="checkpoint", is_slow=True)
def create_checkpoint(context: LedgerContext) -> str:
    """Return a signed note over all entries."""
    # The full count runs before the write lock is taken, so that payments do not wait for it.
    permanent_count, counted_size = (0, 0) if is_last_entry_anchor(context.db) else count_permanent_entries(context.db)
    with context.open_transaction() as txn:
        if integrity_error := txn.get_integrity_error():
            raise VerificationError(f"{integrity_error} No checkpoint was signed. Run `owl verify`.")
        if not is_last_entry_anchor(txn.db):
            permanent_count += count_permanent_entries(txn.db, counted_size)[0]
            txn.append({"entry": ANCHOR, "timestamp": txn.timestamp, "lasting": permanent_count})
        if not txn.sign_checkpoint():
            raise VerificationError("The ledger fails its check, so no checkpoint was signed. Run `owl verify`.")
    return txn.head.checkpoint


@operation("agent", name="receipt")
def create_receipt(context: LedgerContext, payment_id: str) -> str:
    """Return a payment and its amendments, with inclusion proofs under the latest checkpoint."""
    db = context.db
    db.begin_read()
    try:
        stored = payments.find_by_id(db, payment_id)
        if stored is None or context.visible_token not in (None, stored.record.get("token")):
            raise NotFoundError(f"No payment has the id {payment_id[:80]!r}.")
        signer = context.store.checkpoint_signer.signer
        text = sign_receipt(signer, *prove_payment(db, stored.seq, signer.verifier))
        if encode_json(verify_receipt(text, str(signer.verifier)).payment) != encode_json(stored.record):
            raise VerificationError("The table payments doesn't agree with the entries.")
    except (VerificationError, ValueError) as error:
        raise VerificationError(f"No receipt can be given for {payment_id[:80]!r}. {error} Run `owl verify`.") from None
    finally:
        db.rollback()
    # The checkpoint's commit may be unsynced; losing it in a power failure would look like a rollback.
    if db.is_local and os.path.exists(wal_path := f"{context.home.database}-wal"):
        fsync_path(wal_path)
    return text


def verify_receipt(text: str, key: str) -> ProvenPayment:
    """Return the payment that the receipt `text` proves, or raise VerificationError. No ledger is needed."""
    entries, checkpoint = open_receipt(text, Verifier.parse(key))
    try:
        payment, *amendments = (decode_json(entry.text) for entry in entries)
        if get_entry_kind(payment) == "payment" and all(
            to_index_key(amendment["amends"]) == to_index_key(payment["id"]) for amendment in amendments
        ):
            return ProvenPayment(
                reduce(apply_amendment, amendments, payment),
                amendments,
                entries[0].position,
                checkpoint.origin,
                checkpoint.size,
            )
    except AttributeError, InvalidInputError, KeyError, TypeError:
        pass
    raise VerificationError("The receipt's entries are not one payment and its amendments.")
