"""How each table is cached. A statement on any other table runs in PostgreSQL."""

from contextlib import closing
from functools import cache
from typing import Final, NamedTuple

from owl_ledger.store.database import Row
from owl_ledger.store.scratch import create_scratch_database, list_expected_tables

RESERVATION_TABLES: Final = frozenset(("holds", "reservation_keys"))
# Loaded whole, unless they exceed a row limit.
COMPLETE_TABLES: Final = RESERVATION_TABLES | {"head"}
# Loaded by the value of one column.
PARTITION_COLUMNS: Final = {"state": "key", "meters": "session"}
# These grow with the ledger and are never loaded. Only the absence of a value from an indexed column is cached.
HISTORY_COLUMNS: Final = {
    "memory": ("key",),
    "payments": ("id", "tx_hash", "confirmation_id", "idempotency_key"),
    "activity": ("call_key", "inner_key"),
}
# Their upserts are associative, so the increments of a batch are merged into one row for each key.
AGGREGATE_TABLES: Final = frozenset(("totals", "activity_counts"))
# Statements modify these in memory, and the net changes are written back.
MUTABLE_TABLES: Final = COMPLETE_TABLES.union(PARTITION_COLUMNS)


class TableSchema(NamedTuple):
    column_types: dict[str, str]  # SQLite's type names, in column order.
    key_indexes: tuple[int, ...]  # The indexes of the primary key's columns.

    @property
    def key_columns(self) -> list[str]:
        return [name for index, name in enumerate(self.column_types) if index in self.key_indexes]

    def get_key(self, row: Row) -> Row:
        return tuple([row[index] for index in self.key_indexes])


@cache
def load_table_schemas() -> dict[str, TableSchema]:
    schemas = {}
    with closing(create_scratch_database()) as scratch:
        for table in list_expected_tables():
            columns = scratch.fetch_all("SELECT name, type, pk FROM pragma_table_info(?)", (table,))
            key_indexes = tuple(index for index, (_, _, key_position) in enumerate(columns) if key_position)
            schemas[table] = TableSchema({name: type_name for name, type_name, _ in columns}, key_indexes)
    return schemas
