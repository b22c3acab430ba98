"""The ledger in PostgreSQL, through psycopg.

Writers share one lock, so round trips per transaction bound throughput. Statements are therefore prepared and
sent in libpq's pipeline mode: one that returns no rows is batched with the next one that does.
"""

import re
import select
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import lru_cache
from itertools import count
from typing import Any, Final, cast

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.pq import DiagnosticField, ExecStatus, PGconn, Ping
from psycopg.pq.abc import PGresult
from psycopg.types.numeric import IntLoader

from owl_ledger.model.errors import ConfigurationError, UnavailableError
from owl_ledger.store.database import LOCK_TIMEOUT_SECONDS, Row

type CommitCallback = Callable[[UnavailableError | None], None]

_DEFAULTS: Final = {
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "fallback_application_name": "owl-ledger",
}
# The SQL fixes its indexes and join order, so a plan for an empty ledger must stay valid for a large one.
# A stalled writer loses the lock. An acknowledged commit must survive a database crash.
_SESSION_SETTINGS: Final = f"""
    SET enable_seqscan = off; SET enable_hashjoin = off; SET enable_mergejoin = off; SET enable_material = off;
    SET jit = off; SET plan_cache_mode = force_generic_plan; SET client_min_messages = error;
    SET lock_timeout = {LOCK_TIMEOUT_SECONDS * 1000:.0f}; SET idle_in_transaction_session_timeout = '60s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"""
# Each schema is a separate ledger with a separate lock.
_LOCK: Final = """
    SELECT pg_advisory_xact_lock(x'6f776c'::int, hashtext(coalesce(current_schema(), ''))),
           set_config('synchronous_commit', 'off', true)"""
# COMMIT releases the lock without a sync. This minimal write then waits for the WAL, which is flushed in order,
# so concurrent writers share one sync.
_WAIT_FOR_DISK: Final = "SELECT setval('disk_wait', 1)"
# Every write changes the position: one that appends no entry rewrites the row of `schema_version` instead.
_GET_POSITION: Final = """
    SELECT concat((SELECT concat(seq, leaf) FROM entries ORDER BY seq DESC LIMIT 1), '/', xmin) AS log_position
    FROM schema_version LIMIT 1"""
_ADVANCE_POSITION: Final = "UPDATE schema_version SET version = version"
_PRELUDE: Final = """
    CREATE TABLE schema_version (version BIGINT NOT NULL);
    INSERT INTO schema_version VALUES (0);
    CREATE SEQUENCE disk_wait;
    CREATE FUNCTION exact_add(text, text) RETURNS text LANGUAGE sql IMMUTABLE
        RETURN trim_scale($1::numeric + $2::numeric)::text;
    CREATE FUNCTION instr(text, text) RETURNS integer LANGUAGE sql IMMUTABLE RETURN strpos($1, $2)"""
_TYPES: Final = {"INTEGER": "BIGINT", "BLOB": "BYTEA", "TEXT": 'TEXT COLLATE "C"', "WITHOUT ROWID": ""}
_MIN_SERVER_VERSION: Final = 14
_BATCH_SIZE: Final = 500  # Rows in one fetch, and statements in one send.
_MAX_PREPARED: Final = 500


class RolledBackError(UnavailableError):
    """PostgreSQL rejected a statement, so its transaction is known not to have committed."""


@lru_cache(maxsize=_MAX_PREPARED)
def _number_placeholders(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"'[^']*'|\?", lambda match: f"${next(numbers)}" if match[0] == "?" else match[0], sql).encode()


def _encode_parameter(value: Any) -> bytes | None:
    if isinstance(value, str):  # Same escaping as `rows.to_index_key`: libpq truncates at a NUL.
        return (value.replace("\0", "\\0") if "\0" in value else value).encode("utf-8", "backslashreplace")
    if isinstance(value, int):
        return b"%d" % value
    if isinstance(value, tuple):
        return _encode_array(value)
    return None if value is None else b"\\x" + value.hex().encode()


def _encode_array(values: tuple[Any, ...]) -> bytes:
    types = set(map(type, values))
    if types == {int}:
        return b"{%b}" % ",".join(map(str, values)).encode()
    if types == {str} and (text := "\0".join(values)).count("\0") < len(values):  # No value contains the separator.
        data = _escape_array_element(text.encode("utf-8", "backslashreplace"))
        return b'{"%b"}' % data.replace(b"\0", b'","')
    elements = [
        b"NULL" if value is None else b'"%b"' % _escape_array_element(_encode_parameter(value) or b"")
        for value in values
    ]
    return b"{%b}" % b",".join(elements)


