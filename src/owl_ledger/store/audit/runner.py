"""Run all checks. Each reads one snapshot, so writers are not blocked."""

import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import NamedTuple

from owl_ledger.model.errors import UnavailableError, VerificationError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json
from owl_ledger.proof.checkpoint import Checkpoint, open_checkpoint
from owl_ledger.proof.note import Verifier
from owl_ledger.store.audit.archive_check import check_archive
from owl_ledger.store.audit.mirror_check import MirrorCheck, get_file_size, open_mirror, scan_hash_chain
from owl_ledger.store.audit.problems import CORRUPTION_ERRORS, Problem, format_value, raise_unless_corruption, run_check
from owl_ledger.store.audit.table_workers import start_table_checks
from owl_ledger.store.audit.target import AuditTarget, load_verifier
from owl_ledger.store.audit.tree_check import TreeCheck
from owl_ledger.store.database import Database, count_entries
from owl_ledger.store.home import Home
from owl_ledger.store.schema import MIGRATIONS
from owl_ledger.store.signing import load_signer
from owl_ledger.store.store import check_schema_version


class TrustedInputs(NamedTuple):
    """Values that the owner stored outside the home."""

    key: Verifier | None = None
    checkpoints: Sequence[str] = ()
    archives: Sequence[str] = ()  # Paths.


class AuditResult(NamedTuple):
    problems: list[Problem]
    entry_count: int = 0
    unsigned_count: int = 0
    payment_count: int = 0
    first_invalid_line: int | None = None
    key: str | None = None
    repairs: Sequence[JsonObject] = ()


def audit_ledger(target: AuditTarget, trusted: TrustedInputs) -> AuditResult:
    home = target.home
    length_before = get_file_size(home.transactions) if target.is_local else 0
    if target.is_local and not get_file_size(home.database):
        result = _audit_missing_ledger(home, trusted, was_created=bool(length_before) or _is_deleted(home))
    else:
        try:
            with target.open_snapshot() as db:
                result = _audit_snapshot(target, db, trusted, length_before)
        except UnavailableError as error:
            raise_unless_corruption(error)
            result = AuditResult([Problem("storage", str(error))])
    if target.is_local and result.problems:
        broken_at, payment_count = scan_hash_chain(home.transactions)
        first_invalid_line = result.first_invalid_line if broken_at is None else broken_at
        result = result._replace(payment_count=payment_count, first_invalid_line=first_invalid_line)
    return result


def _is_deleted(home: Home) -> bool:
    """The first writer creates the database before the key, so this order of tests is race-free."""
    return os.path.exists(home.public_key) and not get_file_size(home.database)


def _audit_missing_ledger(home: Home, trusted: TrustedInputs, *, was_created: bool) -> AuditResult:
    if was_created or any(trusted):
        return AuditResult(
            [Problem("entries", f"There are no entries: {home.database} was deleted, emptied or never made.")]
        )
    return AuditResult([])


def _audit_snapshot(target: AuditTarget, db: Database, trusted: TrustedInputs, length_before: int) -> AuditResult:
    home = target.home
    if not (version := check_schema_version(db)):
        if db.has_table("entries"):
            return AuditResult([Problem("storage", "The database has entries, but its format number was erased.")])
        return _audit_missing_ledger(home, trusted, was_created=bool(length_before))
    problems: list[Problem] = []
    # The derived tables of an older format are discarded by its migration, so they are not checked.
    is_current = version == len(MIGRATIONS)
    with start_table_checks(target, db, count_entries(db)) if is_current else nullcontext(list) as finish_table_checks:
        verifier = _select_verifier(home, trusted.key, problems)
        trusted_checkpoints = list(_open_trusted_checkpoints(trusted.checkpoints, verifier, problems))
        with open_mirror(home.transactions) if db.is_local else nullcontext() as file:
            mirror_check = MirrorCheck(file, length_before)
            tree_check = TreeCheck(db, verifier, trusted_checkpoints, mirror_check.check_lines)
        problems += tree_check.problems
        if tree_check.is_complete:
            problems += run_check("file", "The payment lines", partial(mirror_check.iterate_problems, db))
            problems += finish_table_checks() + _check_archives(db, home, tree_check, trusted.archives)
    unsigned_count = tree_check.entry_count - min(
        tree_check.checkpoint.size if tree_check.checkpoint else 0, tree_check.entry_count
    )
    problems = [
        _add_payment_id(db, problem)
        for problem in sorted(dict.fromkeys(problems), key=lambda problem: problem.repairable)
    ]
    key = str(verifier) if verifier else None
    return AuditResult(
        problems,
        tree_check.entry_count,
        unsigned_count,
        tree_check.payment_count,
        mirror_check.first_invalid_line,
        key,
        tree_check.repairs,
    )


def _add_payment_id(db: Database, problem: Problem) -> Problem:
    """Append the payment's id to the message, since users do not know entry numbers."""
    with suppress(UnavailableError, *CORRUPTION_ERRORS):
        entry = decode_stored_json(db.fetch_all("SELECT body FROM entries WHERE seq = ?", (problem.entry,))[0][0])
        if "entry" not in entry:
            return problem._replace(message=f"{problem} Payment: {format_value(entry.get('amends', entry['id']))}.")
    return problem


def _check_archives(db: Database, home: Home, tree_check: TreeCheck, archive_paths: Sequence[str]) -> list[Problem]:
    """Check `archive_paths` and the archives still in the home. A moved or deleted archive is valid."""
    home_paths = [home.get_path("archive", os.path.basename(name)) for name in tree_check.archives.values() if name]
    paths = (*filter(os.path.isfile, home_paths), *archive_paths)
    return [problem for path in paths for problem in check_archive(db, path, tree_check.archives)]


def _select_verifier(home: Home, pinned: Verifier | None, problems: list[Problem]) -> Verifier | None:
    verifier = pinned
    try:
        if pinned is None:
            verifier = load_verifier(home)
        elif os.path.exists(home.public_key) and str(load_verifier(home)) != str(pinned):
            raise VerificationError(f"The ledger's public key {home.public_key} is not the key that you gave.")
        # Verification needs no private key, but a writer with the wrong one stops signing.
        if os.access(home.signing_key, os.R_OK) and str(load_signer(home).verifier) != str(verifier):
            raise VerificationError(f"The signing key {home.signing_key} is not the one behind {verifier}.")
    except VerificationError as error:
        problems.append(Problem("key", str(error)))
    return verifier


def _open_trusted_checkpoints(
    notes: Sequence[str], verifier: Verifier | None, problems: list[Problem]
) -> Iterator[Checkpoint]:
    for note in notes:
        try:
            if verifier:
                yield open_checkpoint(note, verifier)
        except VerificationError as error:
            problems.append(Problem("kept_checkpoint", f"The trusted checkpoint is invalid for this ledger. {error}"))
