"""State that a hook process persists for the next one and for `owl doctor`. I/O errors are ignored."""

import os
import time
from typing import Final

from owl_ledger.model.errors import UnavailableError
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home

_RETENTION_SECONDS: Final = 30 * 24 * 3600


class StateFiles:
    def __init__(self, home: Home, host: str) -> None:
        self._home = home
        self._directory = ("hosts", host)

    def _get_path(self, name: str) -> str:
        return self._home.get_path(*self._directory, name)

    def read(self, name: str) -> str:
        try:
            return self._home.read_text(self._get_path(name))
        except ValueError:  # A null byte in `name`.
            return ""

    def write(self, name: str, text: str) -> None:
        """Replace the file atomically, without fsync: some files are written on every call."""
        try:
            self._home.create_directory("hosts")
            self._home.create_directory(*self._directory)
            write_atomically(self._get_path(name), text.encode(errors="replace"), durable=False)
        except OSError, ValueError, UnavailableError:
            return

    def delete_expired(self) -> None:
        try:
            for file in os.scandir(self._home.get_path(*self._directory)):
                if file.stat().st_mtime < time.time() - _RETENTION_SECONDS:
                    os.unlink(file.path)
        except OSError:
            return

    def record_hook_run(self) -> None:
        try:
            os.utime(self._get_path("fired"))
        except OSError:
            self.write("fired", "")

    def get_last_hook_run(self) -> float | None:
        try:
            return os.stat(self._get_path("fired")).st_mtime
        except OSError:
            return None
