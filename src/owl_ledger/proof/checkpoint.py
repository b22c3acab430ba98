"""Checkpoints (c2sp.org/tlog-checkpoint): a signed note whose lines are the origin, the size and the root."""

from typing import NamedTuple

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.note import Signer, Verifier, decode_base64, encode_base64
from owl_ledger.proof.tree import HASH_BYTES


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes


def sign_checkpoint(signer: Signer, size: int, root: bytes) -> str:
    """The key's name is the origin."""
    return signer.sign_note(f"{signer.verifier.name}\n{size}\n{encode_base64(root)}\n")


def open_checkpoint(note: str, verifier: Verifier) -> Checkpoint:
    lines = verifier.open_note(note)[:-1].split("\n")
    if len(lines) < 3 or not all(lines):
        raise VerificationError(
            "The note is not a checkpoint: expected an origin, a size and a root, one on each line."
        )
    if lines[0] != verifier.name:
        raise VerificationError(f"The checkpoint is of another ledger than {verifier.name}.")
    root = decode_base64(lines[2], "The checkpoint's root")
    if len(root) != HASH_BYTES:
        raise VerificationError(f"The checkpoint's root is not {HASH_BYTES} bytes long.")
    return Checkpoint(lines[0], decode_count(lines[1], "The checkpoint's size"), root)


def decode_count(text: str, field_name: str) -> int:
    """Read a decimal with no sign or leading zero, below 2**63."""
    if not (text.isascii() and text.isdigit() and len(text) < 20 and str(int(text)) == text and int(text) < 1 << 63):
        raise VerificationError(f"{field_name} is not a whole number.")
    return int(text)
