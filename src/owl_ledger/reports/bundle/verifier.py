"""Verify a bundle against a public key, without a ledger."""

import zlib
from collections.abc import Iterator
from decimal import Decimal
from functools import partial, reduce
from hashlib import file_digest
from typing import Final, NamedTuple
from zipfile import BadZipFile, ZipFile

from owl_ledger.model.errors import InvalidInputError, VerificationError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json, encode_json
from owl_ledger.model.local_time import TimeRange
from owl_ledger.model.record import apply_amendment
from owl_ledger.proof.checkpoint import Checkpoint, open_checkpoint
from owl_ledger.proof.note import Verifier, decode_base64
from owl_ledger.proof.tree import check_inclusion, hash_leaf
from owl_ledger.reports.bundle.rows import CHECKPOINT, CLOSING, FILE_NAMES, PROOFS, ROWS, STATEMENT, build_row, sum_rows
from owl_ledger.reports.conversion import recompute_total
from owl_ledger.reports.spending import compute_totals
from owl_ledger.store.audit.problems import CORRUPTION_ERRORS
from owl_ledger.store.closed_months import STATE_PREFIX, is_in_range

MAX_LINE_BYTES: Final = 64 << 20


class VerifiedBundle(NamedTuple):
    month: str
    closed_at: str
    time_zone: str
    totals: JsonObject
    origin: str
    undisclosed_count: int  # Rows with an entry that the bundle has only as a hash.

    def describe_limitations(self) -> list[str]:
        limitations = [
            "that the ledger has no other payment in this month, or that every real payment reached the ledger",
            "that no adjustment or reopening followed: the ledger's owner can run `owl verify --checkpoint`",
            "that the exchange rates are right, or that the key is the owner's",
        ]
        if self.undisclosed_count:
            limitations.append(
                f"that {self.undisclosed_count} rows agree with their original entries, which hold prompts and are "
                "included only as hashes (`owl close --with-prompts` includes them); the closing entry signs these rows"
            )
        return limitations


def verify_bundle(path: str, key: str) -> VerifiedBundle:
    """Return what the bundle at `path` proves. Raise VerificationError with the first failed check."""
    verifier = Verifier.parse(key)
    try:
        with ZipFile(path) as bundle:
            if sorted(names := bundle.namelist()) != sorted(FILE_NAMES):
                raise VerificationError(f"It has the files {', '.join(names)[:300]}, not {', '.join(FILE_NAMES)}.")
            return _BundleCheck(bundle, verifier).verify_contents()
    except (BadZipFile, EOFError, NotImplementedError, RuntimeError, zlib.error) as error:
        raise VerificationError(f"{path} is not a complete zip file from `owl close`: {error}.") from None
    except (InvalidInputError, *CORRUPTION_ERRORS):
        raise VerificationError(f"{PROOFS}, {ROWS} or {CLOSING} is incomplete or malformed.") from None


class _BundleCheck:
    def __init__(self, bundle: ZipFile, verifier: Verifier) -> None:
        self._bundle = bundle
        self._checkpoint: Checkpoint = open_checkpoint(self._read_member(CHECKPOINT).decode(), verifier)
        self._proofs = self._iterate_lines(PROOFS)
        self._undisclosed_count = 0

    def verify_contents(self) -> VerifiedBundle:
        body = self._read_member(CLOSING)
        self._verify_inclusion(hash_leaf(body), None, CLOSING)
        closing = decode_stored_json(body.decode())
        if (closing.get("entry"), closing.get("action")) != ("owner", "close_month"):
            raise VerificationError(f"{CLOSING} is not an entry that closes a month.")
        month, manifest = closing["month"], closing["bundle"]
        for name in (ROWS, STATEMENT):
            with self._bundle.open(name) as member:
                if file_digest(member, "sha256").hexdigest() != manifest["sha256"][name]:  # type: ignore[call-overload]
                    raise VerificationError(f"{name} differs from its signed digest: it was changed.")
        sums = sum_rows(self._iterate_verified_rows(TimeRange(*closing["state"][f"{STATE_PREFIX}:{month}"])))
        if next(self._proofs, None) is not None:
            raise VerificationError(f"{PROOFS} has more proofs than {ROWS} has entries.")
        totals = dict(manifest["totals"])
        converted = totals.pop("converted", None)
        if compute_totals(sums) != totals or (
            converted
            and recompute_total(sums, converted["rates"], converted["currency"]) != Decimal(converted["total"])
        ):
            raise VerificationError(f"The sum of {ROWS} differs from the signed totals.")
        return VerifiedBundle(
            month,
            closing["timestamp"],
            manifest["time_zone"],
            manifest["totals"],
            self._checkpoint.origin,
            self._undisclosed_count,
        )

    def _iterate_verified_rows(self, time_range: TimeRange) -> Iterator[JsonObject]:
        seen_indexes: set[int] = set()
        for line_number, row in enumerate(self._iterate_lines(ROWS), start=1):
            label, entries = f"Row {line_number}", row["entries"]
            if entries[0]["index"] in seen_indexes or not is_in_range(row["timestamp"], time_range):
                raise VerificationError(f"{label} is a duplicate, or is dated outside the month.")
            seen_indexes.add(entries[0]["index"])
            for entry in entries:
                leaf = hash_leaf(entry["text"].encode()) if "text" in entry else decode_base64(entry["hash"], label)
                self._verify_inclusion(leaf, entry["index"], label)
            if all("text" in entry for entry in entries):
                payment, *amendments = (decode_stored_json(entry["text"]) for entry in entries)
                expected = build_row(reduce(apply_amendment, amendments, payment))
                if encode_json(expected) != encode_json({key: row[key] for key in expected}):
                    raise VerificationError(f"{label} differs from its ledger entries.")
            else:
                self._undisclosed_count += 1
            yield row

    def _verify_inclusion(self, leaf: bytes, index: int | None, label: str) -> None:
        """Verify `leaf` with the next proof, at `index` or else at the index that the proof states."""
        line = next(self._proofs, None)
        if line is None or index not in (None, line["index"]):
            raise VerificationError(f"{label} has no proof in {PROOFS}.")
        proof = [decode_base64(value, "A proof hash") for value in line["proof"]]
        try:
            check_inclusion(proof, line["index"], leaf, self._checkpoint.size, self._checkpoint.root)
        except VerificationError as error:
            raise VerificationError(f"{label} is not in the signed ledger. {error}") from None

    def _read_member(self, name: str) -> bytes:
        with self._bundle.open(name) as member:
            return member.read(MAX_LINE_BYTES)

    def _iterate_lines(self, name: str) -> Iterator[JsonObject]:
        with self._bundle.open(name) as member:
            for line in iter(partial(member.readline, MAX_LINE_BYTES), b""):
                yield decode_stored_json(line.decode())
