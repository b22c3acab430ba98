"""The result type of a check, and row comparison."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice, zip_longest
from typing import Final, NamedTuple

lazy import apsw

from owl_ledger.model.errors import UnavailableError
from owl_ledger.store.database import Database, Row

MAX_PROBLEMS_PER_CHECK: Final = 10
# Exceptions that corrupt data can cause in code that assumes valid data.
CORRUPTION_ERRORS: Final = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)


class Problem(NamedTuple):
    check: str  # key, checkpoint, entries, unsigned, tree, file, tables, storage, archive or kept_checkpoint.
    message: str
    entry: int | None = None
    repairable: bool = False  # Only derived data is wrong.

    def __str__(self) -> str:
        return self.message


def raise_unless_corruption(error: Exception) -> None:
    """Re-raise `error` if the database is unreachable, locked, full or too new: that is not corruption."""
    if isinstance(error, UnavailableError) and not isinstance(
        error.__context__, apsw.CorruptError | apsw.NotADBError | apsw.SQLError | apsw.ConstraintError
    ):
        raise error


def run_check(name: str, subject: str, check: Callable[[], Iterable[Problem]]) -> list[Problem]:
    """Return the first problems of `check`. A corruption error is returned as a problem."""
    problems: list[Problem] = []
    try:
        problems.extend(islice(check(), MAX_PROBLEMS_PER_CHECK))
    except (UnavailableError, *CORRUPTION_ERRORS) as error:
        raise_unless_corruption(error)
        problems.append(Problem(name, f"{subject} can't be checked: {str(error)[:300]}", repairable=True))
    return problems


def format_value(value: object) -> str:
    text = "NULL" if value is None else repr(value)
    return text if len(text) <= 80 else f"{text[:79]}…"


def build_row_problem(
    db: Database, table: str, actual: Row | None, expected: Row | None, entry: int | None = None
) -> Problem:
    """Describe how the row `actual` of `table` differs from `expected`."""
    entry_label = "" if entry is None else f" for entry {entry}"
    if actual is None:
        message = f"The table {table} lacks a row{entry_label}: {format_value(expected)}."
    elif expected is None:
        message = f"The table {table} has a row{entry_label} that the entries don't give: {format_value(actual)}."
    elif len(actual) != len(expected):
        message = f"The table {table} has {len(actual)} columns, not {len(expected)}."
    else:
        index = next(index for index, value in enumerate(actual) if value != expected[index])
        row = f"the row{entry_label}" if entry_label else f"the row {format_value(actual)}"
        message = (
            f"In {row}, {table}.{db.list_columns(table)[index]} is {format_value(actual[index])}, "
            f"but the entries give {format_value(expected[index])}."
        )
    return Problem("tables", message, entry, repairable=True)


def find_first_difference(
    db: Database, table: str, actual: Iterable[Row], expected: Iterable[Row]
) -> Iterator[Problem]:
    """Yield a problem for the first mismatch of two equally ordered row streams."""
    for row, expected_row in zip_longest(actual, expected):
        if row != expected_row:
            yield build_row_problem(db, table, row, expected_row)
            return
