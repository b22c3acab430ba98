"""Merge a tool call and its usage log line into one record, in either order.

They share no id, so they are matched by route and time. The call provides the context, and the line the cost.
"""

from collections.abc import Sequence
from typing import Final

from owl_ledger.guard.payment_state import build_amount_changes, build_status_changes, get_outcome
from owl_ledger.ledger.records import append_amendment
from owl_ledger.ledger.usage_logs import SERVICE
from owl_ledger.ledger.usage_logs.clawrouter import is_route_of_call, is_tool_tier
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import PaymentRecord, RecordChanges, get_money, get_section, is_failed_before_payment
from owl_ledger.model.timestamps import HOUR, MINUTE, format_timestamp, to_unix_time
from owl_ledger.store.payments import find_unjoined
from owl_ledger.store.store import Transaction

_CLOCK_SKEW_SECONDS: Final = MINUTE
_MAX_LOG_DELAY_SECONDS: Final = 15 * MINUTE  # A host may prompt its user first, or abandon a request that continues.


def join_call(transaction: Transaction, call: PaymentRecord, policy: Policy) -> PaymentRecord | None:
    """Merge the draft record `call` into the record of its line, if that line has been imported."""
    if is_failed_before_payment(call):
        return None
    start_time, end_time = map(format_timestamp, _compute_time_window(call))
    lines = find_unjoined(transaction.db, SERVICE, transaction.token_name, start_time, end_time, from_log=True)
    pair = _find_closest_pair([(call, line) for line in lines])
    if pair is None:
        return None
    changes = _build_amount_increase(pair[1], call, policy)
    changes["context"], changes["guard"] = call["context"], call["guard"]
    return append_amendment(transaction, pair[1], "hook", "A tool call showed this payment.", **changes)


def join_lines(transaction: Transaction, lines: Sequence[PaymentRecord], policy: Policy) -> list[PaymentRecord]:
    """Merge each line into the record of its call. Return the lines that have none."""
    unmatched = []
    for line in lines:
        call = _find_call_record(transaction, line) if is_tool_tier(line["usage_log"]["tier"]) else None
        if call is None:
            unmatched.append(line)
            continue
        changes = build_status_changes(call, get_outcome(line), "usage_log")
        changes["idempotency_key"], changes["usage_log"] = line["idempotency_key"], line["usage_log"]
        if not call.get("resolved") or get_money(call.get("amount")) is None:
            changes.update(_build_amount_increase(call, line, policy))
        append_amendment(transaction, call, "log", f"{SERVICE}'s usage log showed this payment.", **changes)
    return unmatched


def _find_call_record(transaction: Transaction, line: PaymentRecord) -> PaymentRecord | None:
    start_time, end_time = (format_timestamp(to_unix_time(line["timestamp"]) + offset) for offset in (-HOUR, HOUR))
    calls = find_unjoined(transaction.db, SERVICE, transaction.token_name, start_time, end_time, from_log=False)
    pair = _find_closest_pair([(call, line) for call in calls])
    return pair[0] if pair else None


def _find_closest_pair(pairs: list[tuple[PaymentRecord, PaymentRecord]]) -> tuple[PaymentRecord, PaymentRecord] | None:
    matches = (pair for pair in pairs if _is_matching_line(*pair))
    return min(matches, key=lambda pair: _compute_time_distance(*pair), default=None)


def _build_amount_increase(record: PaymentRecord, observed: PaymentRecord, policy: Policy) -> RecordChanges:
    """An agent can write to the log, so a merge never lowers an amount."""
    known, amount = get_money(record.get("amount")), get_money(observed["amount"])
    if amount and (known is None or (amount.currency == known.currency and amount.value > known.value)):
        return build_amount_changes(record, amount, policy, observed["amount"]["chain"])
    return {}


def _get_duration_seconds(record: PaymentRecord) -> float:
    duration_ms = record.get("execution_time_ms")
    return min(duration_ms / 1000, HOUR) if isinstance(duration_ms, int) else 0


def _compute_time_window(call: PaymentRecord) -> tuple[float, float]:
    """Return the range of its line's time. A call's timestamp is its start if it was reserved, otherwise its end."""
    call_time, duration = to_unix_time(call["timestamp"]), _get_duration_seconds(call)
    return call_time - duration - _CLOCK_SKEW_SECONDS, call_time + duration + _MAX_LOG_DELAY_SECONDS


def _is_matching_line(call: PaymentRecord, line: PaymentRecord) -> bool:
    context, usage = get_section(call, "context"), line["usage_log"]
    tool, arguments = str(context.get("tool_name")), str(context.get("tool_args_summary"))
    if not is_route_of_call(tool, arguments, usage["tier"], usage["route"]):
        return False
    start_time, end_time = _compute_time_window(call)
    return start_time <= to_unix_time(line["timestamp"]) <= end_time


def _compute_time_distance(call: PaymentRecord, line: PaymentRecord) -> float:
    delay = to_unix_time(line["timestamp"]) - to_unix_time(call["timestamp"])
    return min(abs(delay), abs(delay - _get_duration_seconds(line)))
