"""Read-only access to the ledger under audit, and its keys."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import NamedTuple

from owl_ledger.model.errors import NotFoundError, VerificationError
from owl_ledger.store.binding import get_database_url
from owl_ledger.store.database import Database
from owl_ledger.store.home import Home
from owl_ledger.store.sqlite import SqliteDatabase
lazy from owl_ledger.proof.note import Verifier
lazy from owl_ledger.store.signing import load_signer
lazy from owl_ledger.store.store import open_database


class AuditTarget(NamedTuple):
    home: Home
    is_local: bool  # Read the home's SQLite file, even if a PostgreSQL URL is configured.

    @classmethod
    def from_home(cls, home: Home) -> AuditTarget:
        return cls(home, is_local=not get_database_url(home))

    def require_key(self) -> None:
        """Raise NotFoundError if this home never had the key of the shared database: that is not tampering."""
        if self.is_local or os.path.exists(self.home.public_key) or os.path.exists(self.home.signing_key):
            return
        with self.open_snapshot() as db:
            if db.get_schema_version():
                raise NotFoundError(
                    f"Nothing was checked: {self.home.path} has no key for the ledger in this database. "
                    "Run `owl key` in the server's home, and give that to `owl verify --key`."
                )

    @contextmanager
    def open_snapshot(self) -> Iterator[Database]:
        opener = SqliteDatabase if self.is_local else open_database
        with closing(opener(self.home, read_only=True)) as db:
            db.begin_read()
            db.get_schema_version()  # A snapshot starts at its first read.
            yield db


def load_verifier(home: Home) -> Verifier:
    """Return the home's public key, or derive it from the signing key if that file is missing."""
    if not os.path.exists(home.public_key) and os.path.exists(home.signing_key):
        return load_signer(home).verifier
    try:
        with open(home.public_key, encoding="utf-8") as file:
            return Verifier.parse(file.read())
    except (OSError, ValueError, VerificationError) as error:
        cause = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        raise VerificationError(f"The public key {home.public_key} can't be read: {cause}.") from None
