"""`owl migrate`: copy a local ledger into an empty PostgreSQL database, entry for entry, under the same key."""

import os
from contextlib import closing
from typing import NamedTuple

from owl_ledger.model.errors import LedgerError, NotFoundError, UsageError, VerificationError
from owl_ledger.store.activity_projection import project_pending_activity
from owl_ledger.store.audit.runner import TrustedInputs, audit_ledger
from owl_ledger.store.audit.target import AuditTarget, load_verifier
from owl_ledger.store.binding import bind_database, get_database_url
from owl_ledger.store.database import Database
from owl_ledger.store.database_copy import copy_tables, find_unused_ledger_key
from owl_ledger.store.home import Home
from owl_ledger.store.legacy_owl import count_owl_rows
from owl_ledger.store.store import open_database


class MigrationResult(NamedTuple):
    entries: int
    owl_rows: int  # Rows of OWL's table, which are not copied.


def migrate_to_postgres(home: Home) -> MigrationResult:
    """Copy in one transaction, so a failure leaves the database empty. Later local writes are not copied."""
    if not get_database_url(home):
        raise UsageError("Set OWL_DATABASE_URL to the empty PostgreSQL database that is to take the ledger.")
    if not os.path.exists(home.database):
        raise NotFoundError(f"There is no ledger in {home.path} to copy.")
    local_target = AuditTarget(home, is_local=True)
    with closing(open_database(home)) as target:
        _require_empty_database(target, home)
        _verify_target(local_target, "Nothing was copied, because the local ledger fails its check.")
        with local_target.open_snapshot() as source:
            if not source.get_schema_version():
                raise NotFoundError(f"There is no ledger in {home.path} to copy.")
            target.begin_write(durable=True)
            _require_empty_database(target, home)
            copy_tables(source, target)
            project_pending_activity(target)  # PostgreSQL has no write-behind.
            owl_rows = count_owl_rows(source)
            target.commit()
    entry_count = _verify_target(AuditTarget(home, is_local=False), "The copy fails its check: don't use it.")
    bind_database(home)
    return MigrationResult(entry_count, owl_rows)


def _require_empty_database(target: Database, home: Home) -> None:
    """Accept an empty database, or one with only this home's `created` entry."""
    if target.get_schema_version() and find_unused_ledger_key(target) != str(load_verifier(home)):
        raise LedgerError("The database has a ledger already, and was left as it is. Give an empty one.")


def _verify_target(audit_target: AuditTarget, error_prefix: str) -> int:
    result = audit_ledger(audit_target, TrustedInputs())
    if result.problems:
        raise VerificationError(f"{error_prefix} {result.problems[0]}")
    return result.entry_count
