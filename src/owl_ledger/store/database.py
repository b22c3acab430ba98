"""The database protocol. SQL is written once for both drivers, with `?` placeholders.

A driver also provides the SQL functions `exact_add(a, b)`, on decimal text, and `instr(text, part)`.
It raises every failure as UnavailableError.
"""

from collections.abc import Generator, Iterable, Sequence
from typing import Any, Final, Protocol

type Row = tuple[Any, ...]

# Hosts time a hook out after about ten seconds.
LOCK_TIMEOUT_SECONDS: Final = 4.0
# An ordinary call is spooled rather than delayed any longer.
SHORT_LOCK_TIMEOUT_SECONDS: Final = 0.1


class Database(Protocol):
    is_local: bool  # A SQLite file, with a JSONL mirror in the same home.

    def fetch_all(self, sql: str, params: Sequence[object] = ()) -> list[Row]: ...

    def iterate_rows(self, sql: str, params: Sequence[object] = ()) -> Generator[Row]:
        """Yield rows in constant memory. Other statements may run during iteration."""

    def execute(self, sql: str, params: Sequence[object] = ()) -> None: ...

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None: ...

    def begin_write(self, *, durable: bool, short_timeout: bool = False) -> None:
        """Acquire the write lock. A `durable` commit is synced to disk; any other survives a killed process.

        `short_timeout` applies to a local database only: a shared one is normally contended.
        """

    def begin_read(self) -> None:
        """Start a snapshot that does not block writers."""

    def commit(self) -> None: ...

    def rollback(self) -> None: ...

    def get_schema_version(self) -> int:
        """Return the number of applied migrations."""

    def initialize(self) -> None:
        """Prepare an empty database, outside any transaction."""

    def apply_migration(self, script: str, version: int) -> None:
        """Run one migration, written in SQLite's dialect, inside the open transaction."""

    def has_table(self, name: str) -> bool: ...

    def list_columns(self, table: str) -> list[str]: ...

    def enable_secure_delete(self) -> None:
        """Overwrite deleted content, where the driver supports it."""

    def reclaim_space(self, *, vacuum: bool) -> None:
        """Discard old page copies after a committed bulk deletion, where the driver supports it."""

    def close(self) -> None: ...


def count_entries(db: Database) -> int:
    return int(db.fetch_all("SELECT coalesce(max(seq) + 1, 0) FROM entries")[0][0])
