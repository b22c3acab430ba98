"""The local dashboard's view and owner tokens, stored in `dashboard.json`, and their sign-in links."""

import fcntl
import hmac
import os
import secrets
import time
from typing import Final, NamedTuple

from owl_ledger.model.errors import ConfigurationError, InvalidInputError
from owl_ledger.model.json_codec import decode_json, encode_json
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home
from owl_ledger.web.config import Principal

TOKENS_FILE: Final = "dashboard.json"
OWNER_LINK_MINUTES: Final = 10
_MIN_TOKEN_LENGTH: Final = 20


class DashboardTokens(NamedTuple):
    view: str
    owner: str


def _read_tokens(home: Home) -> DashboardTokens | None:
    try:
        with open(home.get_path(TOKENS_FILE), "rb") as file:
            tokens = DashboardTokens(**decode_json(file.read()))
        if all(isinstance(token, str) and len(token) >= _MIN_TOKEN_LENGTH for token in tokens):
            return tokens
    except FileNotFoundError:
        return None
    except InvalidInputError, TypeError:
        pass
    raise ConfigurationError(
        f"{home.get_path(TOKENS_FILE)} is damaged. Run `owl dashboard reset` to replace the tokens."
    )


def replace_tokens(home: Home) -> DashboardTokens:
    home.create_directory()
    tokens = DashboardTokens(secrets.token_hex(20), secrets.token_hex(20))
    write_atomically(home.get_path(TOKENS_FILE), f"{encode_json(tokens._asdict(), indent=True)}\n".encode())
    return tokens


def load_or_create_tokens(home: Home) -> DashboardTokens:
    """Hold a lock, so that concurrent first calls return the same tokens."""
    directory = os.open(home.create_directory(), os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        return _read_tokens(home) or replace_tokens(home)
    finally:
        os.close(directory)


def build_view_link(home: Home, port: int) -> str:
    return _format_link(port, load_or_create_tokens(home).view)


def build_owner_link(home: Home, port: int) -> str:
    """Return an expiring link, because it remains in the browser's history and command line."""
    expiry = int(time.time()) + OWNER_LINK_MINUTES * 60
    return _format_link(port, _sign_expiring_token(load_or_create_tokens(home).owner, expiry))


def _format_link(port: int, token: str) -> str:
    return f"http://127.0.0.1:{port}/?token={token}"


def _sign_expiring_token(owner_token: str, expires: int) -> str:
    return f"{expires}-{hmac.new(owner_token.encode(), str(expires).encode(), 'sha256').hexdigest()[:40]}"


def identify_token(home: Home, presented: str) -> Principal | None:
    """Read the file on every call, so that replacing the tokens revokes all sessions immediately."""
    tokens = _read_tokens(home)
    if tokens is None or not presented.isascii():
        return None
    if hmac.compare_digest(presented, tokens.view):
        return Principal("", "agent")
    expires = presented.partition("-")[0]
    is_unexpired = expires.isdigit() and len(expires) < 12 and int(expires) > time.time()
    if hmac.compare_digest(
        presented, _sign_expiring_token(tokens.owner, int(expires)) if is_unexpired else tokens.owner
    ):
        return Principal("", "owner", tokens.owner)
    return None
