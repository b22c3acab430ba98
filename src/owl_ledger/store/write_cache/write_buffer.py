"""Pending writes, and the multi-row statements that send them to PostgreSQL."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Final

from owl_ledger.store.database import Database, Row
from owl_ledger.store.sqlite import SqliteDatabase
from owl_ledger.store.write_cache.tables import AGGREGATE_TABLES, MUTABLE_TABLES, load_table_schemas

_ARRAY_TYPES: Final = {"INTEGER": "bigint[]", "TEXT": "text[]", "BLOB": "bytea[]"}


def _build_unnest(table: str, columns: Sequence[str]) -> str:
    """Return a query with one array parameter for each column, so that one plan serves every row count."""
    column_types = load_table_schemas()[table].column_types
    return "SELECT " + ", ".join(f"unnest(?::{_ARRAY_TYPES[column_types[name]]}) AS {name}" for name in columns)


@cache
def _build_insert(table: str, conflict_clause: str) -> str:
    columns = list(load_table_schemas()[table].column_types)
    return f"INSERT INTO {table} {_build_unnest(table, columns)}{conflict_clause}"


@cache
def _build_upsert(table: str) -> str:
    schema = load_table_schemas()[table]
    assignments = [f"{name} = excluded.{name}" for name in schema.column_types if name not in schema.key_columns]
    action = f"UPDATE SET {', '.join(assignments)}" if assignments else "NOTHING"
    return _build_insert(table, f" ON CONFLICT ({', '.join(schema.key_columns)}) DO {action}")


@cache
def _build_delete(table: str) -> str:
    """The scalar subquery forces an index probe for each key, whatever the table's statistics."""
    columns = load_table_schemas()[table].key_columns
    condition = " AND ".join(f"t.{name} = batch.{name}" for name in columns)
    row_ids = f"SELECT (SELECT ctid FROM {table} t WHERE {condition}) FROM ({_build_unnest(table, columns)}) batch"
    return f"DELETE FROM {table} WHERE ctid = ANY (ARRAY({row_ids}))"


class WriteBuffer:
    """Records the net changes of `replica`'s mutable tables through triggers, and queues inserts into the others."""

    def __init__(self, replica: SqliteDatabase, remote: Database) -> None:
        self._replica, self._remote = replica, remote
        self._changes: defaultdict[str, dict[Row, Row | None]] = defaultdict(dict)  # None is a deleted row.
        self._inserts: dict[str, tuple[str, list[Sequence[object]]]] = {}  # By table: the conflict clause and rows.
        self._is_tracking = True
        for table in MUTABLE_TABLES:
            self._create_triggers(table)

    def _create_triggers(self, table: str) -> None:
        schema, changes = load_table_schemas()[table], self._changes[table]

        def track_row(is_deleted: int, *row: object) -> None:
            if self._is_tracking:
                changes[schema.get_key(row)] = None if is_deleted else row

        self._replica.connection.create_scalar_function(f"track_{table}", track_row)  # type: ignore[arg-type]
        old, new = (", ".join(f"{version}.{name}" for name in schema.column_types) for version in ("old", "new"))
        is_moved = " OR ".join(f"old.{name} <> new.{name}" for name in schema.key_columns)
        track_old, track_new = f"SELECT track_{table}(1, {old})", f"SELECT track_{table}(0, {new})"
        for event, body in (
            ("INSERT", track_new),
            ("UPDATE", f"{track_old} WHERE {is_moved}; {track_new}"),
            ("DELETE", track_old),
        ):
            self._replica.execute(f"CREATE TEMP TRIGGER {table}_{event} AFTER {event} ON {table} BEGIN {body}; END")

    def has_changes(self, tables: Collection[str]) -> bool:
        return any(table in self._inserts or self._changes.get(table) for table in tables)

    def get_insert_queue(self, table: str, conflict_clause: str) -> list[Sequence[object]] | None:
        """Return None if rows with another conflict clause are pending."""
        pending_clause, rows = self._inserts.get(table) or self._inserts.setdefault(table, (conflict_clause, []))
        return rows if pending_clause == conflict_clause else None

    def load_rows(self, table: str, rows: list[Row]) -> None:
        """Copy committed `rows` to the replica, except those that a pending change supersedes."""
        schema, changes = load_table_schemas()[table], self._changes[table]
        if rows := [row for row in rows if not changes or schema.get_key(row) not in changes]:
            with self.suspend_tracking():
                self._replica.execute_many(
                    f"INSERT OR IGNORE INTO {table} VALUES ({','.join('?' * len(rows[0]))})", rows
                )

    @contextmanager
    def suspend_tracking(self) -> Iterator[None]:
        self._is_tracking = False
        try:
            yield
        finally:
            self._is_tracking = True

    def discard_table(self, table: str) -> None:
        """Delete the replica's rows and the pending changes of `table`."""
        with self.suspend_tracking():
            self._replica.execute(f"DELETE FROM {table}")
        self._changes[table].clear()
        self._inserts.pop(table, None)

    def flush_tables(self, tables: Collection[str]) -> None:
        """Send the changes of `tables` without waiting. Tables have no foreign keys, so their order is free."""
        for table in tables:
            if changes := self._changes.get(table):
                self._send_rows(_build_delete(table), [key for key, row in changes.items() if row is None])
                self._send_rows(_build_upsert(table), [row for row in changes.values() if row])
                changes.clear()
            elif table in self._inserts:
                conflict_clause, rows = self._inserts.pop(table)
                if table in AGGREGATE_TABLES:
                    rows += self._replica.fetch_all(f"SELECT * FROM {table}")
                    self.discard_table(table)
                self._send_rows(_build_insert(table, conflict_clause), rows)

    def _send_rows(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        if rows:
            self._remote.execute(sql, list(zip(*rows, strict=True)))