def _escape_array_element(data: bytes) -> bytes:
    return data.replace(b"\\", b"\\\\").replace(b'"', b'\\"')


def _parse_connection_url(url: str) -> dict[str, Any]:
    """Return libpq parameters. libpq's own error is suppressed, because it can quote the password."""
    try:
        parameters = conninfo_to_dict(url)
    except psycopg.Error, UnicodeError:
        parameters = {}
    if not parameters or any("@" in str(parameters.get(name, "")) for name in ("host", "port", "dbname")):
        raise ConfigurationError(
            "OWL_DATABASE_URL is not a PostgreSQL address. Write it as postgresql://USER:PASSWORD@HOST/DATABASE, "
            "with any @ / % or space in the password percent-encoded."
        )
    if "," in str(parameters.get("host", "")):  # Otherwise libpq may pick a standby.
        parameters.setdefault("target_session_attrs", "primary")
    return {**_DEFAULTS, **parameters, "client_encoding": "UTF8"}


def is_server_down(url: str) -> bool:
    """Return True if the server does not accept connections. Credentials are not checked."""
    return PGconn.ping(make_conninfo(**_parse_connection_url(url)).encode()) in (Ping.NO_RESPONSE, Ping.REJECT)


def _build_unavailable_error(cause: object, error_type: type[UnavailableError] = UnavailableError) -> UnavailableError:
    first_line = str(cause).strip().partition("\n")[0].rstrip(".")
    return error_type(f"The ledger's database can't be used: {first_line}.")


def _require_dedicated_backend(connection: psycopg.Connection[Any], settings: dict[str, Any]) -> None:
    """Refuse a pooler in transaction mode, before a session setting can leak into its pool."""

    def fetch_backend_pid(connection: psycopg.Connection[Any]) -> int:
        return int(connection.execute("SELECT pg_backend_pid()", prepare=False).fetchall()[0][0])

    if (backend_pid := fetch_backend_pid(connection)) == connection.info.backend_pid:
        return  # A pooler sends its own process id at login.
    with psycopg.connect(**settings) as other:  # Its open transaction keeps one backend busy.
        if fetch_backend_pid(other) == backend_pid or fetch_backend_pid(connection) != backend_pid:
            raise psycopg.NotSupportedError(
                "OWL_DATABASE_URL names a connection pooler in transaction mode, which cannot keep session settings "
                "or prepared statements. Connect directly, or through a pool in session mode"
            )


class _PipelineSession:
    """One connection in pipeline mode. After any error it must be closed."""

    def __init__(self, settings: dict[str, Any], *, read_only: bool) -> None:
        self.connection = psycopg.connect(autocommit=True, **settings)
        try:
            info = self.connection.info
            if info.server_version < _MIN_SERVER_VERSION * 10_000 or info.parameter_status("server_encoding") != "UTF8":
                raise psycopg.NotSupportedError(
                    f"it must be PostgreSQL {_MIN_SERVER_VERSION} or later, in UTF8 encoding"
                )
            _require_dedicated_backend(self.connection, settings)
            self.connection.execute(f"{_SESSION_SETTINGS}{'; SET default_transaction_read_only = on' * read_only}")
            self.connection.adapters.register_loader("numeric", IntLoader)  # Only sums of integers are numeric.
            self._loader = Transformer(self.connection)
            self._pgconn = self.connection.pgconn
            self._pgconn.enter_pipeline_mode()
        except BaseException:
            self.connection.close()
            raise
        self._poller = select.poll()
        self._poller.register(self._pgconn.socket, select.POLLIN)
        self._prepared: dict[str, bytes] = {}
        self._statement_numbers = count()
        self.pending_count = 0

    def is_readable(self) -> bool:
        """An idle connection is readable only when the server terminates it."""
        return bool(self._poller.poll(0))

    def send(self, sql: str, params: Sequence[object], *, once: bool = False) -> None:
        values = [_encode_parameter(value) for value in params]
        name = self._prepared.get(sql)
        if name is None and not once and len(self._prepared) < _MAX_PREPARED:
            name = self._prepared[sql] = b"owl%d" % next(self._statement_numbers)
            self._pgconn.send_prepare(name, _number_placeholders(sql))
        if name is None:
            self._pgconn.send_query_params(_number_placeholders(sql), values)
        else:
            self._pgconn.send_query_prepared(name, values)
        self.pending_count += 1

    def flush(self) -> None:
        """Make the server run all pending statements. `receive_results` must follow."""
        self._pgconn.pipeline_sync()
        while self._pgconn.flush():
            self._poller.modify(self._pgconn.socket, select.POLLIN | select.POLLOUT)
            self._consume_input()
            self._poller.modify(self._pgconn.socket, select.POLLIN)

    def receive_results(self) -> list[PGresult]:
        results: list[PGresult] = []
        while (result := self._read_next_result()).status != ExecStatus.PIPELINE_SYNC:
            if result.status == ExecStatus.FATAL_ERROR:
                message = result.get_error_message().removeprefix("ERROR:")
                # After a statement's error the server skips the rest. After a lost connection it may have run them.
                is_rejected = result.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) == b"ERROR"
                if is_rejected and all(earlier.command_status != b"COMMIT" for earlier in results):
                    raise _build_unavailable_error(message, RolledBackError)
                raise psycopg.DatabaseError(message)
            results.append(result)
        self.pending_count = 0
        return results

    def load_rows(self, result: PGresult) -> list[Row]:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)

    def _read_next_result(self) -> PGresult:
        for _ in range(2):  # None ends each statement's results.
            while self._pgconn.is_busy():
                self._consume_input()
            if (result := self._pgconn.get_result()) is not None:
                return result
        raise psycopg.OperationalError("the connection was lost")

    def _consume_input(self) -> None:
        self._poller.poll()
        self._pgconn.consume_input()


