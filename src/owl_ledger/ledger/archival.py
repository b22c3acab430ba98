"""`owl ledger clear`: move activity to an archive. Payments and the duplicate index are unaffected.

An archive is JSON Lines: `{"seq": n, "entry": "the stored body"}` for an entry, `{"owl": row}` for a row of OWL's.
It is written from a snapshot and signed, and only then is its content deleted, in batches that release the write lock.
"""

import os
import time
from collections.abc import Callable, Iterable
from hashlib import sha256
from itertools import batched, chain, starmap
from typing import BinaryIO, Final, NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.model.errors import UnavailableError, VerificationError
from owl_ledger.model.json_codec import JsonObject, encode_json
from owl_ledger.model.timestamps import DAY, MAX_TIMESTAMP, format_timestamp, parse_timestamp
from owl_ledger.store.activity_projection import catch_up_activity
from owl_ledger.store.archive import delete_archived_entries, iterate_archivable_entries
from owl_ledger.store.database import Database
from owl_ledger.store.files import fsync_path, open_private
from owl_ledger.store.legacy_owl import delete_owl_rows, iterate_owl_rows

_BATCH_SIZE: Final = 1000
_BATCH_PAUSE_SECONDS: Final = 0.006  # Longer than the polling interval of a waiting writer.


class ArchiveResult(NamedTuple):
    calls: int
    archive: str | None


class _ArchiveContent(NamedTuple):
    call_count: int
    seq_ranges: list[list[int]]  # Half-open.
    owl_row_ids: list[int]
    digest: str


@operation("owner", name="clear_activity", is_slow=True)
def archive_activity(context: LedgerContext, before: str | None = None, purge: bool = False) -> ArchiveResult:
    """Clear the calls logged before a date, or all of them. With `purge` no archive is kept."""
    cutoff = MAX_TIMESTAMP if before is None else parse_timestamp(before, "The date to clear before")
    catch_up_activity(context.db)
    name = f"archive/activity-{context.get_timestamp()[:19].replace(':', '')}-{os.urandom(3).hex()}.jsonl"
    context.home.create_directory("" if purge else "archive")
    path = None if purge else context.home.get_path(name)
    is_signed = False
    try:
        with open(path or os.devnull, "wb", opener=open_private) as file:
            content = _write_archive(context, file, cutoff, purge=purge)
        if not (content.seq_ranges or content.call_count):
            return ArchiveResult(0, None)
        if path:
            fsync_path(path)
            fsync_path(os.path.dirname(path))
        with context.open_transaction() as transaction:
            transaction.append(
                {
                    "entry": "clear",
                    "timestamp": transaction.timestamp,
                    "calls": content.call_count,
                    "spans": content.seq_ranges,
                    "sha256": content.digest,
                    "before": before,
                    "archive": path and name,
                }
            )
        is_signed = True
    except OSError as error:
        message = f"The archive {path} can't be written, so nothing was cleared: {error.strerror}."
        raise UnavailableError(message) from None
    finally:
        if path and not is_signed and os.path.exists(path):
            os.unlink(path)
    _delete_in_batches(context, delete_archived_entries, chain.from_iterable(starmap(range, content.seq_ranges)))
    _delete_in_batches(context, delete_owl_rows, content.owl_row_ids)
    context.db.reclaim_space(vacuum=False)
    return ArchiveResult(content.call_count, path)


def _write_archive(context: LedgerContext, file: BinaryIO, cutoff: str, *, purge: bool) -> _ArchiveContent:
    with context.open_transaction() as transaction:
        if not transaction.sign_checkpoint():  # After a body is deleted, only a signature authenticates its hash.
            raise VerificationError("The ledger fails its check, so nothing was cleared. Run `owl verify`.")
        entry_count = transaction.entry_count
    live_turns_since = MAX_TIMESTAMP if purge else format_timestamp(transaction.unix_time - DAY)
    db, digest, call_count = context.db, sha256(), 0
    seq_ranges: list[list[int]] = []
    owl_row_ids: list[int] = []

    def write_item(item: JsonObject) -> None:
        line = f"{encode_json(item)}\n".encode()
        digest.update(line)
        file.write(line)

    db.begin_read()
    try:
        for seq, body in iterate_archivable_entries(db, cutoff, live_turns_since, entry_count):
            write_item({"seq": seq, "entry": body})
            call_count += body.startswith('{"entry":"activity"')
            if seq_ranges and seq_ranges[-1][1] == seq:
                seq_ranges[-1][1] += 1
            else:
                seq_ranges.append([seq, seq + 1])
        for row in iterate_owl_rows(db, cutoff):
            write_item({"owl": row})
            owl_row_ids.append(row["id"])
    finally:
        db.rollback()
    return _ArchiveContent(call_count + len(owl_row_ids), seq_ranges, owl_row_ids, digest.hexdigest())


def _delete_in_batches(
    context: LedgerContext, delete: Callable[[Database, tuple[int, ...]], None], keys: Iterable[int]
) -> None:
    for batch in batched(keys, _BATCH_SIZE, strict=False):
        with context.open_transaction() as transaction:
            delete(transaction.db, batch)
        time.sleep(_BATCH_PAUSE_SECONDS)
