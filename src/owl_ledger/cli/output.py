"""Command output: JSON, tables and escaped text."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

lazy import click
lazy from rich.cells import cell_len

from owl_ledger.model.json_codec import Json, encode_json
from owl_ledger.model.text import escape_unprintable


def add_json_option[Command: Callable[..., Any]](command: Command) -> Command:
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def print_json(value: Json) -> None:
    print_bytes([f"{encode_json(value, indent=True)}\n".encode()])


def print_bytes(pieces: Iterable[bytes]) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.writelines(pieces)


def print_line(text: object) -> None:
    """Print untrusted `text` as one line, with control characters escaped."""
    print(escape_unprintable(text), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, right: Sequence[str] = ()) -> None:
    """Print without wrapping or truncation, so that ids can be copied. Columns in `right` are right-aligned."""
    table = [list(header), *([escape_unprintable("-" if cell in (None, "") else cell) for cell in row] for row in rows)]
    widths = [max(cell_len(row[index]) for row in table) for index in range(len(header))]
    for row in table:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [gap + cell if name in right else cell + gap for name, cell, gap in zip(header, row, gaps, strict=True)]
        line = "  ".join(cells).rstrip()
        print(f"\x1b[1m{line}\x1b[0m" if row is table[0] and sys.stdout.isatty() else line)
