"""The duplicate decision table, and the keys that match a call to earlier payments."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache, reduce
from hashlib import sha256
from typing import Final, Literal, NamedTuple

from owl_ledger.guard.violations import Violation
from owl_ledger.model.call import ViolationCode
from owl_ledger.model.money import EXACT, ZERO, format_decimal
from owl_ledger.model.payment import UNTYPED_REFERENCE_PREFIX, Payment
from owl_ledger.model.record import normalize_reference
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE, to_unix_time

RESULT_TIMEOUT_SECONDS: Final = 15 * MINUTE

# What the earlier attempt shares with the call: the fingerprint; the command or tool call apart from wrappers and
# notes; the payee and amount; or the payee and an invoice number or idempotency key.
MatchType = Literal["exact", "rewritten", "transfer", "reference"]
PriorState = Literal["paid", "running", "unknown"]


class DuplicateRule(NamedTuple):
    code: ViolationCode
    max_age_seconds: float = float("inf")
    # "replay" is a transfer in an unnamed session, and "restart" is a transfer or any call in an unnamed session.
    applies_to: Literal["any", "replay", "restart"] = "any"


_REPLAY: Final = DuplicateRule("replay", 12 * HOUR, "replay")
_SAME_REFERENCE: Final = DuplicateRule("same_reference", 90 * DAY)
_SIMILAR: Final = DuplicateRule("similar")
# The rules for an earlier attempt in the same session and in another session.
_DECISION_TABLE: Final[dict[tuple[MatchType, PriorState], tuple[DuplicateRule, DuplicateRule | None]]] = {
    ("exact", "paid"): (DuplicateRule("duplicate"), _REPLAY),
    ("exact", "running"): (DuplicateRule("running"), DuplicateRule("running_elsewhere", applies_to="restart")),
    ("exact", "unknown"): (DuplicateRule("unknown"), DuplicateRule("unknown_elsewhere", DAY)),
    ("rewritten", "paid"): (_SIMILAR, _REPLAY),
    ("rewritten", "running"): (_SIMILAR, DuplicateRule("similar", applies_to="restart")),
    ("rewritten", "unknown"): (_SIMILAR, DuplicateRule("similar", DAY)),
    ("transfer", "paid"): (_SIMILAR, None),
    ("transfer", "running"): (_SIMILAR, _SIMILAR),
    ("transfer", "unknown"): (_SIMILAR, _SIMILAR),
    ("reference", "paid"): (_SAME_REFERENCE, _SAME_REFERENCE),
    ("reference", "running"): (_SAME_REFERENCE, _SAME_REFERENCE),
    ("reference", "unknown"): (_SAME_REFERENCE, _SAME_REFERENCE),
}
_DENIAL_PREFIX: Final = "Duplicate payment blocked — identical payment to {service}"
_RESOLVE_COMMANDS: Final = "`owl resolve {id} --paid` or `owl resolve {id} --not-paid`"
# In order of severity: the first leads the reason, and an earlier attempt is reported under one code only.
_MESSAGES: Final[dict[ViolationCode, str]] = {
    "unknown": _DENIAL_PREFIX + " was tried at {timestamp} in this session, and its outcome is unknown: it may have "
    "paid. Do not retry. Tell the owner to check with the provider, then run " + _RESOLVE_COMMANDS + ".",
    "duplicate": _DENIAL_PREFIX + " already executed at {timestamp} in this session.",
    "running": _DENIAL_PREFIX + " has been running since {timestamp} in this session, and is still without a result.",
    "unknown_elsewhere": "An identical payment to {service} was tried at {timestamp} in another session, and its "
    "outcome is unknown until the owner runs " + _RESOLVE_COMMANDS + ".",
    "running_elsewhere": "An identical payment to {service} has been running since {timestamp} in another session.",
    "same_reference": "It has the same payee and the same invoice, order or idempotency key as the payment {id} to "
    "{service} at {timestamp}, which {state}.",
    "replay": "Another run made the same payment, {id} to {service}, at {timestamp}. Name the session if each run "
    "is meant to pay.",
    "similar": "It {relation} the payment {id} to {service} at {timestamp}, which {state}.",
}
_STATE_DESCRIPTIONS: Final = {"paid": "was made", "running": "is still running", "unknown": "may have gone through"}
_REFERENCE_PREFIX: Final = r"\A(?:invoice|inv|order|ord|bill|number|num|no|nr|po|reference|ref|id)*0*"
_RETRY_SUFFIX: Final = r"(?<=\d)(?:retry|retried|attempt|try|resend|resubmit|again)\d*\Z"
# A UUID, or a Unix time in seconds or milliseconds.
_GENERATED_ID: Final = r"(?i)[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|(?<!\d)1[6-9]\d{8}(?:\d{3})?(?!\d)"


class PriorAttempt(NamedTuple):
    id: str
    state: PriorState
    match_type: MatchType
    is_same_session: bool
    timestamp: str
    service: str


def check_duplicates(
    attempts: Sequence[PriorAttempt], now: str, *, is_transfer: bool, is_session_implicit: bool, may_repeat: bool
) -> list[Violation]:
    """With `may_repeat`, from the settings, only an attempt with an unknown outcome is a violation."""
    conditions = {
        "any": True,
        "replay": is_transfer and is_session_implicit,
        "restart": is_transfer or is_session_implicit,
    }
    exact_ids = {attempt.id for attempt in attempts if attempt.match_type == "exact"}
    matches = [
        (rule.code, attempt)
        for attempt in attempts
        if (attempt.match_type in ("exact", "reference") or attempt.id not in exact_ids)
        and (rule := _DECISION_TABLE[attempt.match_type, attempt.state][not attempt.is_same_session])
        and conditions[rule.applies_to]
        and to_unix_time(now) - to_unix_time(attempt.timestamp) < rule.max_age_seconds
        and (attempt.state == "unknown" or not may_repeat)
    ]
    violations: list[Violation] = []
    for code in _MESSAGES:
        if attempt := next((attempt for match_code, attempt in matches if match_code == code), None):
            violations.append(Violation(code, _format_message(code, attempt), attempt.id))
            reported_ids = {attempt.id for match_code, attempt in matches if match_code == code}
            matches = [match for match in matches if match[1].id not in reported_ids]
    return violations


def _format_message(code: ViolationCode, attempt: PriorAttempt) -> str:
    return _MESSAGES[code].format(
        id=attempt.id,
        timestamp=attempt.timestamp,
        service="this service" if attempt.service == "unknown" else attempt.service,
        state=_STATE_DESCRIPTIONS[attempt.state],
        relation="has the same payee and amount as" if attempt.match_type == "transfer" else "repeats the call of",
    )


def compute_leg_keys(tool: str, legs: Sequence[Payment], *, is_transfer: bool) -> list[list[str]]:
    """Return the keys to store for each leg.

    A transfer with an invoice number gets a distinct payee-and-amount key, which only calls without one look up.
    Its other references get distinct keys too, because two invoices may belong to one order.
    """

    def compute_keys(group: Sequence[Payment]) -> list[str]:
        keys = _compute_transfer_keys(tool, group)[:1] if is_transfer else []
        return [f"{key}r" for key in keys] if all(map(_has_stable_reference, group)) else keys

    call_keys = compute_keys(legs)
    return [
        call_keys
        + (compute_keys([leg]) if leg.payee and len(legs) > 1 else [])
        + _compute_reference_keys(tool, leg, leg.reference, leg.other_references)
        for leg in legs
    ]


def compute_lookup_keys(tool: str, legs: Sequence[Payment], *, is_transfer: bool) -> dict[str, MatchType]:
    """Return the keys under which `compute_leg_keys` stored the earlier payments that match `legs`."""
    keys: dict[str, MatchType] = {}
    for group in [legs, *([leg] for leg in legs if leg.payee and len(legs) > 1)] if is_transfer else ():
        for key in _compute_transfer_keys(tool, group):
            keys[key] = "transfer"
            if not all(map(_has_stable_reference, group)):
                keys[f"{key}r"] = "transfer"
    for leg in legs:
        all_references = ", ".join(filter(None, (leg.reference, leg.other_references)))
        keys |= dict.fromkeys(_compute_reference_keys(tool, leg, all_references, leg.reference), "reference")
    return keys


def _has_stable_reference(leg: Payment) -> bool:
    """A client may generate an order id or an untyped reference again for each attempt."""
    text = leg.reference or ""
    return bool(text) and not text.startswith(UNTYPED_REFERENCE_PREFIX) and not re.search(_GENERATED_ID, text)


def _compute_transfer_keys(tool: str, legs: Sequence[Payment]) -> list[str]:
    """Return the key of the payees and total, followed by its format 1 form if that differs."""
    return list(_hash_transfer(tool, *[(leg.amount, leg.payee, None if leg.payee else leg.service) for leg in legs]))


@lru_cache(maxsize=16)  # One payment needs the same keys for its lookup, its reservation and its record.
def _hash_transfer(tool: str, *legs: tuple[Decimal | None, str | None, str | None]) -> tuple[str, ...]:
    amounts = [amount for amount, _, _ in legs if amount]
    if not legs or len(amounts) < len(legs):
        return ()
    total = format_decimal(reduce(EXACT.add, amounts, ZERO))
    payees, format_1_payees = [
        sorted({normalize(payee) if payee else f"{tool} {service or ''}" for _, payee, service in legs})
        for normalize in (_normalize_payee, normalize_reference)
    ]
    key = _hash_values(payees, total)
    return (key,) if payees == format_1_payees else (key, _hash_values(format_1_payees, total))


def _compute_reference_keys(tool: str, leg: Payment, primary: str | None, secondary: str | None) -> list[str]:
    """Two calls match if the `reference` of either is among the references of the other."""
    if leg.kind == "refund" or not (leg.reference or leg.idempotency_key):
        return []
    payee = _normalize_payee(leg.payee or leg.service or tool)
    keys = [
        _hash_values(payee, namespace, reference, leg.test)
        for namespace, references in ((0, primary), (2, secondary))
        for reference in normalize_business_references(references)
    ]
    return [*keys, _hash_values(payee, 1, leg.idempotency_key, leg.test)] if leg.idempotency_key else keys


def _normalize_payee(payee: str) -> str:
    """Two addresses that differ only in case or punctuation collide here, which costs at most an ask."""
    return "".join(filter(str.isalnum, payee.casefold())) or payee


def normalize_business_references(references: str | None) -> list[str]:
    """`references` has one invoice or order number, or several separated by a comma and a space."""
    return list(map(_normalize_business_reference, references.split(", "))) if references else []


def _normalize_business_reference(reference: str) -> str:
    """Give `INV-0017`, `Invoice #17`, `INV-17-retry` and `17` one spelling."""
    text = re.sub(_RETRY_SUFFIX, "", "".join(filter(str.isalnum, reference.casefold())))
    return re.sub(_REFERENCE_PREFIX, "", text) or text or reference


def _hash_values(*values: object) -> str:
    return sha256(ascii(values).encode()).hexdigest()[:32]
