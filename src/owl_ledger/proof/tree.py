"""The Merkle tree of RFC 6962, section 2.1: hashes, appending, and a checker beside each prover.

A leaf is SHA-256(0x00, bytes) and a node is SHA-256(0x01, left, right). Only complete subtrees are
stored: `(level, index)` covers leaves `index << level` up to `(index + 1) << level`, and never changes.
Appending and each proof cost O(log n).
"""

from collections.abc import Callable, Sequence
from hashlib import sha256

from owl_ledger.model.errors import VerificationError

HASH_BYTES = 32

# The hash of the complete subtree at (level, index).
type SubtreeReader = Callable[[int, int], bytes]


def hash_leaf(data: bytes) -> bytes:
    return sha256(b"\0" + data).digest()


def hash_node(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def list_subtrees(size: int) -> list[tuple[int, int]]:
    """Return the (level, index) of the complete subtrees that cover the first `size` leaves, largest first."""
    return [(level, (size >> level) - 1) for level in reversed(range(size.bit_length())) if size >> level & 1]


def _fold_hashes(hashes: Sequence[bytes]) -> bytes:
    if not hashes:
        return sha256().digest()
    folded = hashes[-1]
    for left in hashes[-2::-1]:
        folded = hash_node(left, folded)
    return folded


class Frontier:
    """The hashes of `list_subtrees(size)`, which suffice to extend the tree and compute its root."""

    __slots__ = ("_hashes", "size")

    def __init__(self, size: int = 0, hashes: Sequence[bytes] = ()) -> None:
        if len(hashes) != size.bit_count():
            raise VerificationError(f"A tree of {size} entries has {size.bit_count()} top hashes, not {len(hashes)}.")
        self.size = size
        self._hashes = list(hashes)

    def append(self, leaf: bytes) -> list[tuple[int, int, bytes]]:
        """Add a leaf's hash. Return the (level, index, hash) of each inner node that it completed, lowest first."""
        completed = []
        level, index, top = 0, self.size, leaf
        while index & 1:
            level, index, top = level + 1, index >> 1, hash_node(self._hashes.pop(), top)
            completed.append((level, index, top))
        self._hashes.append(top)
        self.size += 1
        return completed

    def extend(self, leaves: Sequence[bytes]) -> list[tuple[int, int, list[bytes]]]:
        """Add leaves' hashes. Return the level, first index and hashes of the completed inner nodes, lowest first."""
        completed, tops = [], []
        level, index, hashes = 0, self.size, list(leaves)
        while hashes:
            if index & 1:
                index, hashes = index - 1, [self._hashes.pop(), *hashes]
            if len(hashes) & 1:
                tops.append(hashes[-1])
            level, index, hashes = level + 1, index >> 1, list(map(hash_node, hashes[:-1:2], hashes[1::2], strict=True))
            if hashes:
                completed.append((level, index, hashes))
        self._hashes += reversed(tops)
        self.size += len(leaves)
        return completed

    def compute_root(self) -> bytes:
        return _fold_hashes(self._hashes)

    def copy(self) -> Frontier:
        return Frontier(self.size, self._hashes)


def compute_root(size: int, read: SubtreeReader) -> bytes:
    """Return the root that the tree had with `size` leaves."""
    return _hash_range(0, size, read)


def _hash_range(start: int, end: int, read: SubtreeReader) -> bytes:
    # Every span in a proof starts at a multiple of its largest subtree.
    return _fold_hashes([read(level, (start >> level) + index) for level, index in list_subtrees(end - start)])


def _list_sibling_ranges(leaf: int, size: int) -> list[tuple[int, int]]:
    """Return the leaf ranges of the siblings on the path from `leaf` to the root."""
    start, end, siblings = 0, size, []
    while end - start > 1:
        middle = start + (1 << (end - start - 1).bit_length() - 1)
        if leaf < middle:
            siblings.append((middle, end))
            end = middle
        else:
            siblings.append((start, middle))
            start = middle
    return siblings[::-1]


def _list_inclusion_ranges(index: int, size: int) -> list[tuple[int, int]]:
    if not 0 <= index < size:
        raise VerificationError(f"A tree of {size} entries has no entry {index}.")
    return _list_sibling_ranges(index, size)


def _validate_proof_length(proof: Sequence[bytes], count: int, *others: bytes) -> None:
    if len(proof) != count:
        raise VerificationError(f"The proof has {len(proof)} hashes where {count} are needed.")
    if any(len(value) != HASH_BYTES for value in (*proof, *others)):
        raise VerificationError(f"A hash in the proof is not {HASH_BYTES} bytes long.")


def prove_inclusion(index: int, size: int, read: SubtreeReader) -> list[bytes]:
    return [_hash_range(start, end, read) for start, end in _list_inclusion_ranges(index, size)]


def check_inclusion(proof: Sequence[bytes], index: int, leaf: bytes, size: int, root: bytes) -> None:
    """Raise VerificationError unless `leaf` is at `index`. Take `size` from the signed note: no proof fixes it."""
    spans = _list_inclusion_ranges(index, size)
    _validate_proof_length(proof, len(spans), leaf, root)
    folded = leaf
    for (start, _), sibling in zip(spans, proof, strict=True):
        folded = hash_node(sibling, folded) if start < index else hash_node(folded, sibling)
    if folded != root:
        raise VerificationError(f"Entry {index} and its proof don't lead to the signed root.")
