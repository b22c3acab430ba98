"""CSV files and worksheets as tables: a header and numbered rows."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from itertools import chain, islice
from typing import Final, NamedTuple

lazy import python_calamine

from owl_ledger.model.errors import InvalidInputError, UsageError
from owl_ledger.reconcile.model import SkippedRow
from owl_ledger.reconcile.statements.vocabulary import PATTERNS, find_labels, normalize_label

MAX_TITLE_ROWS: Final = 100
MAX_COLUMNS: Final = 500
MAX_WORKBOOK_BYTES: Final = 256 * 1024 * 1024  # Uncompressed.
MAX_CELL_COUNT: Final = 20_000_000
COMPLETE_HEADER_SCORE: Final = 100
_SEPARATORS: Final = ",;\t|"

type NumberedRow = tuple[int, list[str]]
# At least COMPLETE_HEADER_SCORE for a header with a date and an amount; otherwise its count of known labels.
type HeaderScorer = Callable[[list[str]], int]


class Column(NamedTuple):
    name: str
    cells: list[str]
    lines: list[int]

    def build_error(self, index: int, reason: str) -> InvalidInputError:
        return InvalidInputError(f"Line {self.lines[index]}: {self.name} is {self.cells[index][:60]!r}, {reason}.")


class Table:
    def __init__(self, header: list[str], title_rows: Sequence[list[str]] = (), separator: str = "") -> None:
        self.header = header  # Empty if the file has none.
        self.title_rows = title_rows
        self.separator = separator
        self.keys = [normalize_label(label) for label in header]
        self.skipped: list[SkippedRow] = []
        self.lines: list[int] = []
        self.rows: list[list[str]] = []

    @property
    def column_count(self) -> int:
        return len(self.header) or max(map(len, self.rows), default=0)

    def append_row(self, line: int, cells: list[str]) -> None:
        if self.header and any(cells[len(self.header) :]):
            raise InvalidInputError(
                f"Line {line} has {len(cells)} cells, and the header has {len(self.header)}. "
                "Quote values that contain the separator."
            )
        self.lines.append(line)
        self.rows.append(cells)

    def find_index(self, *labels: str) -> int | None:
        return next(iter(find_labels(self.keys, "|".join(labels))), None)

    def get_column(self, *labels: str) -> Column:
        """Return the first of `labels` that the table has, or a column of empty cells."""
        return self.get_column_at(self.find_index(*labels), labels[0])

    def get_column_at(self, index: int | None, default_name: str = "") -> Column:
        if index is None:
            return Column(default_name, [""] * len(self.rows), self.lines)
        name = (self.header and self.header[index]) or f"column {index + 1}"
        return Column(name, [row[index] if index < len(row) else "" for row in self.rows], self.lines)

    def drop_rows(self, reasons: dict[int, str]) -> None:
        """Move rows to `skipped`. `reasons` is keyed by row index."""
        for index, reason in reasons.items():
            self.skipped.append(SkippedRow(self.lines[index], " ".join(filter(None, self.rows[index])), reason))
        self.lines = [line for index, line in enumerate(self.lines) if index not in reasons]
        self.rows = [row for index, row in enumerate(self.rows) if index not in reasons]

    def drop_summary_rows(self, dates: list[str], amounts: list[str] | None = None) -> None:
        """Skip totals, balances and remarks, given the date and amount cells. Other incomplete rows fail later."""
        last_full_index = max((i for i, row in enumerate(self.rows) if len(row) - row.count("") > 2), default=-1)
        reasons = {}
        for index, (row, date) in enumerate(zip(self.rows, dates, strict=True)):
            has_digits, has_amount = any(map(str.isdigit, date)), bool(amounts and amounts[index])
            if has_digits and not PATTERNS["summary"].match(date) and (has_amount or amounts is None):
                continue
            is_remark = not has_amount and (not has_digits or (index > last_full_index and not date[0].isdigit()))
            if is_remark or any(map(PATTERNS["summary"].match, row)):
                reasons[index] = "a total or a remark"
        self.drop_rows(reasons)


def decode_text(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except LookupError:
        raise UsageError(f"--encoding {encoding} is not a known encoding.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInputError(
            f"Line {line} is not {error.encoding.upper()} text. "
            "Name the file's encoding, such as --encoding windows-1252 or --encoding utf-16."
        ) from None


def read_csv_tables(data: bytes, encoding: str, score_header: HeaderScorer) -> list[Table]:
    """Split `data` with the separator that gives the best header, or else the most consistent columns."""
    if "\0" in decode_text(data, encoding):
        raise InvalidInputError("The file contains NUL bytes. If it is text, give --encoding utf-16-le.")

    def rank_separator(separator: str) -> tuple[int, int]:
        rows: list[NumberedRow] = []
        with suppress(InvalidInputError):  # The chosen separator's error is raised below.
            rows.extend(islice(_iterate_csv_rows(data, encoding, separator), MAX_TITLE_ROWS))
        score = max((score_header(cells) for _, cells in rows), default=0)
        # A decimal comma also splits every row, but into fewer cells than the separator does.
        return score if score > 1 else 0, sorted(len(cells) for _, cells in rows)[len(rows) // 4] if rows else 0

    separator = max(_SEPARATORS, key=rank_separator)
    return _split_tables(_iterate_csv_rows(data, encoding, separator), score_header, separator)


def _iterate_csv_rows(data: bytes, encoding: str, separator: str) -> Iterator[NumberedRow]:
    record_lines: list[str] = []

    def iterate_lines() -> Iterator[str]:
        for text in io.TextIOWrapper(io.BytesIO(data), encoding):
            record_lines.append(text)
            yield text

    line = 1
    try:
        for row in csv.reader(iterate_lines(), delimiter=separator, skipinitialspace=True):
            # Banks leave quotes unescaped. That is harmless within a line, but an unclosed one swallows later rows.
            if len(record_lines) > 1:
                list(csv.reader(record_lines, delimiter=separator, skipinitialspace=True, strict=True))
            # ="0123" keeps a spreadsheet from dropping leading zeros.
            cells = [cell[2:-1] if cell[:2] == '="' and cell[-1] == '"' else cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line += len(record_lines)
            record_lines.clear()
    except csv.Error as error:
        raise InvalidInputError(f"Line {line} is not CSV ({error}). Look for an unclosed quote.") from None


def read_workbook_tables(data: bytes, sheet_name: str | None, score_header: HeaderScorer) -> list[Table]:
    """Return the tables of `sheet_name`, or of the only worksheet that has a statement's header."""
    try:
        if zipfile.is_zipfile(io.BytesIO(data)):
            _check_workbook_size(data)
        workbook = python_calamine.load_workbook(io.BytesIO(data))

        def iterate_rows(name: str) -> Iterator[NumberedRow]:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            rows = ([_format_cell(value) for value in row] for row in (sheet.iter_rows() if sheet.height else ()))
            return ((line, cells) for line, cells in enumerate(rows, start=1) if any(cells))

        def has_header(name: str) -> bool:
            rows = islice(iterate_rows(name), MAX_TITLE_ROWS)
            return any(score_header(cells) >= COMPLETE_HEADER_SCORE for _, cells in rows)

        names = [sheet_name] if sheet_name else workbook.sheet_names
        if len(names) > 1:
            names = list(filter(has_header, names)) or names[:1]
        if len(names) != 1 or names[0] not in workbook.sheet_names:
            raise InvalidInputError(f"Select a worksheet with --sheet: {', '.join(workbook.sheet_names)[:300]}.")
        return _split_tables(iterate_rows(names[0]), score_header)
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise InvalidInputError(
            f"The file is not a readable workbook ({error}). Unpack it if it is an archive."
        ) from None


