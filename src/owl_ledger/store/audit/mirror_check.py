"""Check the hash chain of payment lines, the `head` row and the JSONL mirror."""

import io
import os
from collections.abc import Iterator
from itertools import accumulate
from typing import BinaryIO

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, decode_call_json
from owl_ledger.proof.hash_chain import GENESIS_HASH, hash_line
from owl_ledger.store.audit.problems import Problem, find_first_difference
from owl_ledger.store.database import Database
from owl_ledger.store.jsonl_mirror import load_synced_length


def get_file_size(path: str) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def open_mirror(path: str) -> BinaryIO:
    """Open `path`. A missing file reads as empty."""
    return open(path, "rb") if os.path.isfile(path) else io.BytesIO()


class MirrorCheck:
    """Pass the lines in order to `check_lines`, then call `iterate_problems`.

    Writers append after they commit. Reading `length_before` before the database snapshot, and opening the file
    after it, makes both length comparisons race-free.
    """

    def __init__(self, file: BinaryIO | None, length_before: int) -> None:
        self._count = 0
        self.first_invalid_line: int | None = None  # Zero-based.
        self._file, self._length_before = file, length_before
        self._bytes = 0
        self._prev_hash = GENESIS_HASH
        self._chain_problem: Problem | None = None
        self._first_mismatch: tuple[int, int] | None = None  # Line index and seq.
        self._truncated_length: int | None = None  # Set if the file is a proper prefix of the expected content.

    def check_lines(self, seqs: list[int], lines: list[bytes]) -> None:
        *prev_hashes, self._prev_hash = self._prev_hash, *map(hash_line, lines)
        offsets = list(map(bytes.find, lines, map(str.encode, prev_hashes), strict=True))
        if -1 in offsets and self._chain_problem is None:
            index = offsets.index(-1)
            message = f"Entry {seqs[index]} doesn't carry the hash of the payment line before it."
            self._chain_problem, self.first_invalid_line = Problem("entries", message, seqs[index]), self._count + index
        expected_bytes = b"\n".join([*lines, b""])
        if self._file and (actual_bytes := self._file.read(len(expected_bytes))) != expected_bytes:
            line_ends = accumulate(len(line) + 1 for line in lines)
            index = next(index for index, end in enumerate(line_ends) if actual_bytes[:end] != expected_bytes[:end])
            self._first_mismatch, self._file = (self._count + index, seqs[index]), None
            if expected_bytes.startswith(actual_bytes):
                self._truncated_length = self._bytes + len(actual_bytes)
        self._bytes += len(expected_bytes)
        self._count += len(lines)

    def iterate_problems(self, db: Database) -> Iterator[Problem]:
        if self._chain_problem:
            yield self._chain_problem
        heads = db.fetch_all("SELECT id, checkpoint, file_bytes, next_prev_hash FROM head")
        yield from find_first_difference(
            db, "head", heads, [(1, row[1], self._bytes, self._prev_hash) for row in heads]
        )
        if self._first_mismatch and (self._truncated_length is None or self._truncated_length < load_synced_length(db)):
            self.first_invalid_line, seq = self._first_mismatch
            line = f"line {self.first_invalid_line + 1} (entry {seq})"
            cause = (
                f"differs from the ledger at {line}"
                if self._truncated_length is None
                else f"was cut: it ends before {line}"
            )
            yield Problem("file", f"data/transactions.jsonl {cause}.", seq, repairable=True)
        elif self._file and self._length_before > self._bytes:
            self.first_invalid_line = self._count
            message = (
                f"From line {self._count + 1} on, data/transactions.jsonl has lines that the ledger lacks: "
                "they were added to the file, or an older ledger.db was put back."
            )
            yield Problem("file", message, repairable=True)


def scan_hash_chain(path: str) -> tuple[int | None, int]:
    """Return the index of the first line with a wrong `prev_hash`, and the payment count, as Spend Ledger does."""
    broken_at, payment_count, prev_hash = None, 0, GENESIS_HASH
    with open_mirror(path) as file:
        for index, line in enumerate(filter(bytes.strip, file)):
            record = _parse_record(line)
            if broken_at is None and record.get("prev_hash") != prev_hash:
                broken_at = index
            prev_hash = hash_line(line.removesuffix(b"\n"))
            payment_count += "amends" not in record
    return broken_at, payment_count


def _parse_record(line: bytes) -> JsonObject:
    try:
        record = decode_call_json(line)
    except InvalidInputError:
        return {}
    return record if isinstance(record, dict) else {}
