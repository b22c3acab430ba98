"""Spend Ledger's hash chain: each line's `prev_hash` is the digest of the previous line, without its newline."""

from hashlib import sha256
from typing import Final

GENESIS_HASH: Final = "sha256:genesis"


def hash_line(line: bytes) -> str:
    return f"sha256:{sha256(line).hexdigest()}"
