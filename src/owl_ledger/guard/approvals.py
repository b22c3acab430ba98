"""Apply the owner's approvals and rejections to the violations of a call."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.guard.payment_state import get_reserved_amount
from owl_ledger.guard.violations import RECURRING_CODES, Violation, compute_verdict
from owl_ledger.model.call import ViolationCode
from owl_ledger.model.entries import StoredApproval
from owl_ledger.model.money import EXACT, ZERO, format_decimal
from owl_ledger.model.record import Leg
from owl_ledger.model.timestamps import format_timestamp, to_unix_time

# A recurring call may be early by this fraction of its interval. Its schedule does not move, so the rate is unchanged.
_JITTER_FRACTION: Final = 1 / 3
_REJECTED_VIOLATION: Final = Violation("rejected", "The owner has rejected this payment. Do not retry it or reword it.")


class CallPrice(NamedTuple):
    amounts: Mapping[str, str]  # The reserved total in each currency.
    is_unbounded: bool  # Some amount or loop count is unknown or estimated.

    def is_within(self, limit: CallPrice) -> bool:
        return (limit.is_unbounded or not self.is_unbounded) and all(
            Decimal(value) <= Decimal(limit.amounts[currency]) if currency in limit.amounts else limit.is_unbounded
            for currency, value in self.amounts.items()
        )


def compute_call_price(legs: Sequence[Leg]) -> CallPrice:
    totals: dict[str, Decimal] = {}
    is_unbounded = not legs
    for leg in legs:
        money = get_reserved_amount(leg)
        is_unbounded |= money is None or "estimated" in leg or leg.get("repeat_count", 1) is None
        if money:
            totals[money.currency] = EXACT.add(totals.get(money.currency, ZERO), money.value)
    return CallPrice({currency: format_decimal(total) for currency, total in totals.items()}, is_unbounded)


class Approval(NamedTuple):
    """An approval or a rejection, bound to the violations and the price that the owner was shown."""

    id: str
    session: str
    expires_at: str  # Of a rejection, or of the first use.
    waived_codes: Sequence[ViolationCode]
    max_price: CallPrice
    every_seconds: int | None = None
    is_rejection: bool = False
    fingerprint: str = ""  # The approved call, if the approval covers every query of its resource.
    description: str = ""

    def build_usage_key(self, fingerprint: str) -> str:
        return f"{self.id}:{fingerprint}" if self.fingerprint else self.id

    def to_json(self) -> StoredApproval:
        return {
            "id": self.id,
            "session": self.session,
            "until": self.expires_at,
            "lifts": list(self.waived_codes),
            "price": dict(self.max_price.amounts),
            "every_seconds": self.every_seconds,
            "rejected": self.is_rejection,
            "unbounded": self.max_price.is_unbounded,
            "fingerprint": self.fingerprint,
            "description": self.description,
        }

    @classmethod
    def from_json(cls, data: StoredApproval) -> Approval:
        price = CallPrice(data["price"], data.get("unbounded", True))
        return cls(
            data["id"],
            data["session"],
            data["until"],
            data["lifts"],
            price,
            data["every_seconds"],
            data["rejected"],
            data.get("fingerprint", ""),
            data.get("description", ""),
        )


class ApprovalRequest(NamedTuple):
    session: str
    fingerprint: str
    price: CallPrice
    now: str


class ApprovalUse(NamedTuple):
    usage_key: str
    scheduled_time: str


def apply_approvals(
    violations: list[Violation], approvals: Sequence[Approval], last_uses: Mapping[str, str], request: ApprovalRequest
) -> tuple[list[Violation], ApprovalUse | None]:
    """Return the remaining violations and the approval that the call consumes.

    One approval must waive every violation, so that the next refusal names them all. A call without violations
    consumes an approval too, or that approval could pay a second time.
    """
    if any(approval.is_rejection and request.now < approval.expires_at for approval in approvals):
        return violations if compute_verdict(violations) == "deny" else [_REJECTED_VIOLATION], None
    codes = {violation.code for violation in violations}
    for approval in sorted(approvals, key=lambda approval: approval.session != request.session):
        if approval.is_rejection or not request.price.is_within(approval.max_price):
            continue
        usage_key = approval.build_usage_key(request.fingerprint)
        waived_codes = set() if usage_key in last_uses else _find_first_use_codes(approval, request)
        scheduled_time = request.now
        if interval := approval.every_seconds:
            now = to_unix_time(request.now)
            due_time = to_unix_time(last_uses[usage_key]) + interval if usage_key in last_uses else now
            if now >= due_time - interval * _JITTER_FRACTION:
                waived_codes |= RECURRING_CODES
                scheduled_time = format_timestamp(max(now, due_time))
        if waived_codes and codes <= waived_codes:
            return [], ApprovalUse(usage_key, scheduled_time)
    return violations, None


def _find_first_use_codes(approval: Approval, request: ApprovalRequest) -> set[ViolationCode]:
    if request.now >= approval.expires_at or approval.fingerprint not in ("", request.fingerprint):
        return set()
    codes = set(approval.waived_codes)
    if "running" in codes:  # The earlier call may have finished since the refusal.
        codes.add("duplicate")
    # A held call may be retried from a new session, but a duplicate is specific to its session.
    return codes if approval.session == request.session else codes - {"duplicate", "running"}
