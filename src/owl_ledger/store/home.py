"""The paths in a ledger's home, and the location of the ledger that the home belongs to."""

import os
from typing import Final, NamedTuple

from owl_ledger.model.errors import UnavailableError

SAVED_SERVER_FILE: Final = "hosts/team/server"
SAVED_TOKEN_FILE: Final = "hosts/team/token"
SAVED_DATABASE_FILE: Final = "postgres-database"
SERVED_URL_FILE: Final = "served-url"


class LedgerLocation(NamedTuple):
    """The only reading of OWL_SERVER, OWL_TOKEN and OWL_DATABASE_URL. With neither URL the ledger is `ledger.db`."""

    server_url: str = ""
    api_token: str = ""
    database_url: str = ""


class Home:
    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = os.path.abspath(os.path.expanduser(path or os.environ.get("OWL_HOME") or "~/.config/owl"))
        self.database = self.get_path("ledger.db")
        self.transactions = self.get_path("data", "transactions.jsonl")
        self.config = self.get_path("config.toml")
        self.signing_key = self.get_path("signing.key")
        self.public_key = self.get_path("signing.pub")
        self.spool = self.get_path("spool")
        self.paid_scripts = self.get_path("paid-scripts")
        self.saved_server_url = self.read_text(SAVED_SERVER_FILE)
        self.location = self._resolve_location()

    def _resolve_location(self) -> LedgerLocation:
        """The environment overrides the saved server. An empty OWL_SERVER selects the local ledger."""
        server_url, database_url = os.environ.get("OWL_SERVER"), os.environ.get("OWL_DATABASE_URL", "")
        if server_url is None and self.saved_server_url and not database_url:
            saved_origin = self.saved_server_url.rstrip("/").replace("//localhost:", "//127.0.0.1:")
            is_own_server = saved_origin == self.read_text(SERVED_URL_FILE)
            server_url = "" if is_own_server else self.saved_server_url
        server_url, api_token = (server_url or "").strip(), os.environ.get("OWL_TOKEN", "").strip()
        if server_url and server_url == self.saved_server_url and not api_token:
            api_token = self.read_text(SAVED_TOKEN_FILE)
        return LedgerLocation(server_url, api_token, database_url)

    def get_path(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def read_text(self, name: str) -> str:
        """Return the contents of a small state file, or "" if it cannot be read."""
        try:
            with open(self.get_path(name), "rb") as file:
                return file.read().decode(errors="replace").strip()
        except OSError:
            return ""

    def get_database_identity(self) -> tuple[int, bool] | None:
        """Return the inode of `ledger.db` and whether the home is writable, or None if the file is missing."""
        try:
            return os.stat(self.database).st_ino, os.access(self.path, os.W_OK)
        except OSError:
            return None

    def create_directory(self, *names: str) -> str:
        """Create the home and the subdirectory `names` with mode 0700, and return the subdirectory's path."""
        try:
            for depth in range(len(names) + 1):
                os.makedirs(self.get_path(*names[:depth]), mode=0o700, exist_ok=True)
        except OSError as error:
            raise UnavailableError(f"Cannot create the ledger's home {self.path}: {error.strerror}.") from None
        return self.get_path(*names)
