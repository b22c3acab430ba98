"""`owl backup` and `owl restore`. A backup is a tar file of a home, verified when written and when restored."""

import os
import shutil
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Final, NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import InvalidInputError, NotFoundError, UnavailableError, VerificationError
from owl_ledger.store.audit.runner import TrustedInputs, audit_ledger
from owl_ledger.store.audit.target import AuditTarget
from owl_ledger.store.database_copy import copy_ledger
from owl_ledger.store.files import fsync_path, open_private
from owl_ledger.store.home import SAVED_DATABASE_FILE, Home
from owl_ledger.store.store import check_schema_version

_SMALL_FILES: Final = ("signing.key", "signing.pub", "config.toml", "layouts.json")
_FILES: Final = (*_SMALL_FILES, "data/transactions.jsonl", "ledger.db")
_DIRECTORIES: Final = {"archive": "*.jsonl", "spool": "*.json*", "rules": "*.toml"}
_COPY_BYTES: Final = 1 << 20


class BackupResult(NamedTuple):
    path: str
    entries: int


def create_backup(context: LedgerContext, path: str, *, replace: bool = False) -> BackupResult:
    """Write one snapshot to `path` atomically, without blocking writers."""
    home, target_path = context.home, os.path.abspath(path)
    if os.path.lexists(target_path) and not (
        replace and os.path.isfile(target_path) and tarfile.is_tarfile(target_path)
    ):
        remedy = "give another name" if replace else "give another name, or --force to replace an earlier backup"
        raise InvalidInputError(f"{path} exists already: {remedy}.")
    audit_target = AuditTarget.from_home(home)
    not_found_error = NotFoundError(f"There is no ledger in {home.path} to back up.")
    if audit_target.is_local and not os.path.exists(home.database):
        raise not_found_error
    with _create_staging_home(target_path) as staging_home:
        # The spool is copied first, so an event flushed meanwhile is in the spool, the snapshot or both (idempotent).
        _copy_files(home, staging_home, _list_directory_files(home, "spool"))
        with audit_target.open_snapshot() as db:
            if not check_schema_version(db):
                raise not_found_error
            copy_ledger(db, staging_home)
        for names in (_SMALL_FILES, _list_directory_files(home, "archive"), _list_directory_files(home, "rules")):
            _copy_files(home, staging_home, list(names))
        entry_count = _verify_staged_ledger(staging_home, "No backup was written, because the ledger fails its check.")
        temporary_path = staging_home.get_path("backup.tar")
        with (
            open(temporary_path, "xb", opener=open_private) as file,
            tarfile.TarFile(fileobj=file, mode="w", copybufsize=_COPY_BYTES) as tar,
        ):
            for name in _list_backup_files(staging_home):
                tar.add(staging_home.get_path(name), name)
        fsync_path(temporary_path)
        os.replace(temporary_path, target_path)
    return BackupResult(target_path, entry_count)


def restore_backup(home: Home, path: str) -> BackupResult:
    """Restore the backup at `path` into `home`, which must have no ledger."""
    if home.location.server_url or home.location.database_url or home.read_text(SAVED_DATABASE_FILE):
        raise InvalidInputError(
            "A backup is restored to a local home. Use a new OWL_HOME without OWL_SERVER or OWL_DATABASE_URL; "
            "`owl migrate` then copies it to PostgreSQL."
        )
    _require_empty_home(home)
    home.create_directory()
    with open(path, "rb") as file, _create_staging_home(home.database) as staging_home:
        try:
            with tarfile.open(fileobj=file) as tar:
                _extract_backup(tar, staging_home)
        except tarfile.TarError, EOFError:
            raise InvalidInputError(f"{path} is not a whole backup: expected a tar file from `owl backup`.") from None
        if not os.path.exists(staging_home.database):
            raise InvalidInputError(f"{path} is not a backup: it has no ledger.db.")
        entry_count = _verify_staged_ledger(staging_home, "Nothing was restored, because the backup fails its check.")
        _require_empty_home(home)  # A hook may have created a ledger meanwhile.
        os.chmod(home.path, 0o700)
        for name in _list_backup_files(staging_home):
            directory = home.create_directory(os.path.dirname(name))
            fsync_path(staging_home.get_path(name))
            os.rename(staging_home.get_path(name), home.get_path(name))
            fsync_path(directory)
    return BackupResult(home.path, entry_count)


def _require_empty_home(home: Home) -> None:
    for name in reversed(("ledger.db-wal", *_FILES)):
        if os.path.lexists(home.get_path(name)):
            raise InvalidInputError(
                f"{home.path} already has {name}, and may hold later payments than the backup. "
                "Stop your agents, move that directory aside, and restore again."
            )


@contextmanager
def _create_staging_home(target_path: str) -> Iterator[Home]:
    """Yield a temporary Home on the filesystem of `target_path`, so that the final rename is atomic."""
    directory = os.path.dirname(target_path)
    try:
        with TemporaryDirectory(prefix=".owl-", dir=directory) as staging_directory:
            yield Home(staging_directory)
        fsync_path(directory)
    except OSError as error:
        raise UnavailableError(f"{target_path} can't be written: {error.strerror}.") from None


def _verify_staged_ledger(staging_home: Home, error_prefix: str) -> int:
    result = audit_ledger(AuditTarget(staging_home, is_local=True), TrustedInputs())
    if result.problems:
        raise VerificationError(f"{error_prefix} {str(result.problems[0]).replace(staging_home.path + os.sep, '')}")
    return result.entry_count


def _list_directory_files(home: Home, directory: str) -> list[str]:
    return sorted(f"{directory}/{path.name}" for path in Path(home.get_path(directory)).glob(_DIRECTORIES[directory]))


def _list_backup_files(home: Home) -> list[str]:
    """Return file names with the database last, so that a truncated backup is always rejected."""
    existing_names = [name for name in _FILES if os.path.exists(home.get_path(name))]
    return [name for directory in _DIRECTORIES for name in _list_directory_files(home, directory)] + existing_names


def _copy_files(home: Home, staging_home: Home, names: list[str]) -> None:
    for name in names:
        with suppress(FileNotFoundError), open(home.get_path(name), "rb") as source:
            _write_staged_file(staging_home, name, source)


def _extract_backup(tar: tarfile.TarFile, staging_home: Home) -> None:
    """Extract only regular files with known names, which prevents path traversal."""
    for member in tar:
        name = os.path.normpath(member.name)
        if member.isfile() and (name in _FILES or os.path.dirname(name) in _DIRECTORIES):
            source = tar.extractfile(member)
            assert source
            _write_staged_file(staging_home, name, source)


def _write_staged_file(staging_home: Home, name: str, source: IO[bytes]) -> None:
    staging_home.create_directory(os.path.dirname(name))
    with open(staging_home.get_path(name), "wb", opener=open_private) as file:
        shutil.copyfileobj(source, file, _COPY_BYTES)
