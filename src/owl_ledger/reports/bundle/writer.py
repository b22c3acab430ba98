"""Close a month and write its bundle."""

import os
from array import array
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import batched
from tempfile import NamedTemporaryFile
from typing import IO, Final
from zipfile import ZIP_DEFLATED, ZipFile

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.month_close import MAX_BATCH_SIZE, close_month, list_payment_entries, prove_entries
from owl_ledger.ledger.queries import describe_time_zone, get_entry_count, load_time_zone
from owl_ledger.ledger.receipts import create_checkpoint, load_public_key
from owl_ledger.model.errors import UnavailableError, UsageError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json, encode_json
from owl_ledger.model.local_time import get_month_range, to_local_date
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import get_section
from owl_ledger.proof.checkpoint import open_checkpoint
from owl_ledger.proof.note import Verifier, encode_base64
from owl_ledger.proof.tree import hash_leaf
from owl_ledger.reports.bundle.rows import CHECKPOINT, CLOSING, PROOFS, ROWS, STATEMENT, build_row
from owl_ledger.reports.export_rows import iterate_export_rows
from owl_ledger.reports.spending import summarize_total
from owl_ledger.reports.statement import render_statement
from owl_ledger.store.files import fsync_path

_PROMPT_KEYS: Final = ("user_request", "tool_args_summary")


def close_with_bundle(
    context: LedgerContext, month: str, path: str, currency: str | None = None, *, include_prompts: bool = False
) -> JsonObject:
    """Lock `month`, write its bundle to `path` atomically, and return the signed totals."""
    first_day, _ = get_month_range(month)
    if first_day > str(to_local_date(context.get_timestamp(), load_time_zone(context))):
        raise UsageError(f"The month {month} has not started, so it can't be closed.")
    directory = os.path.dirname(os.path.abspath(path))
    try:
        with NamedTemporaryFile(prefix=".owl-", dir=directory, delete_on_close=False) as file:
            totals = _write_bundle(context, month, file, currency, include_prompts)
            file.close()
            fsync_path(file.name)
            os.replace(file.name, path)
        fsync_path(directory)
    except OSError as error:
        raise UnavailableError(f"The bundle {path} can't be written: {error.strerror}.") from None
    return totals


def _write_bundle(
    context: LedgerContext, month: str, file: IO[bytes], currency: str | None, include_prompts: bool
) -> JsonObject:
    query, entry_count, indexes = PaymentQuery(*get_month_range(month)), get_entry_count(context), array("q")
    totals = summarize_total(context, query, currency)
    with ZipFile(file, "w", ZIP_DEFLATED, compresslevel=1) as bundle:
        statement = render_statement(context, month, currency, include_requests=include_prompts)
        digests = {
            STATEMENT: _write_member(bundle, STATEMENT, statement),
            ROWS: _write_member(bundle, ROWS, _iterate_row_lines(context, query, indexes, include_prompts)),
        }
        manifest = {"time_zone": describe_time_zone(context), "totals": totals, "sha256": digests}
        closing_index, closing_body = close_month(context, month, manifest, entry_count)
        indexes.insert(0, closing_index)
        note = create_checkpoint(context)
        tree_size = open_checkpoint(note, Verifier.parse(load_public_key(context))).size
        _write_member(bundle, CLOSING, [closing_body.encode()])
        _write_member(bundle, PROOFS, _iterate_proof_lines(context, indexes, tree_size))
        _write_member(bundle, CHECKPOINT, [note.encode()])
    return totals


def _write_member(bundle: ZipFile, name: str, chunks: Iterable[bytes]) -> str:
    """Return the member's SHA-256."""
    digest = sha256()
    with bundle.open(name, "w", force_zip64=True) as member:
        for chunk in chunks:
            digest.update(chunk)
            member.write(chunk)
    return digest.hexdigest()


def _iterate_row_lines(
    context: LedgerContext, query: PaymentQuery, indexes: array[int], include_prompts: bool
) -> Iterator[bytes]:
    """Yield the lines of `rows.jsonl`, and append the index of each entry to `indexes`."""
    for batch in batched(iterate_export_rows(context, query, None), MAX_BATCH_SIZE, strict=False):
        payment_entries = list_payment_entries(context, [row.get_text("id") for row in batch])
        for row, entries in zip(batch, payment_entries, strict=True):
            indexes.extend(index for index, _ in entries)
            described = [_describe_entry(index, body, include_prompts) for index, body in entries]
            line = {"date": str(row.day), **build_row(row.record), "entries": described}
            yield f"{encode_json(line)}\n".encode()


def _describe_entry(index: int, body: str, include_prompts: bool) -> JsonObject:
    is_disclosed = include_prompts or not any(map(get_section(decode_stored_json(body), "context").get, _PROMPT_KEYS))
    return {"index": index, "hash": encode_base64(hash_leaf(body.encode()))} | ({"text": body} if is_disclosed else {})


def _iterate_proof_lines(context: LedgerContext, indexes: Iterable[int], tree_size: int) -> Iterator[bytes]:
    for batch in batched(indexes, MAX_BATCH_SIZE, strict=False):
        for index, proof in zip(batch, prove_entries(context, list(batch), tree_size), strict=True):
            yield f"{encode_json({'index': index, 'proof': proof})}\n".encode()
