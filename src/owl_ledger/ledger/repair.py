"""`owl repair`: rebuild derived data from verified entries, and append a `repair` entry."""

import os
import shutil
from contextlib import closing
from typing import NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.verification import VerificationResult, verify_local_ledger
from owl_ledger.model.entries import RepairEntry
from owl_ledger.model.errors import VerificationError
from owl_ledger.store import rebuild
from owl_ledger.store.audit.problems import Problem
from owl_ledger.store.audit.tree_check import TreeCheck
from owl_ledger.store.files import fsync_path
from owl_ledger.store.home import Home
from owl_ledger.store.search_index import delete_search_index
from owl_ledger.store.sqlite import SqliteDatabase


class RepairResult(NamedTuple):
    problems: list[str]
    backup_directory: str | None  # Copies of the corrupt files.
    verification: VerificationResult  # After the repair.


def repair_ledger(context: LedgerContext, *, accept_unsigned: bool = False) -> RepairResult:
    """With `accept_unsigned`, also sign entries that were recorded while the key was missing."""
    result = verify_local_ledger(context)
    problems = _select_repairable(result.problems, accept_unsigned, result.advice)
    if not problems:
        return RepairResult([], None, result)
    checks, messages = {problem.check for problem in problems}, list(map(str, problems))
    rebuilds_tables = bool(checks - {"file", "unsigned"})
    with context.lock:
        backup_directory = _copy_corrupt_files(context, database=rebuilds_tables, file="file" in checks)
        # Payments wait for this lock. While a table is wrong, the guard could not decide them anyway.
        with context.open_transaction() as transaction:
            entry: RepairEntry = {
                "entry": "repair",
                "timestamp": transaction.timestamp,
                "problems": messages,
                "kept_in": backup_directory,
            }
            if checks != {"file"}:
                # Checked again under the write lock, because the rebuild and the signature trust the entries.
                signer = context.store.checkpoint_signer
                tree_check = TreeCheck(transaction.db, signer.signer.verifier)
                _select_repairable(tree_check.problems, accept_unsigned, "Run `owl verify`.")
                assert tree_check.checkpoint
                if rebuilds_tables:
                    rebuild.rebuild_tables(transaction.db, tree_check.checkpoint.size)
                    delete_search_index(context.home)
                if "unsigned" in checks:
                    rebuild.sign_unsigned_entries(transaction.db, signer, tree_check.entry_count)
                    entry["accepted_unsigned"] = [tree_check.checkpoint.size, tree_check.entry_count - 1]
            transaction.append(entry)
            if not transaction.sign_checkpoint():
                raise VerificationError("Nothing was repaired, because the repair can't be signed. Run `owl verify`.")
            if "file" in checks and transaction.db.is_local:
                rebuild.rewrite_mirror(context.home, transaction.db)
                context.store.unsynced_mirror_length = transaction.head.file_bytes
        if rebuilds_tables:
            context.db.reclaim_space(vacuum=True)
    return RepairResult(
        messages, backup_directory and context.home.get_path(backup_directory), verify_local_ledger(context)
    )


def _select_repairable(problems: list[Problem], accept_unsigned: bool, advice: str | None) -> list[Problem]:
    """Return the problems to repair, ignoring archives. Raise VerificationError if any is unrepairable."""
    problems = [problem for problem in problems if problem.check != "archive"]
    for problem in problems:
        if not problem.repairable and not (accept_unsigned and problem.check == "unsigned"):
            raise VerificationError(f"Nothing was repaired. {problem}\n{advice}")
    return problems


def _copy_corrupt_files(context: LedgerContext, *, database: bool, file: bool) -> str | None:
    """Copy the corrupt files to a new directory, and return its path relative to the home."""
    home = context.home
    file = file and os.path.isfile(home.transactions)
    if not context.db.is_local or not (database or file):
        return None
    name = f"damaged/{context.get_timestamp()[:19].replace(':', '')}-{os.urandom(3).hex()}"
    home.create_directory("damaged")
    backup_home = Home(home.create_directory(name))
    if database:
        with closing(SqliteDatabase(home, read_only=True)) as reader:
            reader.copy_to(backup_home)
    if file:
        fsync_path(shutil.copy(home.transactions, backup_home.path))
    fsync_path(backup_home.path)
    return name
