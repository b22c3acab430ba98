"""API tokens. The ledger stores only each token's SHA-256, in a signed entry."""

import os
import re
from typing import Final, NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import Role, operation
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.model.errors import InvalidInputError, NotFoundError, VerificationError
from owl_ledger.model.timestamps import DAY, format_timestamp
from owl_ledger.rpc.codec import hash_token
from owl_ledger.store.database import Database
from owl_ledger.store.state import load_state, load_state_by_prefix

_NAME_PATTERN: Final = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"
_MAX_LIFETIME_SECONDS: Final = 3650 * DAY
_SECRET_PATTERN: Final = re.compile(r"owl_[0-9a-f]{64}")


class ApiToken(NamedTuple):
    """Field names are stored keys."""

    name: str
    role: Role
    created: str
    revoked: str | None = None
    expires: str | None = None

    def is_active(self, timestamp: str) -> bool:
        return not self.revoked and not (self.expires and self.expires <= timestamp)


def _load_tokens(db: Database) -> dict[str, ApiToken]:
    return {digest: ApiToken(**fields) for digest, fields in load_state_by_prefix(db, "token").items()}


def _find_active_digest(tokens: dict[str, ApiToken], name: str, timestamp: str) -> str | None:
    return next((digest for digest, token in tokens.items() if token.name == name and token.is_active(timestamp)), None)


def has_token_format(text: str) -> bool:
    return _SECRET_PATTERN.fullmatch(text) is not None


def authenticate_token(context: LedgerContext, secret: str) -> ApiToken | None:
    """Return None if the token is unknown, revoked or expired."""
    if not has_token_format(secret):
        return None
    matches = load_state(context.db, f"token:{hash_token(secret)}").values()
    tokens = (ApiToken(**fields) for fields in matches)
    return next((token for token in tokens if token.is_active(context.get_timestamp())), None)


@operation("agent", name="tokens_of_others")
def filter_foreign_digests(context: LedgerContext, digests: list[str]) -> list[str]:
    """Return the `digests` of other token names that can still report their own spooled events."""
    tokens = _load_tokens(context.db)
    other_names = {token.name for token in tokens.values() if not token.revoked and token.role != "viewer"} - {
        context.token_name
    }
    return [digest for digest in digests if digest in tokens and tokens[digest].name in other_names]


@operation("owner", name="create_token")
def create_token(context: LedgerContext, name: str, role: Role = "agent", lifetime_seconds: int | None = None) -> str:
    """Return the new secret. A token with a revoked or expired token's name inherits its records and reservations."""
    if not re.fullmatch(_NAME_PATTERN, name):
        raise InvalidInputError(
            "A token's name is up to 64 letters, digits and . _ @ -, and starts with a letter or a digit."
        )
    if lifetime_seconds is not None and not 0 < lifetime_seconds <= _MAX_LIFETIME_SECONDS:
        raise InvalidInputError("A token's lifetime must be between 1 second and 3,650 days.")
    secret = f"owl_{os.urandom(32).hex()}"
    with context.open_transaction() as transaction:
        if integrity_error := transaction.get_integrity_error():
            raise VerificationError(
                f"The ledger fails verification, so no token was created. {integrity_error} Run `owl verify`."
            )
        if _find_active_digest(_load_tokens(transaction.db), name, transaction.timestamp):
            raise InvalidInputError(
                f"There is a token named {name} already. To replace it, first `owl token revoke {name}`."
            )
        expires = format_timestamp(transaction.unix_time + lifetime_seconds) if lifetime_seconds else None
        state = {f"token:{hash_token(secret)}": ApiToken(name, role, transaction.timestamp, None, expires)._asdict()}
        log_owner_action(transaction, "token create", state, name=name, role=role)
    return secret


@operation("owner", name="list_tokens")
def list_tokens(context: LedgerContext) -> list[ApiToken]:
    """Oldest first, including revoked tokens."""
    return sorted(_load_tokens(context.db).values(), key=lambda token: token.created)


@operation("owner", name="revoke_token")
def revoke_token(context: LedgerContext, name: str) -> ApiToken:
    with context.open_transaction() as transaction:
        tokens = _load_tokens(transaction.db)
        digest = _find_active_digest(tokens, name, transaction.timestamp)
        if digest is None:  # The message omits `name`, in case the secret was passed.
            raise NotFoundError("No token in use has that name. `owl token list` shows the names.")
        revoked = tokens[digest]._replace(revoked=transaction.timestamp)
        log_owner_action(transaction, "token revoke", {f"token:{digest}": revoked._asdict()}, name=name)
    return revoked