def _check_workbook_size(data: bytes) -> None:
    """A worksheet is loaded as a dense grid, so one distant cell can exhaust the memory."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise InvalidInputError(f"The workbook expands to over {MAX_WORKBOOK_BYTES >> 20} MiB.")
        for name in archive.namelist():
            with archive.open(name) as member:
                corner = re.search(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"', member.read(4096))
            if (
                corner
                and int(corner[2]) * reduce(lambda count, letter: 26 * count + letter - 64, corner[1], 0)
                > MAX_CELL_COUNT
            ):
                raise InvalidInputError(f"A worksheet spans over {MAX_CELL_COUNT:,} cells. Save it as CSV.")


def _format_cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value).strip()
    text = f"{value:.15g}"  # A spreadsheet has 15 significant digits; the rest is binary rounding.
    return f"{text}0" if text[-4:-3] == "." else text  # 1.234 could be read as a thousand.


def _split_tables(rows: Iterable[NumberedRow], score_header: HeaderScorer, separator: str = "") -> list[Table]:
    """Return a table for each distinct header. Rows above the first header are its title rows."""
    rows = iter(rows)
    head = list(islice(rows, MAX_TITLE_ROWS))
    if not head:
        raise InvalidInputError("The file is empty.")
    scores = [min(score_header(cells), COMPLETE_HEADER_SCORE) for _, cells in head]
    header_index = scores.index(max(scores)) if max(scores) > 1 else -1
    title_rows = [cells for _, cells in head[: max(header_index, 0)]]
    tables = [Table(head[header_index][1] if header_index >= 0 else [], title_rows, separator)]
    strings: dict[str, str] = {}  # Most cells repeat, and sharing them halves the memory.
    for line, cells in chain(head[header_index + 1 :], rows):
        if len(cells) > MAX_COLUMNS:
            raise InvalidInputError(f"Line {line} has {len(cells)} cells; the limit is {MAX_COLUMNS}.")
        if any(cell[:1].isdigit() for cell in cells) or score_header(cells) < COMPLETE_HEADER_SCORE:
            tables[-1].append_row(line, [strings.setdefault(cell, cell) for cell in cells])
        elif cells != tables[-1].header:
            tables.append(Table(cells, title_rows, separator))
    return tables
