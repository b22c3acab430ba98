"""Store and load approvals and rejections. Each state key holds those of one token and one call or resource."""

import os
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Final

from owl_ledger.guard.approvals import Approval, ApprovalRequest, CallPrice, apply_approvals, compute_call_price
from owl_ledger.guard.duplicates import MatchType
from owl_ledger.guard.violations import Violation
from owl_ledger.model.entries import Reservation
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.record import Leg
from owl_ledger.store.database import Database
from owl_ledger.store.state import load_state, load_state_by_prefix
from owl_ledger.store.store import Transaction

_APPROVALS_PREFIX: Final = "words"
_SIMILAR_REJECTED_VIOLATION: Final = Violation(
    "similar_rejected", "The owner rejected a call for the same payment within the last 24 hours."
)


def build_approvals_key(token_name: str, subject: str) -> str:
    """`subject` is a fingerprint or a resource key."""
    return f"{_APPROVALS_PREFIX}:{token_name}:{subject}"


def build_rejection_key(token_name: str, duplicate_key: str) -> str:
    """Return the state key of the time until which a rewritten form of a rejected call needs approval."""
    return f"rejected:{token_name}:{duplicate_key}"


def compute_resource_key(legs: Sequence[Leg]) -> str | None:
    """Return None unless all `legs` pay for one URL. Stored URLs have no query."""
    urls = {leg["service"]["url"] for leg in legs}
    return f"url-{sha256(ascii(urls).encode()).hexdigest()[:32]}" if len(urls) == 1 and None not in urls else None


def load_approvals(db: Database, key: str) -> list[Approval]:
    return list(map(Approval.from_json, load_state(db, key).get(key, ())))


def apply_stored_approvals(
    transaction: Transaction,
    reservation: Reservation,
    violations: list[Violation],
    lookup_keys: Mapping[str, MatchType],
) -> list[Violation]:
    """Return the violations that remain, and note in `reservation` the approval that it consumes."""
    token_name, now, fingerprint = transaction.token_name, transaction.timestamp, reservation["fingerprint"]
    subjects = [key for key, match_type in lookup_keys.items() if match_type == "exact"]
    subjects += filter(None, [compute_resource_key(reservation["legs"])])
    approval_keys = [build_approvals_key(token_name, subject) for subject in subjects]
    rejection_keys = [build_rejection_key(token_name, key) for key in lookup_keys if key not in subjects]
    state = load_state(transaction.db, *approval_keys, *rejection_keys)
    if not state:
        return violations
    if any(now < state.get(key, "") for key in rejection_keys):
        violations = [*violations, _SIMILAR_REJECTED_VIOLATION]
    approvals = [Approval.from_json(data) for key in approval_keys for data in state.get(key, ())]
    usage_keys = [f"used:{approval.build_usage_key(fingerprint)}" for approval in approvals]
    uses = load_state(transaction.db, *usage_keys) if usage_keys else {}
    last_uses = {key.removeprefix("used:"): timestamp for key, timestamp in uses.items()}
    request = ApprovalRequest(reservation["session"], fingerprint, compute_call_price(reservation["legs"]), now)
    remaining, use = apply_approvals(violations, approvals, last_uses, request)
    if use:
        reservation["approval"], reservation["approval_time"] = use
        reservation["waived"] = [violation.code for violation in violations]
    return remaining


def _load_all_approvals(db: Database) -> dict[str, list[Approval]]:
    """Return the approvals by `TOKEN:SUBJECT`."""
    stored = load_state_by_prefix(db, _APPROVALS_PREFIX)
    return {name: list(map(Approval.from_json, items)) for name, items in stored.items()}


def list_recurring_approvals(db: Database) -> list[JsonObject]:
    """Return each as `token`, `key`, `every_seconds`, `max_amounts`, `unbounded` and `description`."""
    return [
        _describe_recurring(name, approval)
        for name, approvals in sorted(_load_all_approvals(db).items())
        for approval in approvals
        if approval.every_seconds
    ]


def _describe_recurring(name: str, approval: Approval) -> JsonObject:
    token_name, _, subject = name.rpartition(":")
    return {
        "token": token_name,
        "key": subject,
        "every_seconds": approval.every_seconds,
        "max_amounts": dict(approval.max_price.amounts),
        "unbounded": approval.max_price.is_unbounded,
        "description": approval.description,
    }


def build_recurring_approval_state(db: Database, items: Sequence[JsonObject]) -> JsonObject:
    """Return the state changes that make `items` the only recurring approvals. An unchanged one keeps its schedule."""
    old_approvals, new_items = _load_all_approvals(db), list(items)
    approvals: dict[str, list[Approval]] = {}
    for name, candidates in old_approvals.items():
        approvals[name] = []
        for approval in candidates:
            if not approval.every_seconds:
                approvals[name].append(approval)
            elif (item := _describe_recurring(name, approval)) in new_items:
                approvals[name].append(approval)
                new_items.remove(item)
    for item in new_items:
        price = CallPrice(item["max_amounts"], item["unbounded"])
        fingerprint = "*" if item["key"].startswith("url-") else ""
        approvals.setdefault(f"{item['token']}:{item['key']}", []).append(
            Approval(
                os.urandom(8).hex(), "", "", (), price, item["every_seconds"], False, fingerprint, item["description"]
            )
        )
    return {
        f"{_APPROVALS_PREFIX}:{name}": [approval.to_json() for approval in group] or None
        for name, group in approvals.items()
        if group != old_approvals.get(name)
    }
