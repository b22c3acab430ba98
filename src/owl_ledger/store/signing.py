"""Signing keys, the stored Merkle tree and its signed checkpoint.

An append stores only its leaf hash. The tree is extended when the next checkpoint is signed, and only from a valid
checkpoint, so a new signature never covers earlier corruption.
"""

import os
from binascii import a2b_base64
from typing import Final

from owl_ledger.model.errors import UnavailableError, VerificationError
from owl_ledger.proof.checkpoint import open_checkpoint, sign_checkpoint
from owl_ledger.proof.note import Signer, encode_base64
from owl_ledger.proof.tree import Frontier, hash_leaf, list_subtrees
from owl_ledger.store.database import Database
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home
from owl_ledger.store.rows import UNSIGNED_KINDS

# Lower subtrees are rehashed from at most 8 leaves, which saves seven eighths of the rows.
LOWEST_STORED_LEVEL: Final = 4
_SELECT_LEAVES: Final = "SELECT leaf FROM entries WHERE seq >= ? AND seq < ? ORDER BY seq"
_SELECT_SIGNED_KIND: Final = (
    f"SELECT seq, kind FROM entries WHERE seq >= ? AND seq < ? AND kind NOT IN {tuple(sorted(UNSIGNED_KINDS))} LIMIT 1"
)


def load_subtree_hash(db: Database, level: int, position: int) -> bytes:
    if level >= LOWEST_STORED_LEVEL:
        for (node_hash,) in db.fetch_all("SELECT hash FROM nodes WHERE level = ? AND position = ?", (level, position)):
            return bytes(node_hash)
    else:
        leaf_range = (position << level, (position + 1) << level)
        leaves = db.fetch_all(_SELECT_LEAVES, leaf_range)
        if len(leaves) == 1 << level and all(isinstance(leaf, bytes) for (leaf,) in leaves):
            frontier = Frontier()
            for (leaf,) in leaves:
                frontier.append(leaf)
            return frontier.compute_root()
    raise VerificationError(
        f"The tree's hashes for entries {position << level} to {((position + 1) << level) - 1} are missing."
    )


def _load_frontier(db: Database, size: int) -> Frontier:
    """Load the frontier in two statements: this runs under the write lock after another process has signed."""
    stored_count = size >> LOWEST_STORED_LEVEL << LOWEST_STORED_LEVEL
    node_keys = [number for subtree in list_subtrees(stored_count) for number in subtree]
    nodes = ", ".join(["(SELECT hash FROM nodes WHERE level = ? AND position = ?)"] * stored_count.bit_count())
    hashes = db.fetch_all(f"SELECT {nodes}", node_keys)[0] if stored_count else ()
    leaves = [leaf for (leaf,) in db.fetch_all(_SELECT_LEAVES, (stored_count, size))]
    if len(leaves) != size - stored_count or not all(isinstance(value, bytes) for value in (*hashes, *leaves)):
        raise VerificationError(f"Some of the tree's hashes for the first {size} entries are missing.")
    frontier = Frontier(stored_count, hashes)
    for leaf in leaves:
        frontier.append(leaf)
    return frontier


def load_signer(home: Home) -> Signer:
    """The key file is two lines: the ledger's name, and the Ed25519 seed in base64."""
    try:
        with open(home.signing_key, encoding="utf-8") as file:
            name, seed = file.read().split()
        return Signer(name, a2b_base64(seed, strict_mode=True))
    except (OSError, ValueError) as error:
        raise VerificationError(f"The signing key {home.signing_key} can't be read: {error}.") from None


def create_key(home: Home) -> Signer:
    """Return the key for a new ledger. An existing key file is reused, since servers on one database share it."""
    try:
        if not os.path.exists(home.signing_key):
            home.create_directory()
            seed = encode_base64(os.urandom(32))
            write_atomically(home.signing_key, f"owl-ledger/{os.urandom(8).hex()}\n{seed}\n".encode())
        signer = load_signer(home)
        write_atomically(home.public_key, f"{signer.verifier}\n".encode())
    except OSError as error:
        raise UnavailableError(f"The signing key can't be written in {home.path}: {error.strerror}.") from None
    return signer


class CheckpointSigner:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._signer: Signer | None = None
        self._cached: tuple[str, Frontier] | None = None  # The last verified note and its frontier.

    @property
    def signer(self) -> Signer:
        if self._signer is None:
            self._signer = load_signer(self._home)
        return self._signer

    def verify_checkpoint(self, db: Database, note: str, entry_count: int) -> Frontier:
        """Return the frontier that `note` signs. Raise VerificationError unless `entry_count` entries extend it."""
        if self._cached is None or self._cached[0] != note:
            checkpoint = open_checkpoint(note, self.signer.verifier)
            frontier = _load_frontier(db, checkpoint.size)
            if frontier.compute_root() != checkpoint.root:
                raise VerificationError(f"The first {checkpoint.size} entries don't match their checkpoint.")
            self._cached = (note, frontier)
        frontier = self._cached[1]
        if entry_count < frontier.size:
            raise VerificationError(
                f"The ledger has {entry_count} entries, but its checkpoint was signed at {frontier.size}."
            )
        return frontier

    def verify_unsigned_entries(self, db: Database, signed_size: int, entry_count: int) -> None:
        """Raise VerificationError if an entry of a kind that is always signed follows the checkpoint."""
        for seq, kind in (
            db.fetch_all(_SELECT_SIGNED_KIND, (signed_size, entry_count)) if entry_count > signed_size else ()
        ):
            raise VerificationError(f"Entry {seq} ({kind}) lies past the checkpoint, and should have been signed.")

    def sign_entries(self, db: Database, signed_frontier: Frontier, first_own_seq: int) -> str:
        """Extend `signed_frontier` over all entries and sign it. Entries before `first_own_seq` are validated."""
        frontier, nodes = signed_frontier.copy(), []
        for seq, kind, body, leaf in db.iterate_rows(
            "SELECT seq, kind, CASE WHEN seq < ? THEN body END, leaf FROM entries WHERE seq >= ? ORDER BY seq",
            (first_own_seq, signed_frontier.size),
        ):
            if seq != frontier.size:
                raise VerificationError(f"Entry {frontier.size} is missing.")
            if seq < first_own_seq and not _is_valid_unsigned_entry(kind, body, leaf):
                raise VerificationError(f"Entry {seq} was changed, or should have been signed when it was written.")
            nodes += [node for node in frontier.append(leaf) if node[0] >= LOWEST_STORED_LEVEL]
        if nodes:
            db.execute_many("INSERT INTO nodes VALUES (?, ?, ?) ON CONFLICT DO NOTHING", nodes)
        note = sign_checkpoint(self.signer, frontier.size, frontier.compute_root())
        self._cached = (note, frontier)
        return note


def _is_valid_unsigned_entry(kind: str, body: object, leaf: bytes) -> bool:
    return (
        kind in UNSIGNED_KINDS
        and isinstance(body, str)
        and body.startswith(f'{{"entry":"{kind}"')
        and hash_leaf(body.encode()) == leaf
    )
