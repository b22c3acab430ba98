"""Prove that a payment's entries are in the tree."""

from functools import partial

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.checkpoint import open_checkpoint
from owl_ledger.proof.note import Verifier
from owl_ledger.proof.receipt import ProvenEntry
from owl_ledger.proof.tree import prove_inclusion
from owl_ledger.store.database import Database
from owl_ledger.store.payments import load_amendment_entries
from owl_ledger.store.signing import load_subtree_hash


def load_entry(db: Database, seq: int) -> tuple[int, str]:
    for (body,) in db.fetch_all("SELECT body FROM entries WHERE seq = ?", (seq,)):
        return seq, body
    raise VerificationError(f"Entry {seq} is missing.")


def load_payment_entries(db: Database, payment_seq: int) -> list[tuple[int, str]]:
    """Return the seq and body of a payment's entry, then of each amendment."""
    return [load_entry(db, payment_seq), *load_amendment_entries(db, payment_seq)]


def prove_payment(db: Database, payment_seq: int, verifier: Verifier) -> tuple[list[ProvenEntry], str]:
    """Return the payment's entry and amendments with their inclusion proofs, and the checkpoint note."""
    note = "".join(note for (note,) in db.fetch_all("SELECT CAST(checkpoint AS TEXT) FROM head"))
    size, read_hash = open_checkpoint(note, verifier).size, partial(load_subtree_hash, db)
    rows = load_payment_entries(db, payment_seq)
    return [ProvenEntry(seq, body, prove_inclusion(seq, size, read_hash)) for seq, body in rows], note
