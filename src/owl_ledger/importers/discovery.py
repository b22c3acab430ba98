"""Find importable files and detect their format from their content."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Final, Literal, NamedTuple

from owl_ledger.importers import claude_code, openclaw
from owl_ledger.importers.jsonl_reader import iterate_lines
from owl_ledger.importers.spend_ledger_format import is_record
from owl_ledger.importers.sqlite_reader import SQLITE_MAGIC, ExternalDatabase, OwlRow
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import decode_call_json

type SourceFormat = Literal["tracked-tools", "spend-ledger", "owl", "claude-code", "openclaw", "openclaw-database"]

_SAMPLE_LINE_COUNT: Final = 20
_CANDIDATE_FILE_PATTERN: Final = re.compile(r".*\.jsonl(\..+)?|.*\.(db|sqlite3?)|tracked-tools\.json", re.IGNORECASE)
_EXCLUDED_DIRECTORIES: Final = ("node_modules", ".git")
_SUPPORTED_FORMATS: Final = (
    "Spend Ledger's transactions.jsonl or tracked-tools.json, OWL's ledger.db, or a Claude Code or OpenClaw transcript"
)


class ImportSource(NamedTuple):
    path: Path
    kind: SourceFormat
    argument_path: Path  # The file or directory that the user passed.


def find_sources(argument_path: Path) -> list[ImportSource]:
    if argument_path.is_dir():
        sources = [
            ImportSource(path, kind, argument_path)
            for path in sorted(_find_candidate_files(argument_path), key=str)
            if (kind := _detect_file_format(path))
        ]
        if not sources:
            raise InvalidInputError(
                f"{argument_path} holds nothing to import. `owl import` takes {_SUPPORTED_FORMATS}."
            )
        return sources
    if not argument_path.is_file():
        raise InvalidInputError(
            f"{argument_path} is not a file or a directory."
            if argument_path.exists()
            else f"{argument_path} doesn't exist."
        )
    kind = _detect_file_format(argument_path)
    if kind is None:
        raise InvalidInputError(_explain_unsupported_file(argument_path))
    # A session's subagents have files of their own.
    subagent_paths = (
        sorted(_find_candidate_files(argument_path.with_suffix("") / "subagents")) if kind == "claude-code" else []
    )
    return [ImportSource(path, kind, argument_path) for path in (argument_path, *subagent_paths)]


def _find_candidate_files(directory: Path) -> Iterator[Path]:
    def raise_walk_error(error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise InvalidInputError(f"{error.filename} can't be read: {error.strerror}.")

    for root, subdirectories, names in os.walk(directory, onerror=raise_walk_error):
        subdirectories[:] = [name for name in subdirectories if name not in _EXCLUDED_DIRECTORIES]
        yield from (
            path for name in names if _CANDIDATE_FILE_PATTERN.fullmatch(name) and (path := Path(root, name)).is_file()
        )


def _detect_file_format(path: Path) -> SourceFormat | None:
    try:
        with path.open("rb") as file:
            header = file.read(4096)
            file.seek(0)
            if re.match(rb'(\xef\xbb\xbf)?\s*\[\s*(\]\s*$|\{.*"tool_name_pattern")', header, re.DOTALL):
                return "tracked-tools"
            if not header.startswith(SQLITE_MAGIC):
                lines = islice(iterate_lines(file), _SAMPLE_LINE_COUNT)
                return next((kind for _, line in lines if (kind := _detect_line_format(line))), None)
        with ExternalDatabase(path) as database:
            if database.list_columns("ledger") >= set(OwlRow._fields):
                return "owl"
            return "openclaw-database" if database.list_columns("transcript_events") else None
    except OSError as error:
        raise InvalidInputError(f"{path} can't be read: {error.strerror}.") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from None


def _detect_line_format(line: bytes) -> SourceFormat | None:
    try:
        entry = decode_call_json(line)
    except InvalidInputError:
        return "spend-ledger" if line.startswith(b'{"id":"txn_') else None
    if is_record(entry):
        return "spend-ledger"
    return "openclaw" if openclaw.is_entry(entry) else "claude-code" if claude_code.is_entry(entry) else None


def _explain_unsupported_file(path: Path) -> str:
    with path.open("rb") as file:
        header = file.read(4096)
    if not header.strip():
        return f"{path} is empty."
    if header.startswith(SQLITE_MAGIC):
        return f"{path} is not OWL's or OpenClaw's database. From another Owl Ledger, import data/transactions.jsonl."
    if path.suffix.lower() in (".csv", ".tsv"):
        return f"{path} is a table. To add a statement's payments, run `owl reconcile FILE --apply`."
    return f"{path} is not a file that `owl import` knows. It takes {_SUPPORTED_FORMATS}, as they wrote it."
