"""The reasons to refuse a call, the resulting verdict, and the text that the agent receives."""

from collections.abc import Sequence
from typing import Final, NamedTuple

from owl_ledger.model.call import Verdict, ViolationCode

# A recurring approval waives these on every use, and any other code only on its first.
RECURRING_CODES: Final = frozenset[ViolationCode](("duplicate", "similar", "same_reference", "replay"))
DUPLICATE_CODES: Final[frozenset[ViolationCode]] = RECURRING_CODES.union(
    ("running", "running_elsewhere", "unknown_elsewhere")
)
APPROVABLE_CODES: Final[frozenset[ViolationCode]] = DUPLICATE_CODES.union(
    ("budget", "uncovered", "unpriced", "large", "new_payee", "unlisted_payee", "similar_rejected")
)
ASK_CODES: Final = APPROVABLE_CODES - {"duplicate", "running"}
_MAX_MESSAGES_PER_CODE: Final = 5


class Violation(NamedTuple):
    code: ViolationCode
    message: str
    prior_id: str | None = None  # The payment or reservation that the call duplicates.


def compute_verdict(violations: Sequence[Violation]) -> Verdict:
    if not violations:
        return "allow"
    return "ask" if all(violation.code in ASK_CODES for violation in violations) else "deny"


def select_review_id(codes: Sequence[str], refusal_id: str, prior_id: str | None) -> str | None:
    """Return the id that the owner acts on: the payment if its outcome is unknown, and otherwise the refusal."""
    return prior_id if codes[0] == "unknown" else refusal_id


def format_causes(violations: Sequence[Violation]) -> str:
    """Name every code, because one approval waives them all."""
    messages_by_code: dict[ViolationCode, list[str]] = {}
    for violation in violations:
        messages_by_code.setdefault(violation.code, []).append(violation.message)
    parts = []
    for messages in messages_by_code.values():
        parts += messages[:_MAX_MESSAGES_PER_CODE]
        if len(messages) > _MAX_MESSAGES_PER_CODE:
            parts.append(f"(And {len(messages) - _MAX_MESSAGES_PER_CODE} more.)")
    return " ".join(parts)


def format_reason(violations: Sequence[Violation], refusal_id: str, *, is_host_asking: bool) -> str:
    causes = format_causes(violations)
    codes = {violation.code for violation in violations}
    if not codes <= APPROVABLE_CODES:
        return causes
    if not codes <= ASK_CODES:
        return (
            f"{causes} Do not retry; tell the owner. If the repeat is meant, the owner can allow it once with "
            f"`owl approve {refusal_id}`, or regularly by adding `--every 1h`."
        )
    if is_host_asking:
        return f"This payment needs the owner's approval. {causes} The owner can also run `owl approve {refusal_id}`."
    return (
        f"Payment held for the owner; it did not run. {causes} Tell the owner, who can allow it once with "
        f"`owl approve {refusal_id}`. Retry only after that, with the same arguments."
    )
