"""Import Spend Ledger's records unchanged and in order, then flag those with a known defect."""

from array import array
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import batched
from pathlib import Path
from typing import Final, cast

from owl_ledger.importers.batch_writer import BatchWriter
from owl_ledger.importers.call_replay import (
    MAX_CALL_SECONDS,
    SAVE_DELAY_SECONDS,
    hash_spend_ledger_input,
    shift_timestamp,
)
from owl_ledger.importers.jsonl_reader import FileImport
from owl_ledger.importers.spend_ledger_format import RecordLine, find_defect, read_record_lines
from owl_ledger.ledger.records import append_amendment
from owl_ledger.model.json_codec import JsonObject, decode_stored_json, encode_json
from owl_ledger.model.record import Amendment, PaymentRecord, get_section, is_failed_before_payment
from owl_ledger.model.timestamps import normalize_timestamp
from owl_ledger.store import bulk_queries, payments
from owl_ledger.store.database import Database
from owl_ledger.store.payments import StoredPayment
from owl_ledger.store.store import Transaction

_BATCH_SIZE: Final = 50
_MIN_HASH_LENGTH: Final = 16
_BROKEN_CHAIN_REASON: Final = "The hash chain of its file is broken next to it, so it may have been modified."

type RecordBatch = tuple[RecordLine, ...]


def read_record_batches(db: Database, path: Path, file_import: FileImport) -> Iterator[RecordBatch]:
    """Yield the file's lines in batches, and report each amendment of a payment that exists nowhere."""
    id_hashes = array("q")  # Hashes keep the memory for a million ids at 8 MB.
    amendment_lines: dict[str, int] = {}
    for batch in batched(read_record_lines(path, file_import), _BATCH_SIZE, strict=False):
        for line in batch:
            if "amends" in line.record:
                amendment_lines.setdefault(line.record["amends"], line.number)
            else:
                id_hashes.append(hash(str(line.record["id"])))
        yield batch
    missing_hashes = set(map(hash, amendment_lines)).difference(id_hashes)
    for payment_id, number in amendment_lines.items():
        if hash(payment_id) in missing_hashes and not payments.is_id_taken(db, payment_id):
            file_import.report_damage(number, "amends a payment that is not in the file", "it is left out")


def import_records(writer: BatchWriter, batches: Iterable[RecordBatch], file_import: FileImport) -> None:
    importer = _RecordImporter(file_import)
    writer.write_items(batches, importer.add_batch)
    # Flag last, so that the imported lines keep their `prev_hash`.
    writer.write_items(sorted({*importer.defective_seqs, *importer.unlinked_seqs}), importer.flag_record)