class PostgresDatabase:
    is_local = False

    def __init__(self, url: str, *, read_only: bool = False) -> None:
        self._settings = _parse_connection_url(url)
        self._read_only = read_only
        self._session: _PipelineSession | None = None
        self._in_transaction = self._is_writing = False
        self._has_written = self._has_advanced_position = self._tracks_position = False
        self.position: bytes | None = None
        self._pending_commit: tuple[_PipelineSession, CommitCallback] | None = None
        self._cursors = count()

    def _ensure_session(self) -> _PipelineSession:
        """Return the session. A closed connection is reopened only between transactions."""
        session = self._session
        if self._in_transaction:
            if session is None:
                raise _build_unavailable_error("the transaction was lost")
        elif session is None or (not session.pending_count and session.is_readable()):
            self._disconnect()
            session = self._session = _PipelineSession(self._settings, read_only=self._read_only)
        return session

    def _send_statement(self, sql: str, params: Sequence[object] = (), *, wait: bool, once: bool = False) -> list[Row]:
        self.finish_commit()
        try:
            session = self._ensure_session()
            session.send(sql, params, once=once)
            if not wait and session.pending_count < _BATCH_SIZE:
                return []
            session.flush()
            return self._receive_rows(session)
        except BaseException as error:
            raise self._abort_session(error) from None

    def _receive_rows(self, session: _PipelineSession) -> list[Row]:
        """Return the rows of the last pending statement."""
        results = session.receive_results()
        for result in results if self._tracks_position else ():
            if result.nfields == 1 and result.fname(0) == b"log_position":
                self.position = result.get_value(0, 0)
        return session.load_rows(results[-1])

    def _abort_session(self, error: BaseException) -> BaseException:
        """Return the error to raise. Also after an interrupt, pending results would desynchronize the pipeline."""
        self._disconnect()
        return _build_unavailable_error(error) if isinstance(error, psycopg.Error) else error

    def fetch_all(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        return self._send_statement(sql, params, wait=True)

    def iterate_rows(self, sql: str, params: Sequence[object] = ()) -> Generator[Row]:
        rows = self.fetch_all(f"SELECT * FROM ({sql}) AS few LIMIT {_BATCH_SIZE}", params)
        if len(rows) < _BATCH_SIZE:  # Most results are small, and a cursor is planned on every use.
            yield from rows
            return
        name, is_holdable = f"stream{next(self._cursors)}", not self._in_transaction
        self._send_statement(
            f"DECLARE {name} CURSOR {'WITH HOLD' * is_holdable} FOR {sql}", params, wait=True, once=True
        )
        session = self._session
        try:
            while rows := self._send_statement(f"FETCH {_BATCH_SIZE} FROM {name}", wait=True, once=True):
                yield from rows
        finally:
            if is_holdable and self._session is session:  # Any other ends with its transaction.
                self._send_statement(f"CLOSE {name}", wait=True, once=True)

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self._has_written = True
        self._has_advanced_position |= sql.startswith("INSERT INTO entries ")
        self._send_statement(sql, params, wait=not self._in_transaction)

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        for row in rows:
            self.execute(sql, row)

    def _begin(self, sql: str, *, is_writing: bool) -> None:
        self._send_statement(sql, wait=False)
        self._in_transaction, self._is_writing = True, is_writing
        self._has_written = self._has_advanced_position = False

    def begin_write(self, *, durable: bool, short_timeout: bool = False) -> None:
        """Every commit is synced. A `durable` one waits for the lock here, so its timestamp is read under it."""
        self._begin("BEGIN ISOLATION LEVEL READ COMMITTED", is_writing=True)
        try:
            self._send_statement(_LOCK, wait=durable)
        except BaseException:
            self._in_transaction = False
            raise

    def begin_read(self) -> None:
        self._begin("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", is_writing=False)

    def _advance_position(self) -> None:
        if self._in_transaction and self._is_writing and self._has_written and not self._has_advanced_position:
            self._has_advanced_position = True
            self._send_statement(_ADVANCE_POSITION, wait=False)

    def request_position(self, *, wait: bool) -> None:
        """Update `position`, which changes with every write transaction, including the open one.

        Without `wait`, the next statement that waits completes the update in its round trip.
        """
        self.finish_commit()
        self._advance_position()
        self.position, self._tracks_position = None, True
        self._send_statement(_GET_POSITION, wait=wait)

    def commit(self) -> None:
        try:
            self._advance_position()
            self._send_statement("COMMIT", wait=not self._is_writing)
            if self._is_writing:
                self.fetch_all(_WAIT_FOR_DISK)
        finally:
            self._in_transaction = False

    def start_commit(self, on_result: CommitCallback) -> None:
        """Commit a write transaction without waiting. The next statement, or `finish_commit`, calls `on_result`."""
        try:
            self._advance_position()
            self._send_statement("COMMIT", wait=False)
            session = self._ensure_session()
            session.send(_WAIT_FOR_DISK, ())
            session.flush()
        except BaseException as error:
            raise self._abort_session(error) from None
        finally:
            self._in_transaction = False
        self._pending_commit = session, on_result

    @property
    def is_committing(self) -> bool:
        return self._pending_commit is not None

    def finish_commit(self, *, wait: bool = True) -> None:
        """Report the outcome of `start_commit`: None once it is on disk. Without `wait`, only if it has arrived."""
        if self._pending_commit is None or not (wait or self._pending_commit[0].is_readable()):
            return
        (session, on_result), self._pending_commit = self._pending_commit, None
        try:
            self._receive_rows(session)
        except (psycopg.Error, UnavailableError) as error:
            on_result(cast("UnavailableError", self._abort_session(error)))
        else:
            on_result(None)

    def rollback(self) -> None:
        try:
            if self._in_transaction:
                self.fetch_all("ROLLBACK")
        except UnavailableError:  # The connection is gone, and the transaction with it.
            pass
        finally:
            self._in_transaction = False

    def get_schema_version(self) -> int:
        return self.fetch_all("SELECT version FROM schema_version")[0][0] if self.has_table("schema_version") else 0

    def initialize(self) -> None:
        pass

    def apply_migration(self, script: str, version: int) -> None:
        script = re.sub(rf"--.*|\b({'|'.join(_TYPES)})\b", lambda match: _TYPES.get(match[0], ""), script)
        for statement in f"{_PRELUDE * (version == 1)}; {script}".split(";"):
            if statement.strip():
                self._send_statement(statement, wait=False, once=True)
        self.execute("UPDATE schema_version SET version = ?", (version,))

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = ?"
        return bool(self.fetch_all(sql, (name,)))

    def list_columns(self, table: str) -> list[str]:
        sql = "SELECT attname FROM pg_attribute WHERE attrelid = to_regclass(?) AND attnum > 0 AND NOT attisdropped"
        return [name for (name,) in self.fetch_all(f"{sql} ORDER BY attnum", (table,))]

    def enable_secure_delete(self) -> None:
        pass

    def reclaim_space(self, *, vacuum: bool) -> None:
        """Autovacuum does this."""

    def _disconnect(self) -> None:
        session, self._session = self._session, None
        if session:
            session.connection.close()

    def close(self) -> None:
        self.finish_commit()
        self._in_transaction = False
        self._disconnect()
