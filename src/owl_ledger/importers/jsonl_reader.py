"""Read JSON Lines, plain or zstd-compressed, and report corrupt lines."""

from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from typing import BinaryIO, Final, NamedTuple

from owl_ledger.importers.summary import ImportSummary
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, decode_call_json

MAX_LINE_BYTES: Final = 128 * 1024 * 1024  # A transcript's line can hold several images.
_ZSTD_MAGIC: Final = b"\x28\xb5\x2f\xfd"
_BOM: Final = b"\xef\xbb\xbf"


class FileImport(NamedTuple):
    """The options and the summary of one file's import."""

    name: str
    summary: ImportSummary
    accept_damage: bool
    report_progress: Callable[[int], None]  # Receives the number of bytes read since the last call.

    def report_damage(self, line: int, problem: str, remedy: str, unit: str = "Line") -> None:
        """Raise InvalidInputError, or only add a note if `accept_damage` is set."""
        if not self.accept_damage:
            raise InvalidInputError(f"{unit} {line} {problem}. Nothing was imported. With --accept-damage, {remedy}.")
        self.summary.add_note(f"{self.name}: {unit.lower()} {line} {problem}; {remedy}.")


def iterate_lines(
    file: BinaryIO, report_progress: Callable[[int], None] = lambda _: None
) -> Iterator[tuple[int, bytes]]:
    """Yield each non-blank line with its number. Only \\n separates lines."""
    is_compressed = file.read(len(_ZSTD_MAGIC)) == _ZSTD_MAGIC
    file.seek(0)
    stream = zstd.ZstdFile(file) if is_compressed else file
    number = reported_offset = 0
    try:
        while line := stream.readline(MAX_LINE_BYTES + 1):
            number += 1
            if len(line) > MAX_LINE_BYTES:
                raise InvalidInputError(f"Line {number} is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
            if number % 1000 == 0:
                report_progress(file.tell() - reported_offset)
                reported_offset = file.tell()
            if not line.isspace():
                yield number, line.removeprefix(_BOM)
    except (zstd.ZstdError, EOFError) as error:
        raise InvalidInputError(f"Decompression failed after line {number}: {error}.") from None
    report_progress(file.tell() - reported_offset)


def parse_entries(lines: Iterable[tuple[int, bytes]], file_import: FileImport) -> Iterator[JsonObject]:
    for number, line in lines:
        try:
            entry = decode_call_json(line)
        except InvalidInputError:
            entry = None
        if isinstance(entry, dict):
            yield entry
        elif line.endswith(b"\n"):
            file_import.report_damage(number, "is not a JSON object", "it is left out")
        else:  # The host may still be writing this line.
            file_import.summary.add_note(f"{file_import.name}: line {number}, the last, is unfinished; it is left out.")
