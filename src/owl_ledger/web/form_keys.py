"""One-time form keys, so that a resubmitted form changes nothing.

A submission is identified by its page's random key and its content. It is recorded in the transaction of its first
write, so a rejected submission can be sent again, and all servers of one database agree.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Transaction


class FormReplayError(Exception):
    """Not a LedgerError, so that no handler mistakes it for invalid input."""


def generate_form_key() -> str:
    return secrets.token_hex(16)


@contextmanager
def claim_submission(context: LedgerContext, path: str, body: bytes) -> Iterator[None]:
    """Raise FormReplayError, on entry or from a later transaction, if another request has written this submission."""
    state_key = f"form:{sha256(ascii((path, body)).encode()).hexdigest()[:32]}"
    request_nonce = secrets.token_hex(8)

    def claim_key(transaction: Transaction) -> None:
        claimant = load_state(transaction.db, state_key).get(state_key)
        if claimant is None:
            log_owner_action(transaction, "form", {state_key: request_nonce})
        elif claimant != request_nonce:
            raise FormReplayError

    if load_state(context.db, state_key):
        raise FormReplayError
    context.on_write_begin = claim_key
    try:
        yield
    finally:
        context.on_write_begin = None
