"""Copy a database snapshot between SQLite and PostgreSQL."""

from contextlib import closing

from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.store.database import Database
from owl_ledger.store.home import Home
from owl_ledger.store.rebuild import rewrite_mirror
from owl_ledger.store.schema import MIGRATIONS
from owl_ledger.store.scratch import list_expected_tables
from owl_ledger.store.sqlite import SqliteDatabase


def copy_ledger(source: Database, home: Home) -> None:
    """Copy `source`, which is in a read transaction, to a SQLite file and a JSONL mirror in `home`."""
    if isinstance(source, SqliteDatabase):
        source.copy_to(home)
    with closing(SqliteDatabase(home)) as copy:
        if not source.is_local:
            copy.initialize()
            copy.begin_write(durable=False)
            copy_tables(source, copy)
            copy.commit()
        rewrite_mirror(home, copy)


def copy_tables(source: Database, target: Database) -> None:
    """Replace the rows of `target`, in a write transaction, with those of `source`, in a read transaction."""
    version = target.get_schema_version()
    for number, script in enumerate(MIGRATIONS[version : source.get_schema_version()], start=version + 1):
        target.apply_migration(script, number)
    for table in filter(source.has_table, list_expected_tables()):
        placeholders = ", ".join("?" for _ in source.list_columns(table))
        target.execute(f"DELETE FROM {table}")
        target.execute_many(
            f"INSERT INTO {table} VALUES ({placeholders})", source.iterate_rows(f"SELECT * FROM {table}")
        )


def find_unused_ledger_key(db: Database) -> str | None:
    """Return the verifier key if the ledger has only its `created` entry."""
    entries = db.fetch_all("SELECT kind, body FROM entries ORDER BY seq LIMIT 2")
    return decode_stored_json(entries[0][1])["key"] if [kind for kind, _ in entries] == ["created"] else None
