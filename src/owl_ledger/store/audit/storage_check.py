"""Check SQLite's schema and b-trees. A modified index or an added trigger can falsify query results."""

from collections.abc import Iterator

from owl_ledger.store.audit.problems import MAX_PROBLEMS_PER_CHECK, Problem
from owl_ledger.store.database import Database
from owl_ledger.store.scratch import SELECT_SCHEMA, build_expected_schema


def check_storage(db: Database) -> Iterator[Problem]:
    if not db.is_local:
        return
    expected, actual = build_expected_schema(), db.fetch_all(SELECT_SCHEMA)
    for kind, name, *_ in (row for row in expected if row not in actual):
        yield Problem("storage", f"The {kind} {name} is missing, or was altered.", repairable=True)
    # Users may add views, tables and non-unique indexes.
    names = {row[1] for row in expected}
    for kind, name, table, sql in actual:
        if name not in names and table.lower() in names and not str(sql).startswith("CREATE INDEX"):
            yield Problem("storage", f"The {kind} {name} was added to the table {table}.", repairable=True)
    for (message,) in db.fetch_all(f"PRAGMA integrity_check({MAX_PROBLEMS_PER_CHECK})"):
        if message != "ok":
            yield Problem("storage", f"The database file is damaged: {' '.join(message.split())[:300]}.", None, True)