class _RecordImporter:
    def __init__(self, file_import: FileImport) -> None:
        self._file_name, self._summary = file_import.name, file_import.summary
        self._first_seq: int | None = None
        self._has_earlier_payments = False
        self._claimed_seqs = bytearray()  # By seq: whether an earlier line added or matched this payment.
        self._pending_records: dict[str, tuple[JsonObject, str | None]] = {}  # By id, until they are appended.
        self._id_aliases: dict[str, str] = {}  # The file's id -> the ledger's, where they differ.
        self._previous_seq: int | None = None
        self._is_chain_intact = True
        self.defective_seqs = array("q")
        self.unlinked_seqs: set[int] = set()

    def add_batch(self, transaction: Transaction, batch: RecordBatch) -> None:
        if self._first_seq is None:
            self._first_seq = transaction.entry_count
            self._has_earlier_payments = bulk_queries.has_payments(transaction.db)
        self._claimed_seqs += bytes(max(transaction.entry_count + len(batch) - len(self._claimed_seqs), 0))
        stored_lines = bulk_queries.find_lines_by_id(transaction.db, [str(line.record["id"]) for line in batch])
        for line in batch:
            if "amends" in line.record or str(line.record["id"]) in self._pending_records:
                self._flush_pending(transaction, stored_lines)
            if "amends" in line.record:
                self._add_amendment(transaction, cast("Amendment", line.record))
            else:
                self._add_record(transaction, line, stored_lines.get(str(line.record["id"])))
        self._flush_pending(transaction, stored_lines)

    def _add_record(self, transaction: Transaction, line: RecordLine, stored_line: tuple[int, str] | None) -> None:
        record, file_id = line.record, str(line.record["id"])
        self._summary.read += 1
        self._is_chain_intact &= line.is_linked
        if not line.is_linked and self._previous_seq is not None:
            self.unlinked_seqs.add(self._previous_seq)
        self._previous_seq = None
        if stored_line:
            seq, body = stored_line
            # In an intact chain, a line that repeats an earlier one is a second payment, as it was in Spend Ledger.
            is_second_payment = self._is_chain_intact and self._claimed_seqs[seq]
            if not is_second_payment and decode_stored_json(body) | {"prev_hash": None} == record | {"prev_hash": None}:
                self._summary.already_present += 1
                if not self._claimed_seqs[seq]:  # An interrupted import may not have flagged it.
                    self._claim_seq(seq, line)
                return
            new_id = self._id_aliases[file_id] = f"{file_id}-{sha256(line.text).hexdigest()[:12]}"
            record = record | {"id": new_id, "original_id": record["id"]}
            if new_id in self._pending_records or payments.is_id_taken(transaction.db, new_id):
                self._summary.already_present += 1
                return
        if self._has_earlier_payments and (stored := next(self._find_equivalent_records(transaction.db, record), None)):
            self._id_aliases[file_id] = stored.record["id"]
            self._claimed_seqs[stored.seq] = True
            self._summary.already_present += 1
            self._summary.add_note(f"{self._file_name}: line {line.number} is already here as {stored.record['id']}.")
            return
        self._claim_seq(transaction.entry_count + len(self._pending_records), line)
        # A tab between JSON tokens is valid, but a signed receipt cannot contain it.
        is_verbatim = not (stored_line or line.is_redacted or b"\t" in line.text or b"\r" in line.text)
        self._pending_records[str(record["id"])] = record, line.text.decode() if is_verbatim else None
        if stored_line:
            self._summary.add_note(f"{self._file_name}: line {line.number} repeats an id, and is now {record['id']}.")
        elif line.is_redacted:
            self._summary.add_note(f"{self._file_name}: a secret was removed from line {line.number}.")

    def _claim_seq(self, seq: int, line: RecordLine) -> None:
        self._claimed_seqs[seq], self._previous_seq = True, seq
        if not line.is_linked:
            self.unlinked_seqs.add(seq)
        if line.has_defect:
            self.defective_seqs.append(seq)

    def _find_equivalent_records(self, db: Database, record: JsonObject) -> Iterator[StoredPayment]:
        """Yield unclaimed records of the same payment from a hook, a transcript or another file."""
        reference, timestamp = record.get("tx_hash"), normalize_timestamp(record.get("timestamp"))
        if isinstance(reference, str) and len(reference) >= _MIN_HASH_LENGTH and reference.replace("_", "").isalnum():
            for stored in payments.find_by_reference(db, reference):
                would_hide_payment = is_failed_before_payment(stored.record) and not is_failed_before_payment(record)
                if not (self._claimed_seqs[stored.seq] or would_hide_payment):
                    yield stored
        elif timestamp and (input_hash := get_section(record, "context").get("input_hash")):
            time_range = shift_timestamp(timestamp, -MAX_CALL_SECONDS), shift_timestamp(timestamp, SAVE_DELAY_SECONDS)
            for stored in bulk_queries.find_tool_payments_between(db, *time_range, self._first_seq or 0):
                args = get_section(stored.record, "context").get("tool_args_summary")
                is_match = isinstance(args, str) and hash_spend_ledger_input(args) == input_hash
                if is_match and not self._claimed_seqs[stored.seq]:
                    yield stored

    def _flush_pending(self, transaction: Transaction, stored_lines: dict[str, tuple[int, str]]) -> None:
        if not self._pending_records:
            return
        records, bodies = zip(*self._pending_records.values(), strict=True)
        first_seq = transaction.entry_count
        transaction.append_payments(cast("tuple[PaymentRecord, ...]", records), bodies)
        for seq, (payment_id, (record, body)) in enumerate(self._pending_records.items(), start=first_seq):
            stored_lines[payment_id] = seq, body or encode_json(record)
        self._summary.added += len(records)
        self._summary.payments += len(records)
        self._pending_records.clear()

    def _add_amendment(self, transaction: Transaction, amendment: Amendment) -> None:
        """Only Owl Ledger's own file has amendments."""
        amendment["amends"] = self._id_aliases.get(amendment["amends"], amendment["amends"])
        stored = payments.find_by_id(transaction.db, amendment["amends"])
        if stored and amendment["id"] not in stored.record.get("amendments", ()):
            transaction.append_amendment(amendment)

    def flag_record(self, transaction: Transaction, seq: int) -> None:
        record = bulk_queries.load_payment_by_seq(transaction.db, seq).record
        if seq in self.unlinked_seqs:
            reason = None if "review" in record else _BROKEN_CHAIN_REASON
        else:
            reason = None if "amendments" in record else find_defect(record)
        if reason:
            append_amendment(transaction, record, "import", reason, review=reason)
            self._summary.for_review += 1
