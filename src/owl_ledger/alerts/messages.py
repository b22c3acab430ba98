"""Build alerts from new ledger entries, and the daily digest."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from decimal import Decimal
from typing import Any, Final
lazy from datetime import datetime

from owl_ledger.alerts.outbox import Alert, AlertMessage, Outbox
from owl_ledger.ledger.approval_links import build_link_path
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import get_budget_status
from owl_ledger.ledger.queries import sum_payments
from owl_ledger.ledger.receipts import create_checkpoint
from owl_ledger.ledger.verification import load_last_verification
from owl_ledger.model.entries import RefusalEntry
from owl_ledger.model.errors import VerificationError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json
from owl_ledger.model.leg_summary import format_leg_total, format_payees
from owl_ledger.model.money import EXACT, Money
from owl_ledger.model.policy import PERIODS
from owl_ledger.model.query import PaymentQuery, Sum
from owl_ledger.model.record import SECONDARY_BUCKETS, PaymentRecord, get_section
from owl_ledger.model.text import escape_unprintable
from owl_ledger.model.timestamps import DAY, format_timestamp, parse_duration, to_unix_time
from owl_ledger.store import payments
from owl_ledger.store.alert_queries import count_pending_reviews, iterate_alert_entries
from owl_ledger.store.database import count_entries

_REFUSAL_PREFIX: Final = "refusal:"
_INITIAL_SCAN_ENTRIES: Final = 10_000
_BUDGET_SUPPRESSION_SECONDS: Final = 32 * DAY
_BUDGET_THRESHOLDS: Final = (100, 80)
_MAX_DIGEST_LINES: Final = 8
# Chat services render these as mentions, links or markup, whatever format the message declares.
_MARKUP_REPLACEMENTS: Final = str.maketrans("<>[]@", "‹›［］＠")


def escape_alert_text(text: object, length: int = 80) -> str:
    """Return untrusted `text` as one line of at most `length` characters with no active markup."""
    line = escape_unprintable(str(text)[: length + 1]).translate(_MARKUP_REPLACEMENTS).replace("://", "：//")
    return line if len(line) <= length else f"{line[: length - 1]}…"


def collect_alerts(context: LedgerContext, outbox: Outbox, now: float) -> None:
    """Add an alert to `outbox` for each new entry that requires one."""
    entry_count, start, since = count_entries(context.db), outbox.next_seq, ""
    if start is None:  # First scan: only entries written since alerts were enabled.
        start, since = entry_count - _INITIAL_SCAN_ENTRIES, format_timestamp(os.stat(context.home.config).st_mtime)
    sessions: dict[str, None] = {}
    for seq, kind, entry in _iterate_live_entries(context, start, entry_count):
        if str(entry.get("timestamp")) < since and not entry.get("no_result"):
            continue
        if kind == "owner":  # After an owner action, an identical refusal alerts again.
            outbox.clear_suppression(_REFUSAL_PREFIX)
        elif kind == "refusal":
            if not entry.get("observed"):
                outbox.add_alert(_build_refusal_alert(context, seq, entry), now)
        elif stored := payments.find_by_id(context.db, entry.get("amends") or entry["id"]):
            record = stored.record
            sessions[str(get_section(record, "context").get("session_key") or "")] = None
            if entry.get("status") == record["status"] == "unknown" and not _is_non_blocking(record):
                outbox.add_alert(_build_unknown_outcome_alert(record), now)
            elif kind == "amendment" and entry.get("review") and entry.get("resolved", "") is None:
                outbox.add_alert(_build_overruled_alert(record, entry["review"]), now)
    for session in sessions:
        for alert in filter(None, map(_build_budget_alert, get_budget_status(context, session))):
            outbox.add_alert(alert, now)
    outbox.next_seq = entry_count


def _iterate_live_entries(context: LedgerContext, start: int, end: int) -> Iterator[tuple[int, str, Any]]:
    """Skip imported entries and entries written while alerts were disabled."""
    is_importing = is_disabled = False  # Both markers of an import batch are in one transaction.
    with closing(iterate_alert_entries(context.db, start, end)) as rows:
        for seq, kind, body in rows:
            if kind != "owner" and (is_importing or is_disabled):
                continue
            entry = decode_stored_json(body)
            action = entry["action"] if kind == "owner" else None
            if action in ("import", "import done"):
                is_importing = action == "import"
            elif action == "setting" and entry["name"] == "alert_urls":
                is_disabled = not entry["value"]
            else:
                yield seq, kind, entry


def _is_non_blocking(record: PaymentRecord) -> bool:
    """Return whether the call succeeded without confirming a payment, or only a community pattern matched."""
    return bool(record.get("silent") or record.get("watched"))


def _describe_call(legs: Sequence[Mapping[str, Any]], entry: Mapping[str, Any]) -> str:
    call_context = get_section(entry, "context")
    text = escape_alert_text(call_context.get("tool_name") or "Logged by hand", 60)
    if legs:
        text += f": {escape_alert_text(format_leg_total(legs))} to {escape_alert_text(format_payees(legs, 1), 100)}"
    agent = entry.get("token") or call_context.get("agent")
    return f"{text} (agent {escape_alert_text(agent, 40)})" if agent else text


def _build_refusal_alert(context: LedgerContext, seq: int, refusal: RefusalEntry) -> Alert:
    lines = [_describe_call(refusal["legs"], refusal), escape_alert_text(refusal["cause"], 240)]
    is_held = refusal["verdict"] == "ask"
    if is_held:
        if public_url := context.load_settings().public_url:
            lines.append(f"Approve or reject: {public_url.rstrip('/')}{build_link_path(context, seq, refusal)}")
        lines.append(f"To allow it once: owl approve {refusal['id']}")
    group = f"{_REFUSAL_PREFIX}{refusal.get('token', '')}:{','.join(sorted(set(refusal['rules'])))}"
    title = "Owl Ledger held a payment for you" if is_held else "Owl Ledger blocked a call"
    return Alert(group, _REFUSAL_PREFIX + refusal["id"], title, "\n".join(lines))


def _build_unknown_outcome_alert(record: PaymentRecord) -> Alert:
    remedy = f"Check with the provider, then: owl resolve {escape_alert_text(record['id'])} --paid (or --not-paid)"
    text = f"{_describe_call([record], record)}\nNobody knows whether it was paid. {remedy}"
    return Alert("unknown", f"unknown:{record['id']}", "Owl Ledger: a payment's outcome is unknown", text)


def _build_overruled_alert(record: PaymentRecord, reason: str) -> Alert:
    details = f"{escape_alert_text(reason, 240)} Payment: {escape_alert_text(record['id'])}"
    text = f"{_describe_call([record], record)}\n{details}"
    return Alert("overruled", f"overruled:{record['id']}", "Owl Ledger: a payment marked as not paid was paid", text)


def _build_budget_alert(status: JsonObject) -> Alert | None:
    used, limit = EXACT.multiply(Decimal(status["used"]), 100), Decimal(status["limit"])
    level = next((level for level in _BUDGET_THRESHOLDS if used >= EXACT.multiply(limit, level)), None)
    if level is None:
        return None
    group = f"budget:{status['id']}:{level}"
    is_rolling = (
        status["per"] not in PERIODS
    )  # Its start moves with the clock, so it alerts once for each window length.
    key = f"{group}:{status['limit']}:{None if is_rolling else status['starts']}:{status['session']!a}"
    suppression_seconds = parse_duration(status["per"]) if is_rolling else _BUDGET_SUPPRESSION_SECONDS
    text = _format_budget_usage(status) + (
        f" (session {escape_alert_text(status['session'])})" if status["session"] else ""
    )
    return Alert(group, key, f"Owl Ledger: a budget is at {level}%", text, suppression_seconds)


def _format_budget_usage(status: JsonObject) -> str:
    return f"{escape_alert_text(status['name'])}: {status['used']} used, {status['left']} left"


def build_verification_alert(cause: str) -> Alert:
    text = f"{escape_alert_text(cause, 500)}\nKeep the ledger as it is, and run: owl verify"
    return Alert(
        "verification", f"verification:{escape_alert_text(cause, 200)}", "Owl Ledger failed its verification", text
    )


def build_digest(context: LedgerContext, starts: str, ends: str) -> AlertMessage:
    """Return the totals from `starts` to `ends`, the current state and, last, the signed checkpoint."""
    zone = context.load_settings().zone
    first, last = (
        datetime.fromtimestamp(unix_time, zone).date() for unix_time in (to_unix_time(starts), to_unix_time(ends) - 1)
    )
    budgets = [status for status in get_budget_status(context) if status["starts"]]
    lines = [
        *_format_totals(sum_payments(context, PaymentQuery(starts, ends))),
        *(f"Budget now, {_format_budget_usage(status)}" for status in budgets[:_MAX_DIGEST_LINES]),
        "Waiting for you: {} held calls, {} payments to review".format(*count_pending_reviews(context.db)),
    ]
    if verified := load_last_verification(context.home):
        lines.append(f"Verification: {'passed' if verified.valid else 'FAILED'} at {escape_alert_text(verified.at)}")
    try:
        lines += ["", "Save what follows as FILE for: owl verify --checkpoint FILE", "", create_checkpoint(context)]
    except VerificationError as error:
        lines.append(escape_alert_text(error, 500))
    days = str(last) if first == last else f"{first} to {last}"
    return AlertMessage(f"Owl Ledger digest for {days}", "\n".join(lines), urgent=False)


def _format_totals(sums: list[Sum]) -> Iterator[str]:
    for bucket in ("spent", *SECONDARY_BUCKETS):
        bucket_sums = [row for row in sums if row.bucket == bucket and row.payments]
        amounts = [
            escape_alert_text(Money(row.amount, row.currency)) for row in bucket_sums if row.payments > row.unpriced
        ]
        if len(amounts) > _MAX_DIGEST_LINES:
            amounts[_MAX_DIGEST_LINES:] = [f"{len(amounts) - _MAX_DIGEST_LINES} more currencies"]
        if unpriced := sum(row.unpriced for row in bucket_sums):
            amounts.append(f"{unpriced} of unknown amount")
        if bucket_sums:
            yield f"{bucket.capitalize()}: {', '.join(amounts)} (payments: {sum(row.payments for row in bucket_sums)})"
        elif bucket == "spent":
            yield "Spent: nothing"
