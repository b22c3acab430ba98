"""Bind a home to its server or PostgreSQL database, so that a missing variable never starts a second ledger."""

import os
from contextlib import suppress

from owl_ledger.model.errors import LedgerError, UnavailableError
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import SAVED_DATABASE_FILE, SAVED_SERVER_FILE, SAVED_TOKEN_FILE, Home


def get_database_url(home: Home) -> str:
    """Return the PostgreSQL URL, or "" for `ledger.db`. Raise if `home` belongs to a ledger that neither names."""
    if home.location.server_url:
        raise LedgerError(
            "This command runs only where the ledger is stored, and this home uses a server. "
            "Run it on the server's machine, without OWL_SERVER."
        )
    if home.location.database_url:
        return home.location.database_url
    if database_name := home.read_text(SAVED_DATABASE_FILE):
        raise UnavailableError(
            f"The ledger of {home.path} is the PostgreSQL database {database_name}, and OWL_DATABASE_URL is not set. "
            "Set it, or set OWL_SERVER and OWL_TOKEN."
        )
    # A format 1 home has no saved database name. A local ledger creates `ledger.db` before its key.
    if os.path.exists(home.signing_key) and not any(map(os.path.exists, (home.database, home.transactions))):
        raise UnavailableError(
            f"{home.path} has a signing key but no ledger.db. If its ledger is in PostgreSQL, set OWL_DATABASE_URL. "
            "Otherwise restore a backup with `owl restore`, or use a new OWL_HOME."
        )
    return ""


def require_unbound_home(home: Home) -> None:
    """Call before creating a ledger in an empty PostgreSQL database."""
    if database_name := home.read_text(SAVED_DATABASE_FILE):
        raise UnavailableError(
            f"The database at OWL_DATABASE_URL is empty, but the ledger of {home.path} is in {database_name}. "
            f"Correct OWL_DATABASE_URL, or delete {home.get_path(SAVED_DATABASE_FILE)} to start a new ledger."
        )


def bind_database(home: Home) -> None:
    """Save the database's host and name. The user, password and query parameters are omitted."""
    database_name = home.location.database_url.partition("://")[2].rpartition("@")[2].partition("?")[0]
    with suppress(OSError, LedgerError):
        _save_text(home, SAVED_DATABASE_FILE, database_name or "(default)")


def bind_server(home: Home, *, save_token: bool = False) -> None:
    """Save the current server URL, if there is one, and optionally its token."""
    server_url, api_token, _ = home.location
    if server_url and server_url != home.saved_server_url:
        unbind_server(home)
        _save_text(home, SAVED_SERVER_FILE, server_url)
        home.saved_server_url = server_url
    if server_url and api_token and save_token:
        _save_text(home, SAVED_TOKEN_FILE, api_token)


def unbind_server(home: Home) -> None:
    for name in (SAVED_TOKEN_FILE, SAVED_SERVER_FILE):
        with suppress(FileNotFoundError):
            os.unlink(home.get_path(name))
    home.saved_server_url = ""


def _save_text(home: Home, name: str, text: str) -> None:
    if home.read_text(name) != text:
        home.create_directory(*name.split("/")[:-1])
        write_atomically(home.get_path(name), text.encode(errors="replace"))
