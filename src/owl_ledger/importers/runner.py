"""Run an import: read and validate every source first, then write the entries in batches."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any, Final

from owl_ledger.importers.batch_writer import BatchWriter
from owl_ledger.importers.call_replay import HistoricalCalls, analyze_calls, import_calls
from owl_ledger.importers.claude_code import ClaudeCodeReader
from owl_ledger.importers.discovery import ImportSource, SourceFormat, find_sources
from owl_ledger.importers.jsonl_reader import FileImport
from owl_ledger.importers.openclaw import read_openclaw_database, read_openclaw_file
from owl_ledger.importers.owl import read_owl_database
from owl_ledger.importers.spend_ledger import import_records, read_record_batches
from owl_ledger.importers.summary import ImportSummary
from owl_ledger.importers.tracked_tools import import_patterns, read_patterns
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.ledger.tool_calls import get_changed_patterns
from owl_ledger.model.errors import InvalidInputError, UnavailableError
from owl_ledger.store.bulk_queries import enlarge_page_cache
from owl_ledger.store.database_copy import copy_ledger
from owl_ledger.store.home import Home
from owl_ledger.store.search_index import update_search_index
from owl_ledger.store.sqlite import SqliteDatabase
from owl_ledger.store.store import Store, Transaction

type ProgressCallback = Callable[[int, int], None]  # Receives the bytes read since the last call, and the total.

# Patterns first, because detection uses them. Then Spend Ledger's records, so that they keep their ids.
_IMPORT_ORDER: Final = ("tracked-tools", "spend-ledger", "owl", "claude-code", "openclaw-database", "openclaw")


def import_paths(
    context: LedgerContext,
    paths: Sequence[Path],
    *,
    dry_run: bool = False,
    accept_damage: bool = False,
    progress: ProgressCallback = lambda done, total: None,
) -> list[ImportSummary]:
    """Import files and directories. Return one summary for each format under each path."""
    sources = [source for path in paths for source in find_sources(path)]
    sources.sort(key=lambda source: _IMPORT_ORDER.index(source.kind))
    total_bytes = sum(source.path.stat().st_size for source in sources)
    summaries, file_imports = [], {}
    for (path, kind), group in groupby(sources, lambda item: (item.argument_path, item.kind.removesuffix("-database"))):
        summaries.append(summary := ImportSummary(str(path), kind))
        for source in group:
            summary.files += 1
            file_imports[source] = FileImport(
                str(source.path), summary, accept_damage, lambda count: progress(count, total_bytes)
            )
    with ExitStack() as stack:
        try:
            staging_file = stack.enter_context(TemporaryFile(dir=context.home.create_directory()))
            _stage_sources(context, file_imports, staging_file)
            open_transaction = stack.enter_context(_open_snapshot(context)) if dry_run else context.open_transaction
        except OSError as error:
            raise UnavailableError(f"Nothing was imported: {error}.") from None
        writer = BatchWriter(open_transaction)
        try:
            with context.lock:
                enlarge_page_cache(context.db)
                _write_sources(writer, file_imports, staging_file)
                if writer.has_written:
                    _log_summaries(writer, summaries)
        except UnavailableError as error:
            raise UnavailableError(f"{error} The import stopped. Run it again to add the remaining entries.") from None
    if writer.has_written and not dry_run:
        with context.lock:
            update_search_index(context.home, context.db)
    return summaries


@contextmanager
def _open_snapshot(context: LedgerContext) -> Iterator[Callable[[], Transaction]]:
    """Yield a transaction factory for a temporary copy of the ledger, so that a dry run takes no write lock."""
    with TemporaryDirectory(prefix=".dry-run-", dir=context.home.path) as directory:
        home = Home(directory)
        with context.lock:
            context.db.begin_read()
            try:
                copy_ledger(context.db, home)
            finally:
                context.db.rollback()
        with closing(SqliteDatabase(home)) as db:
            yield partial(
                Store(home, db, context.store.checkpoint_signer).begin_transaction, context.get_unix_time, durable=False
            )


@contextmanager
def _prefix_errors(source: ImportSource) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{source.path}: {error}") from None


def _stage_sources(context: LedgerContext, file_imports: dict[ImportSource, FileImport], file: IO[bytes]) -> None:
    """Parse, redact and analyze each source into `file`, without the write lock. None terminates a source."""
    readers: dict[SourceFormat, Callable[[Path, FileImport], HistoricalCalls]] = {
        "owl": read_owl_database,
        "claude-code": ClaudeCodeReader(),
        "openclaw": read_openclaw_file,
        "openclaw-database": read_openclaw_database,
    }
    _, patterns = get_changed_patterns(context, -1) or (0, ())
    for source, file_import in file_imports.items():
        with _prefix_errors(source):
            if source.kind == "tracked-tools":
                source_patterns = read_patterns(source.path, file_import)
                pickle.dump(source_patterns, file)
                patterns = (*source_patterns, *patterns)
            elif source.kind == "spend-ledger":
                for batch in read_record_batches(context.db, source.path, file_import):
                    pickle.dump(batch, file)
            else:
                with closing(readers[source.kind](source.path, file_import)) as calls:
                    for call in analyze_calls(calls, patterns, context.get_timestamp()):
                        pickle.dump(call, file)
        pickle.dump(None, file)
    file.seek(0)


def _write_sources(writer: BatchWriter, file_imports: dict[ImportSource, FileImport], file: IO[bytes]) -> None:
    for source, file_import in file_imports.items():
        items: Iterator[Any] = iter(lambda: pickle.load(file), None)
        with _prefix_errors(source):
            if source.kind == "tracked-tools":
                writer.write_items(items, partial(import_patterns, file_import=file_import))
            elif source.kind == "spend-ledger":
                import_records(writer, items, file_import)
            else:
                import_calls(writer, items, file_import.summary)


def _log_summaries(writer: BatchWriter, summaries: list[ImportSummary]) -> None:
    imported = [
        {"source": Path(summary.source).name, "kind": summary.kind, "added": summary.added, "notes": summary.notes}
        for summary in summaries
    ]
    with writer.open_transaction() as transaction:
        log_owner_action(transaction, "import done", {}, imported=imported)
