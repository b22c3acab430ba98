"""Read another program's SQLite database without modifying it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final, NamedTuple, Self

import apsw

from owl_ledger.model.errors import InvalidInputError

SQLITE_MAGIC: Final = b"SQLite format 3\0"
_WAL_FORMAT: Final = b"\x02"


class OwlRow(NamedTuple):
    id: int
    timestamp: str
    tool: str
    args: str
    result: str
    status: str
    agent: str


class ExternalDatabase:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()

    def __enter__(self) -> Self:
        # Without `immutable`, a reader leaves -wal and -shm files next to a closed WAL database.
        is_closed = not os.path.exists(f"{self._path}-wal") and not os.path.exists(f"{self._path}-journal")
        uri = self._path.as_uri() + ("?immutable=1" if is_closed and self._is_wal() else "")
        try:
            self._connection = apsw.Connection(uri, apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)
        except apsw.Error as error:
            raise InvalidInputError(f"The database can't be opened: {error}.") from None
        self._connection.set_busy_timeout(5000)
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close(force=True)

    def _is_wal(self) -> bool:
        with self._path.open("rb") as file:
            return file.read(19)[18:] == _WAL_FORMAT

    def iterate_rows(self, sql: str, *params: Any) -> Iterator[Any]:
        try:
            yield from self._connection.execute(sql, params)
        except (apsw.Error, UnicodeDecodeError) as error:
            raise InvalidInputError(f"The database can't be read: {error}.") from None

    def list_columns(self, table: str) -> set[str]:
        return {name for (name,) in self.iterate_rows("SELECT name FROM pragma_table_info(?)", table)}

    def count_owl_rows(self) -> int:
        return int(next(self.iterate_rows("SELECT count(*) FROM ledger"))[0])

    def iterate_owl_rows(self) -> Iterator[OwlRow]:
        text_columns = ", ".join(f"CAST(coalesce({name}, '') AS TEXT)" for name in OwlRow._fields[1:])
        return map(OwlRow._make, self.iterate_rows(f"SELECT id, {text_columns} FROM ledger ORDER BY id"))

    def list_openclaw_sessions(self) -> list[tuple[str, str]]:
        """Return each transcript's id and session key, oldest first."""
        table = "session_windows" if self.list_columns("session_windows") else "sessions"
        return list(self.iterate_rows(f"SELECT session_id, session_key FROM {table} ORDER BY created_at, session_id"))

    def iterate_openclaw_events(self, session_id: str) -> Iterator[str | bytes]:
        """Yield a transcript's events. A bytes value is zstd-compressed."""
        has_zstd = "event_zstd" in self.list_columns("transcript_events")
        event = "coalesce(event_json, event_zstd)" if has_zstd else "event_json"
        sql = f"SELECT {event} FROM transcript_events WHERE session_id = ? ORDER BY seq"
        return (line for (line,) in self.iterate_rows(sql, session_id))

    def count_openclaw_resets(self, session_id: str) -> int:
        sql = """SELECT count(*) FROM transcript_events WHERE session_id = ?
                 AND CASE WHEN json_valid(event_json) THEN json_extract(event_json, '$.type') END = 'reset'"""
        return int(next(self.iterate_rows(sql, session_id))[0])

    def iterate_openclaw_archives(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and content of each transcript archived in the database."""
        for table in ("session_transcript_archives", "session_transcript_cold_archives"):
            if self.list_columns(table):
                yield from self.iterate_rows(
                    f"SELECT archive_name, archive_blob FROM {table} WHERE archive_blob IS NOT NULL"
                )
