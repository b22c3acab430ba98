"""A temporary database with the current schema, as the reference for verification, repair and copies."""

from contextlib import closing
from typing import Final

from owl_ledger.store.database import Row
from owl_ledger.store.home import Home
from owl_ledger.store.schema import MIGRATIONS
from owl_ledger.store.sqlite import SqliteDatabase

SELECT_SCHEMA: Final = "SELECT type, name, tbl_name, sql FROM sqlite_master"


def create_scratch_database() -> SqliteDatabase:
    """Return an empty database, in an open transaction."""
    scratch = SqliteDatabase(Home(), scratch=True)
    scratch.begin_read()
    for version, script in enumerate(MIGRATIONS, start=1):
        scratch.apply_migration(script, version)
    return scratch


def build_expected_schema() -> list[Row]:
    with closing(create_scratch_database()) as scratch:
        return scratch.fetch_all(SELECT_SCHEMA)


def list_expected_tables() -> list[str]:
    return [name for kind, name, _, _ in build_expected_schema() if kind == "table"]
