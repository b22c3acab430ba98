"""A Database that runs statements on an in-memory SQLite replica of the partitions that they depend on.

The replica is valid at one log position. A speculative batch assumes that the position is current and that an
unknown key has no row, as is true of a new payment's keys. One round trip takes the write lock and validates these
assumptions, and a second writes and commits. After a misprediction the batch's results are invalid, and it runs again.
"""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from functools import cache
from typing import Any, Final, Literal

from owl_ledger.model.errors import UnavailableError
from owl_ledger.store.database import Row
from owl_ledger.store.postgres import CommitCallback, PostgresDatabase
from owl_ledger.store.scratch import create_scratch_database
from owl_ledger.store.sqlite import SqliteDatabase
from owl_ledger.store.write_cache.analysis import Dependency, StatementPlan, analyze_statement
from owl_ledger.store.write_cache.reservation_sync import synchronize_reservations
from owl_ledger.store.write_cache.tables import (
    AGGREGATE_TABLES,
    HISTORY_COLUMNS,
    MUTABLE_TABLES,
    PARTITION_COLUMNS,
    RESERVATION_TABLES,
    load_table_schemas,
)
from owl_ledger.store.write_cache.write_buffer import WriteBuffer

type _Index = tuple[str, str]  # A table and a column.

_TARGET_TABLE: Final = re.compile(r"\s*(?:INSERT INTO|UPDATE|DELETE FROM) (\w+)")
_STATE_TABLE: Final = frozenset(("state",))
_MAX_LOADED_ROWS: Final = 4000  # Of one load. Statements on a larger partition run in PostgreSQL.
_MAX_AGE_SECONDS: Final = 5.0  # Bounds the replica's size, and the time until a manual change is seen.
_CONTENTION_SECONDS: Final = 1.0  # After another writer's commit, the position is checked first for this long.
_MAX_REPLICA_KIB: Final = 32 * 1024  # The rest spills to a temporary file.
_MAX_KEY_HINTS: Final = 100_000  # In each of two generations.


@cache
def _build_presence_query(indexes: tuple[_Index, ...]) -> str:
    return " UNION ALL ".join(
        f"SELECT {number}, probe FROM (SELECT unnest(?::text[]) AS probe) batch "
        f"WHERE (SELECT true FROM {table} WHERE {column} = probe LIMIT 1)"
        for number, (table, column) in enumerate(indexes)
    )


@cache
def _list_key_positions(table: str) -> list[tuple[_Index, int]]:
    names = (PARTITION_COLUMNS[table],) if table in PARTITION_COLUMNS else HISTORY_COLUMNS.get(table, ())
    return [((table, name), list(load_table_schemas()[table].column_types).index(name)) for name in names]


def _is_usually_absent(table: str, key: str) -> bool:
    """False for the policy, tokens and global counters. This affects only the rate of mispredictions."""
    return (":" in key and not key.startswith("token:")) if table == "state" else bool(key)


def _create_replica() -> SqliteDatabase:
    """Return an empty database in a transaction that never ends. A rollback deletes its rows, so it has no journal."""
    replica = create_scratch_database()
    replica.commit()
    replica.fetch_all(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_MAX_REPLICA_KIB}; BEGIN")
    return replica


