"""A receipt: one payment and its amendments, with everything that a third party needs to verify them.

    owl-ledger/receipt@v1
                                 for the payment, then for each amendment:
    entry THE ENTRY'S TEXT         the leaf's exact bytes
    index N                        its index in the tree
    HASH                           its inclusion proof, as in c2sp.org/tlog-proof

    THE SIGNED CHECKPOINT

    — NAME SIGNATURE

The receipt is itself a signed note: inclusion proofs do not prove completeness, so without the outer
signature anyone could remove an amendment.
"""

from collections.abc import Sequence
from typing import NamedTuple

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.checkpoint import Checkpoint, decode_count, open_checkpoint
from owl_ledger.proof.note import Signer, Verifier, decode_base64, encode_base64
from owl_ledger.proof.tree import check_inclusion, hash_leaf

_HEADER = "owl-ledger/receipt@v1"


class ProvenEntry(NamedTuple):
    position: int
    text: str
    proof: Sequence[bytes]


class Receipt(NamedTuple):
    entries: list[ProvenEntry]
    checkpoint: Checkpoint


def sign_receipt(signer: Signer, entries: Sequence[ProvenEntry], checkpoint_note: str) -> str:
    blocks = [
        "\n".join([f"entry {entry.text}", f"index {entry.position}", *map(encode_base64, entry.proof)])
        for entry in entries
    ]
    return signer.sign_note("\n\n".join([_HEADER, *blocks, checkpoint_note]))


def open_receipt(receipt: str, verifier: Verifier) -> Receipt:
    """Return the proven entries, or raise VerificationError."""
    if not receipt.startswith(_HEADER + "\n\n"):
        raise VerificationError(f"This is not a receipt: its first line is not {_HEADER}.")
    _, *blocks = verifier.open_note(receipt).split("\n\n")
    if len(blocks) < 3:
        raise VerificationError("The receipt lacks its entries or its checkpoint.")
    checkpoint = open_checkpoint("\n\n".join(blocks[-2:]), verifier)
    entries = [_parse_entry(block) for block in blocks[:-2]]
    positions = [entry.position for entry in entries]
    if positions != sorted(set(positions)):
        raise VerificationError("The receipt's entries are repeated or out of order.")
    for position, text, proof in entries:
        check_inclusion(proof, position, hash_leaf(text.encode()), checkpoint.size, checkpoint.root)
    return Receipt(entries, checkpoint)


def _parse_entry(block: str) -> ProvenEntry:
    lines = block.split("\n")
    if len(lines) < 2 or not lines[0].startswith("entry ") or not lines[1].startswith("index "):
        raise VerificationError("A part of the receipt is not an entry followed by its index.")
    return ProvenEntry(
        decode_count(lines[1].removeprefix("index "), "An entry's index"),
        lines[0].removeprefix("entry "),
        [decode_base64(line, "A hash in the receipt") for line in lines[2:]],
    )
