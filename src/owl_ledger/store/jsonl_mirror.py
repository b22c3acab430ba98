"""Append payment entries to their mirror, `data/transactions.jsonl`.

Lines are written after their commit, so the file can lag after a crash or a race. The next writer appends the
missing lines. `owl verify` reports any other difference.
"""

import fcntl
import os
from collections.abc import Iterator
from typing import BinaryIO

from owl_ledger.model.errors import VerificationError
from owl_ledger.store.database import Database
from owl_ledger.store.files import open_private
from owl_ledger.store.home import Home
from owl_ledger.store.state import load_state

_APPEND_FLAGS = os.O_RDWR | os.O_APPEND | os.O_CREAT
_SELECT_LINES = (
    "SELECT seq, body FROM entries WHERE seq >= ? AND seq < ? AND kind IN ('payment', 'amendment') ORDER BY seq"
)


def iterate_lines(db: Database, first_seq: int = 0, end_seq: int = 1 << 62) -> Iterator[bytes]:
    for _, body in db.iterate_rows(_SELECT_LINES, (first_seq, end_seq)):
        yield body.encode() + b"\n"


def list_numbered_lines(db: Database, first_seq: int, limit: int) -> list[tuple[int, str]]:
    return db.fetch_all(f"{_SELECT_LINES} LIMIT ?", (first_seq, 1 << 62, limit))


def load_synced_length(db: Database) -> int:
    """Return the file length that a signed entry records as synced to disk."""
    return int(load_state(db, "file_synced_bytes").get("file_synced_bytes", 0))


def extend_mirror(home: Home, db: Database, entry_count: int, file_bytes: int, new_lines: bytes) -> bool:
    """Extend the file to `file_bytes`, the first `entry_count` entries, ending in `new_lines`. True if it wrote."""
    try:
        descriptor = open_private(home.transactions, _APPEND_FLAGS)
    except FileNotFoundError:
        home.create_directory("data")
        descriptor = open_private(home.transactions, _APPEND_FLAGS)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        old_length = length = os.lseek(descriptor, 0, os.SEEK_END)
        if new_lines and length + len(new_lines) == file_bytes:
            length += os.write(descriptor, new_lines)
        if length < file_bytes:
            with open(descriptor, "a+b", closefd=False) as file:
                _append_missing_lines(file, db, entry_count, file_bytes, length)
    finally:
        os.close(descriptor)
    return old_length < file_bytes


def _append_missing_lines(file: BinaryIO, db: Database, entry_count: int, file_bytes: int, current_length: int) -> None:
    if current_length < load_synced_length(db):
        raise VerificationError(f"Its length {current_length} is less than the length that was synced")
    first_seq, offset = entry_count, file_bytes
    newest_first = db.iterate_rows(f"{_SELECT_LINES} DESC", (0, entry_count))
    for first_seq, body in newest_first:  # noqa: B007
        offset -= len(body.encode()) + 1
        if offset <= current_length:
            break
    newest_first.close()
    lines = iterate_lines(db, first_seq, entry_count)
    line = next(lines, b"")
    file.seek(max(offset, 0))
    partial_line = file.read()
    if offset < 0 or not line.startswith(partial_line):
        raise VerificationError("Its last line is not the ledger's")
    file.write(line[len(partial_line) :])
    file.writelines(lines)
