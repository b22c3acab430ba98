"""Signed links that approve or reject one held call.

A link names the refusal entry that raised the alert. It is valid until the call is decided, by any means, or expires.
"""

import hmac
import re
from typing import Final

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.ledger.review import approve_call, reject_call
from owl_ledger.model.entries import Refusal, RefusalEntry
from owl_ledger.model.errors import LedgerError, NotFoundError, UnavailableError
from owl_ledger.model.timestamps import DAY, HOUR, to_unix_time
from owl_ledger.store import refusals
from owl_ledger.store.alert_queries import find_decision_after, find_refusal_entry
from owl_ledger.store.store import Transaction

LINK_PATH_PREFIX: Final = "/decide/"
LINK_TTL_SECONDS: Final = DAY
_TOKEN_PATTERN: Final = re.compile(r"([0-9]{1,15})-[0-9a-f]{32}")


class LinkExpiredError(LedgerError):
    """The link is authentic, but has expired or its call has been decided."""


def build_link_path(context: LedgerContext, seq: int, entry: RefusalEntry) -> str:
    """The MAC key is the signing key, which every server of a ledger has."""
    try:
        with open(context.home.signing_key, "rb") as file:
            key = file.read().strip()
    except OSError as error:
        raise UnavailableError(f"The signing key can't be read: {error.strerror}.") from None
    message = f"approval link\n{seq}\n{entry['id']}\n{entry['timestamp']}".encode()
    return f"{LINK_PATH_PREFIX}{seq}-{hmac.digest(key, message, 'sha256').hex()[:32]}"


def load_linked_refusal(context: LedgerContext, token: str) -> Refusal:
    """Return the held call of the link `token`. Raise NotFoundError or LinkExpiredError if the link is not valid."""
    match = _TOKEN_PATTERN.fullmatch(token)
    seq = int(match[1]) if match else -1
    entry = find_refusal_entry(context.db, seq)
    if entry is None or not hmac.compare_digest(build_link_path(context, seq, entry), LINK_PATH_PREFIX + token):
        raise NotFoundError("This link is not valid, and nothing was changed. Check that it was copied whole.")
    if decision := find_decision_after(context.db, seq, entry["id"]):
        raise LinkExpiredError(f"This call was already {decision}. A link works once, so nothing was changed.")
    if context.get_unix_time() >= to_unix_time(entry["timestamp"]) + LINK_TTL_SECONDS:
        raise LinkExpiredError(
            f"This link expired after {LINK_TTL_SECONDS // HOUR} hours, and nothing was changed. "
            f"To allow the call, use the dashboard or run `owl approve {entry['id']}`."
        )
    refusal = refusals.find_by_id(context.db, entry["id"])
    if refusal is None or refusal["state"] != "held":
        raise LinkExpiredError("This call is no longer waiting for approval, so nothing was changed.")
    return refusal


def decide_linked_refusal(context: LedgerContext, token: str, version: str, *, is_approved: bool) -> None:
    """Approve or reject the link's call, if it still has the `version` that the page showed."""
    refusal_id = load_linked_refusal(context, token)["id"]

    def use_link(transaction: Transaction) -> None:
        context.on_write_begin = None
        load_linked_refusal(context, token)  # Again under the write lock, in case of a concurrent request.
        log_owner_action(transaction, "approval link", {}, refusal=refusal_id)

    context.on_write_begin = use_link
    try:
        (approve_call if is_approved else reject_call)(context, refusal_id, version=version)
    finally:
        context.on_write_begin = None
