"""The ledger in one SQLite file, through apsw, in WAL mode."""

import os
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from decimal import Decimal
from typing import Any
lazy from urllib.parse import quote

import apsw

from owl_ledger.model.errors import UnavailableError
from owl_ledger.model.money import EXACT, format_decimal
from owl_ledger.store.database import LOCK_TIMEOUT_SECONDS, SHORT_LOCK_TIMEOUT_SECONDS, Row
from owl_ledger.store.home import Home

_NEARLY_FULL_BYTES = 1 << 16


def _add_exact(*amounts: Any) -> str:
    return format_decimal(EXACT.add(Decimal(amounts[0]), Decimal(amounts[1])))


class BusyHandler:
    """Poll for a lock at short intervals. SQLite's own back-off reaches 100 ms, which starves a writer."""

    deadline = 0.0
    is_short_timeout = is_short_timeout_requested = False
    short_timeout_until = 0.0  # After one timeout, queued calls fail fast.

    def __call__(self, retry_count: int) -> bool:
        now = time.monotonic()
        if retry_count == 0:
            self.is_short_timeout = self.is_short_timeout_requested or now < self.short_timeout_until
            self.deadline = now + (SHORT_LOCK_TIMEOUT_SECONDS if self.is_short_timeout else LOCK_TIMEOUT_SECONDS)
        if now >= self.deadline:
            if not self.is_short_timeout:
                self.short_timeout_until = now + LOCK_TIMEOUT_SECONDS
            return False
        time.sleep(0.0005 if retry_count < 400 else 0.005)
        return True


def _connect(home: Home, *, read_only: bool) -> apsw.Connection:
    if not read_only:
        if not os.path.exists(home.database):
            home.create_directory()
        return apsw.Connection(home.database)
    if os.access(home.path, os.W_OK) or os.path.exists(f"{home.database}-wal"):
        return apsw.Connection(home.database, apsw.SQLITE_OPEN_READONLY)
    # In a read-only directory, SQLite cannot create its shared-memory file.
    uri = f"file:{quote(os.fsencode(home.database))}?immutable=1"
    return apsw.Connection(uri, apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI)


def _describe_error(error: Exception, home: Home) -> str:
    """Return the filesystem cause behind SQLite's generic "disk I/O error" or "unable to open"."""
    if isinstance(error, apsw.IOError | apsw.CantOpenError | apsw.ReadOnlyError) and os.path.isdir(home.path):
        disk = os.statvfs(home.path)
        if disk.f_flag & os.ST_RDONLY:
            return "its disk is read-only"
        if disk.f_blocks and disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES:
            return "its disk is full"
        if not os.access(home.path, os.W_OK):
            return "this user may not write to its directory"
    return str(error)


class SqliteDatabase:
    is_local = True

    def __init__(self, home: Home, *, read_only: bool = False, scratch: bool = False) -> None:
        """A `scratch` database is private and temporary, and stays in memory while it is small."""
        self._home = home
        self._durable: bool | None = None
        try:
            self.connection = apsw.Connection("") if scratch else _connect(home, read_only=read_only)
        except apsw.Error as error:
            raise self._build_unavailable_error(error) from None
        self._busy_handler = BusyHandler()
        self.connection.set_busy_handler(self._busy_handler)
        self.connection.create_scalar_function("exact_add", _add_exact, 2, deterministic=True)
        self._cursor: Any = self.connection.cursor()

    def _build_unavailable_error(self, error: Exception) -> UnavailableError:
        return UnavailableError(
            f"The ledger {self._home.database} can't be used: {_describe_error(error, self._home)}."
        )

    def fetch_all(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        try:
            rows: list[Row] = self._cursor.execute(sql, params).fetchall()
        except apsw.Error as error:
            raise self._build_unavailable_error(error) from None
        return rows

    def iterate_rows(self, sql: str, params: Sequence[Any] = ()) -> Generator[Row]:
        try:
            yield from self.connection.execute(sql, params)
        except apsw.Error as error:
            raise self._build_unavailable_error(error) from None

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        try:
            self._cursor.execute(sql, params)
        except apsw.Error as error:
            raise self._build_unavailable_error(error) from None

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            self._cursor.executemany(sql, rows)
        except apsw.Error as error:
            raise self._build_unavailable_error(error) from None

    def begin_write(self, *, durable: bool, short_timeout: bool = False) -> None:
        if durable is not self._durable:
            if self._durable is None:  # A few pages dominate the WAL, so a longer WAL needs fewer page writes.
                self.fetch_all("PRAGMA wal_autocheckpoint = 4000")
            # On macOS only a full sync reaches the disk.
            self.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
            if durable and os.uname().sysname == "Darwin":
                self.execute("PRAGMA fullfsync = ON")
            self._durable = durable
        self._busy_handler.is_short_timeout_requested = short_timeout
        try:
            self.execute("BEGIN IMMEDIATE")
        finally:
            self._busy_handler.is_short_timeout_requested = False

    def begin_read(self) -> None:
        self.execute("BEGIN")

    def commit(self) -> None:
        self.execute("COMMIT")

    def rollback(self) -> None:
        if self.connection.in_transaction:  # A full disk has rolled back already.
            self.execute("ROLLBACK")

    def get_schema_version(self) -> int:
        return int(self.fetch_all("PRAGMA user_version")[0][0])

    def initialize(self) -> None:
        try:  # OWL creates both world-readable.
            os.chmod(self._home.path, 0o700)
            os.chmod(self._home.database, 0o600)
        except OSError as error:
            raise self._build_unavailable_error(error) from None
        # SQLite does not call the busy handler for this lock, and first calls are often concurrent.
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while True:
            try:
                self.fetch_all("PRAGMA journal_mode = WAL")
                return
            except UnavailableError as error:
                if not isinstance(error.__context__, apsw.BusyError) or time.monotonic() > deadline:
                    raise
                time.sleep(0.005)

    def apply_migration(self, script: str, version: int) -> None:
        self.execute(f"{script}; PRAGMA user_version = {version:d}")

    def has_table(self, name: str) -> bool:
        return bool(self.fetch_all("SELECT 1 FROM sqlite_master WHERE type = 'table' AND name = ?", (name,)))

    def list_columns(self, table: str) -> list[str]:
        return [name for (name,) in self.fetch_all("SELECT name FROM pragma_table_info(?)", (table,))]

    def enable_secure_delete(self) -> None:
        self.fetch_all("PRAGMA secure_delete = ON")

    def reclaim_space(self, *, vacuum: bool) -> None:
        if vacuum:
            self.execute("VACUUM")
        self.fetch_all("PRAGMA wal_checkpoint(TRUNCATE)")

    def truncate_wal(self) -> bool:
        """Move all commits to the database file. Return False, without waiting, if another connection prevents it."""
        self.connection.set_busy_handler(None)
        try:
            self.connection.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        except apsw.Error:
            return False
        finally:
            self.connection.set_busy_handler(self._busy_handler)
        return True

    def copy_to(self, home: Home) -> None:
        """Copy one snapshot page by page, including any corruption, to a new database in `home`."""
        try:
            with closing(_connect(home, read_only=False)) as copy:
                os.chmod(home.database, 0o600)
                with copy.backup("main", self.connection, "main") as backup:
                    backup.step()
        except apsw.Error as error:
            raise UnavailableError(f"The ledger can't be copied to {home.path}: {error}.") from None

    def close(self) -> None:
        self.connection.close(force=True)