class CachingDatabase:
    is_local = False

    def __init__(self, remote: PostgresDatabase, observe_lock_wait: Callable[[float], None]) -> None:
        self._observe_lock_wait = observe_lock_wait
        self._remote = remote
        self._replica = _create_replica()
        self._buffer = WriteBuffer(self._replica, remote)
        self._position: bytes | None = None
        self._position_state: Literal["unknown", "assumed", "checked"] = "unknown"
        self._expiry_time = self._contention_end_time = 0.0
        self._cached_keys: defaultdict[_Index, set[str]] = defaultdict(set)  # The replica has all rows of each key.
        self._loaded: dict[Dependency, bool] = {}  # False if the partition is too large.
        self._state_results: dict[Row | None, list[Row]] = {}  # Every request reads the policy and the settings.
        self._tail_seq = 0  # The replica has all entries from this seq on, once their tail is loaded.
        self._assumed_keys: defaultdict[_Index, set[str]] = defaultdict(set)
        # Hashes of keys that are known to have rows. They include the key of every pending insert.
        self._key_hints: set[int] = set()
        self._old_key_hints: set[int] = set()
        self._is_speculative = self._is_lock_pending = False
        self.is_mispredicted = self.may_have_committed = False
        self.on_next_commit: CommitCallback | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._remote, name)

    def start_batch(self, *, is_speculative: bool) -> None:
        """Call outside a transaction, after the batch's requests have arrived."""
        self._is_speculative, self.is_mispredicted, self.may_have_committed = is_speculative, False, False
        self.on_next_commit, now = None, time.monotonic()
        is_expired = any(self._assumed_keys.values()) or now > self._expiry_time
        is_assumed = is_speculative and not is_expired and now > self._contention_end_time
        if not is_assumed:
            self._remote.finish_commit()
        if is_expired:
            self._assumed_keys.clear()
            self._position = None
        if len(self._key_hints) > _MAX_KEY_HINTS:
            self._key_hints, self._old_key_hints = set(), self._key_hints
        has_position = self._position is not None or self._remote.is_committing
        self._position_state = "assumed" if is_assumed and has_position else "unknown"

    def _query_position(self, keys_by_index: dict[_Index, set[str]]) -> tuple[bool, bool]:
        """Take the lock if it is pending. Return whether the position is current, and whether any key has a row."""
        self._remote.finish_commit()
        start_time, is_locking = time.monotonic(), self._is_lock_pending
        try:
            if is_locking:
                self._remote.begin_write(durable=False)  # Every commit is synced. This only skips a round trip.
                self._is_lock_pending = False
            self._remote.request_position(wait=not keys_by_index)
            has_present_keys = bool(keys_by_index) and self._find_present_keys(keys_by_index)
        finally:
            if is_locking:
                self._observe_lock_wait(time.monotonic() - start_time)
        self._position_state = "checked"
        is_current = self._position is not None and self._position == self._remote.position
        if self._position and not is_current:
            self._contention_end_time = time.monotonic() + _CONTENTION_SECONDS
        return is_current, has_present_keys

    def _synchronize_position(self) -> None:
        is_current, _ = self._query_position({})
        if is_current:
            return
        if self._position is None:
            self._discard_tables(load_table_schemas())
            self._expiry_time = time.monotonic() + _MAX_AGE_SECONDS
        else:  # The reservations stay, and are synchronized on their next use.
            self._replica.execute("DELETE FROM entries WHERE seq NOT IN (SELECT seq FROM holds)")
            self._discard_tables(load_table_schemas().keys() - RESERVATION_TABLES - {"entries"})
            self._loaded.clear()
        self._position = self._remote.position

    def _discard_tables(self, tables: Collection[str]) -> None:
        self._state_results.clear()
        for table in tables:
            self._buffer.discard_table(table)
        self._loaded = {partition: value for partition, value in self._loaded.items() if partition.table not in tables}
        for (table, _), keys in self._cached_keys.items():
            if table in tables:
                keys.clear()

    def validate_assumptions(self) -> None:
        """Set `is_mispredicted` and raise UnavailableError if the position has changed or an assumed key has a row."""
        assumed_keys = {index: keys for index, keys in self._assumed_keys.items() if keys}
        if self._position_state == "assumed":
            is_current, has_present_keys = self._query_position(assumed_keys)
            self.is_mispredicted |= has_present_keys or not is_current
        elif assumed_keys:
            self.is_mispredicted |= self._find_present_keys(assumed_keys)
        self._assumed_keys.clear()
        if self.is_mispredicted:
            self._position = None
            raise UnavailableError("The cached state is out of date.")

    def _find_present_keys(self, keys_by_index: dict[_Index, set[str]]) -> bool:
        """Add each key that has a row to the hints, and return whether there is one."""
        indexes = tuple(sorted(keys_by_index))
        keys = [tuple(keys_by_index[index]) for index in indexes]
        rows = self._remote.fetch_all(_build_presence_query(indexes), keys)
        self._key_hints.update(hash((indexes[number], key)) for number, key in rows)
        return bool(rows)

    def _load_dependencies(self, plan: StatementPlan, params: Sequence[Any]) -> bool:
        """Return whether the replica now has every row that the statement depends on."""
        if plan.dependencies is None:
            return False
        if self._position_state == "unknown":
            self._synchronize_position()
        for dependency in plan.dependencies:
            table, match_type, column, operands = dependency
            if match_type == "equal":
                cached_keys = self._cached_keys[table, column]
                for operand in operands:
                    key: Any = params[operand] if type(operand) is int else operand
                    if not (key in cached_keys or key is None or self._load_key((table, column), key)):
                        return False
                continue
            if operands:
                bounds = tuple(params[operand] for operand in operands)  # type: ignore[index]
                dependency = dependency._replace(operands=() if match_type == "tail" else bounds)
            if dependency not in self._loaded:
                self._loaded[dependency] = self._load_partition(dependency)
            if not self._loaded[dependency] or (match_type == "tail" and operands and bounds[0] < self._tail_seq):
                return False
        return True

    def _load_key(self, index: _Index, key: str) -> bool:
        table, column = index
        if "\0" in key:  # PostgreSQL compares an escaped form.
            return False
        hint = hash((index, key))
        is_present = hint in self._key_hints or hint in self._old_key_hints
        if self._is_speculative and not is_present and _is_usually_absent(table, key):
            self._assumed_keys[index].add(key)
        elif table in HISTORY_COLUMNS:
            if is_present or self._find_present_keys({index: {key}}):
                return False
        elif self._load_rows(table, f"WHERE {column} = ?", key) is None:
            return False
        self._cached_keys[index].add(key)
        return True

    def _load_partition(self, partition: Dependency) -> bool:
        table, match_type, column, bounds = partition
        if match_type == "range":
            return self._load_rows(table, f"WHERE {column} > ? AND {column} < ?", *bounds) is not None
        if match_type == "any":
            self._flush_tables((table,))
            return self._load_rows(table, f"WHERE {column} IS NOT NULL ORDER BY {column}", limit=1) is not None
        if match_type == "tail":
            self._flush_tables((table,))
            rows = self._load_rows(table, "ORDER BY seq DESC", limit=1)
            self._tail_seq = rows[0][0] if rows else 0
            return True
        if table not in RESERVATION_TABLES:
            return self._load_rows(table, "") is not None
        is_loaded = synchronize_reservations(self._remote, self._replica, self._buffer)
        if not is_loaded:
            self._discard_tables(RESERVATION_TABLES)
        self._loaded |= {Dependency(name, "all"): is_loaded for name in RESERVATION_TABLES}
        return is_loaded

    def _load_rows(self, table: str, clauses: str, *params: object, limit: int = 0) -> list[Row] | None:
        """Copy rows to the replica and return them. Return None if there are too many."""
        rows = self._remote.fetch_all(f"SELECT * FROM {table} {clauses} LIMIT {limit or _MAX_LOADED_ROWS + 1}", params)
        if len(rows) > _MAX_LOADED_ROWS:
            return None
        self._buffer.load_rows(table, rows)
        return rows

    def _flush_tables(self, tables: Collection[str]) -> None:
        if self._buffer.has_changes(tables):
            self.validate_assumptions()
            self._buffer.flush_tables(tables)

    def fetch_all(self, sql: str, params: Sequence[object] = ()) -> list[Row]:
        plan = analyze_statement(sql)
        result_key = (sql, *params) if plan.tables == _STATE_TABLE and self._position_state != "unknown" else None
        if result_key in self._state_results:
            return self._state_results[result_key].copy()
        if not self._load_dependencies(plan, params):
            self._flush_tables(plan.tables)
            return self._remote.fetch_all(sql, params)
        rows = self._replica.fetch_all(sql, params)
        if result_key:
            self._state_results[result_key] = rows.copy()
        return rows

    def iterate_rows(self, sql: str, params: Sequence[object] = ()) -> Generator[Row]:
        plan = analyze_statement(sql)
        if self._load_dependencies(plan, params):
            yield from self._replica.fetch_all(sql, params)
        else:
            self._flush_tables(plan.tables)
            yield from self._remote.iterate_rows(sql, params)

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        self.execute_many(sql, (params,))

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        plan = analyze_statement(sql)
        table = plan.insert_table
        if "state" in plan.tables:
            self._state_results.clear()
        for params in rows:
            if not self._load_dependencies(plan, params):
                self._write_through(plan, sql, params)
                continue
            if table in MUTABLE_TABLES or not table:
                self._replica.execute(sql, params)
            else:
                self._buffer_insert(plan, sql, params)
            for index, position in _list_key_positions(table):
                if (key := params[position]) is not None:
                    self._key_hints.add(hash((index, key)))
                    if table in HISTORY_COLUMNS:
                        self._cached_keys[index].discard(key)
                        if (table, "any", index[1], ()) in self._loaded:
                            self._buffer.load_rows(table, [tuple(params)])

    def _write_through(self, plan: StatementPlan, sql: str, params: Sequence[object]) -> None:
        target = _TARGET_TABLE.match(sql)
        tables = {target[1]} & plan.tables if target and target[1] != "entries" else set(load_table_schemas())
        if tables & RESERVATION_TABLES:
            tables |= RESERVATION_TABLES
        self.validate_assumptions()
        self._flush_tables(tables | plan.tables)
        self._remote.execute(sql, params)
        oversized = {partition: False for partition, is_loaded in self._loaded.items() if not is_loaded}
        self._discard_tables(tables)
        self._loaded |= oversized

    def _buffer_insert(self, plan: StatementPlan, sql: str, row: Sequence[Any]) -> None:
        table = plan.insert_table
        while (queue := self._buffer.get_insert_queue(table, plan.conflict_clause)) is None:
            self._flush_tables((table,))
        if table == "entries" or table in AGGREGATE_TABLES:
            self._replica.execute(sql, row)
        if table not in AGGREGATE_TABLES:
            queue.append(row)

    def begin_write(self, *, durable: bool, short_timeout: bool = False) -> None:
        self._is_lock_pending = True
        if self._position_state != "assumed":
            try:
                self._synchronize_position()
            except BaseException:
                self.rollback()
                raise

    def commit(self) -> None:
        """If `on_next_commit` is set, return without waiting, so that the next batch overlaps PostgreSQL's work."""
        on_result, self.on_next_commit = self.on_next_commit, None
        self.validate_assumptions()
        self._position = None
        self._buffer.flush_tables(load_table_schemas())
        self._remote.request_position(wait=False)
        self.may_have_committed = True
        if on_result is None:
            self._remote.commit()
            self._position = self._remote.position
            return

        def complete_commit(error: UnavailableError | None) -> None:
            self._position = None if error else self._remote.position  # None fails the next batch's validation.
            on_result(error)

        self._remote.start_commit(complete_commit)

    def rollback(self) -> None:
        self._remote.finish_commit()
        self._position, self._position_state, self._is_lock_pending = None, "unknown", False
        self._discard_tables(load_table_schemas())
        self._remote.rollback()

    def close(self) -> None:
        self._remote.close()
        self._replica.close()
