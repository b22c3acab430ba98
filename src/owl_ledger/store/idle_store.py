"""A SQLite store that stays open between the requests of the hook worker, with its statements and its key."""

import os

from owl_ledger.store.files import get_file_signature
from owl_ledger.store.home import Home
from owl_ledger.store.sqlite import SqliteDatabase
from owl_ledger.store.store import Store


def _get_file_versions(home: Home) -> list[object]:
    """Return a value that changes when a file that an open store relies on is replaced, rewritten or locked."""
    paths = (home.database, f"{home.database}-wal", home.signing_key)
    return [home.location, os.access(home.path, os.W_OK), *map(get_file_signature, paths)]


class IdleStore:
    def __init__(self) -> None:
        self._store: Store | None = None
        self._file_versions: list[object] = []

    def release_store(self, store: Store) -> None:
        """Retain `store` if `ledger.db` alone has every commit, as after closing it. Otherwise close it."""
        if isinstance(store.db, SqliteDatabase) and store.db.truncate_wal():
            self._store, self._file_versions = store, _get_file_versions(store.home)
        else:
            store.db.close()

    def acquire_store(self, home: Home) -> Store | None:
        """Return the retained store, unless another process has changed its files."""
        self.close_if_changed(home)
        store, self._store = self._store, None
        return store

    def close_if_changed(self, home: Home | None = None) -> None:
        """Also call while idle: another process's commits stay in the WAL until the last connection closes."""
        if self._store and self._file_versions != _get_file_versions(home or self._store.home):
            self.close()

    def close(self) -> None:
        if self._store:
            self._store.db.close()
            self._store = None
