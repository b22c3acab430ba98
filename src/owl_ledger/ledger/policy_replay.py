"""`owl policy test`: replay the ledger's history through the real guard, on a temporary ledger with another policy."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import groupby
from tempfile import TemporaryDirectory
from typing import Final, NamedTuple, cast, override

from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.patterns import find_pattern
from owl_ledger.ledger import tool_calls
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.events import build_admission_request, build_call_report, normalize_call
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.ledger.policy_apply import load_policy_document, store_policy_document
from owl_ledger.ledger.policy_file import parse_policy
from owl_ledger.log import set_log_directory
from owl_ledger.model.call import Call, Result
from owl_ledger.model.entries import ActivityEntry, RefusalEntry, Reservation
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.model.json_codec import JsonObject, decode_call_json, get_string
from owl_ledger.model.leg_summary import format_leg_total, format_payees, sum_legs
from owl_ledger.model.money import EXACT, ZERO, format_decimal
from owl_ledger.model.payment import (
    DECLARED_RULE_ID,
    CallAnalysis,
    Intent,
    IntentType,
    Pattern,
    Payment,
    PaymentKind,
    PaymentStatus,
    ResultAnalysis,
)
from owl_ledger.model.record import (
    Leg,
    PaymentRecord,
    get_bucket,
    get_currency,
    get_money,
    get_section,
    get_service_name,
)
from owl_ledger.model.timestamps import to_unix_time
from owl_ledger.store import replay_queries
from owl_ledger.store.activity import compute_activity_stats
from owl_ledger.store.activity_projection import catch_up_activity
from owl_ledger.store.database import Database, count_entries
from owl_ledger.store.home import Home, LedgerLocation
from owl_ledger.store.payment_calls import find_paying_call
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Transaction

MAX_LISTED_CALLS: Final = 1000
# Records from other sources use budgets, but have no tool call for the guard to stop.
_TOOL_CALL_SOURCES: Final = ("auto", "import")
_PAID_BUCKETS: Final = ("spent", "unverified", "unknown")


class _HistoryEvent(NamedTuple):
    timestamp: str
    records: list[PaymentRecord]  # Empty for a logged call that only the tested patterns identify as a payment.
    activity: ActivityEntry | None
    reservation: Reservation | None = None


class _TemporaryContext(LedgerContext):
    """A local ledger on a simulated clock that never syncs, whatever the environment names."""

    def __init__(self, path: str) -> None:
        home, self.unix_time = Home(path), 0.0
        home.location = LedgerLocation()
        super().__init__(home, clock=lambda: self.unix_time)

    @override
    def open_transaction(self, *, durable: bool = True) -> Transaction:
        return super().open_transaction(durable=False)


@operation("viewer", name="test_policy", is_slow=True)
def replay_history(context: LedgerContext, text: str, since: str = "") -> JsonObject:
    """Return what the TOML policy `text` would have stopped among the calls from the timestamp `since` on.

    The keys are `calls`, `stopped_count`, `by_cause`, `totals`, and the first MAX_LISTED_CALLS as `stopped`.
    """
    document = parse_policy(text)
    catch_up_activity(context.db)
    document = document._replace(settings=load_policy_document(context).settings | document.settings)
    _, current_patterns = tool_calls.get_changed_patterns(context, -1) or (0, ())
    patterns = (*document.patterns, *(pattern for pattern in current_patterns if pattern.provider_rules))
    call_count, stopped, cause_counts, totals = 0, list[JsonObject](), Counter[str](), dict[str, Decimal]()
    with TemporaryDirectory(prefix="owl-policy-test-") as directory, _TemporaryContext(directory) as replay:
        set_log_directory(context.home.path)
        with replay.open_transaction() as transaction:
            log_owner_action(transaction, "shop", load_state(context.db, "shops"))
            store_policy_document(replay, transaction, document)
        for event in _iterate_history(context.db, document.patterns, since):
            replay.unix_time, replay.token_name = max(to_unix_time(event.timestamp), 0), ""
            if event.records and not _is_from_call(event.records[0]):
                with replay.open_transaction() as transaction:
                    transaction.append_payments(list(map(_strip_history, event.records)))
                continue
            call_count += 1
            if refusal := _replay_call(replay, event, patterns, f"replay-{call_count}"):
                cause_counts[refusal["rules"][0]] += 1
                paid_records = [record for record in event.records if get_bucket(record) in _PAID_BUCKETS]
                for currency, value in sum_legs(paid_records).exact.items():
                    totals[currency] = EXACT.add(totals.get(currency, ZERO), value)
                if len(stopped) < MAX_LISTED_CALLS:
                    stopped.append(_describe_stopped_call(event, refusal))
    return {
        "calls": call_count,
        "stopped_count": cause_counts.total(),
        "by_cause": dict(cause_counts.most_common()),
        "totals": {currency: format_decimal(value) for currency, value in totals.items()},
        "stopped": stopped,
    }


def _is_from_call(record: PaymentRecord) -> bool:
    return bool(get_string(record.get("context"), "tool_name")) and record.get("source") in _TOOL_CALL_SOURCES


def _strip_history(record: PaymentRecord) -> PaymentRecord:
    """Return `record` as a new entry, with its amendments folded in."""
    return cast("PaymentRecord", {key: value for key, value in record.items() if key != "amendments"})


def _iterate_history(db: Database, patterns: list[Pattern], since: str) -> Iterator[_HistoryEvent]:
    def get_call_identity(row: tuple[str, int, PaymentRecord]) -> object:
        timestamp, seq, record = row
        is_grouped = "guard" in record and _is_from_call(record)
        return (timestamp, record.get("token"), record["context"]) if is_grouped else seq

    def iterate_payment_events() -> Iterator[_HistoryEvent]:
        for _, group in groupby(replay_queries.iterate_dated_payments(db, since), get_call_identity):
            timestamps, seqs, records = zip(*group, strict=True)
            activity = find_paying_call(db, seqs[0], records[0]["id"])
            record = records[0]
            # Settling a reservation always stores a duration, so most calls without one need no search.
            has_duration = record.get("execution_time_ms") is not None or "no_result" in record
            may_be_reserved = record.get("source") == "auto" and "guard" in record and has_duration
            reservation = replay_queries.find_reservation(db, seqs[0], record["id"]) if may_be_reserved else None
            yield _HistoryEvent(timestamps[0], list(records), activity, reservation)

    def iterate_call_events(tool: str) -> Iterator[_HistoryEvent]:
        calls = replay_queries.iterate_completed_calls(db, tool, since)
        return (_HistoryEvent(call["timestamp"], [], call) for call in calls if not call.get("payments"))

    tools = [tool for tool in compute_activity_stats(db, since)["by_tool"] if find_pattern(tool, tuple(patterns))]
    return heapq.merge(iterate_payment_events(), *map(iterate_call_events, tools), key=lambda event: event.timestamp)


def _build_call(event: _HistoryEvent, call_id: str) -> tuple[Call, bool]:
    """Return the event's call, and whether its complete arguments are known."""
    fields = get_section(event.records[0], "context") if event.records else {}
    skill = get_string(fields, "skill")
    if logged := event.activity:
        return Call(logged["tool"], logged["args"], logged["session"], call_id, logged["agent"], skill), True
    tool, session, agent = (get_string(fields, key) for key in ("tool_name", "session_key", "agent"))
    try:
        args, has_arguments = decode_call_json(get_string(fields, "tool_args_summary")), True
    except InvalidInputError:
        args, has_arguments = {"input_hash": fields.get("input_hash") or call_id}, False
    return Call(tool, args, session, call_id, agent, skill), has_arguments


def _find_undetectable_legs(event: _HistoryEvent, analysis: CallAnalysis, *, has_arguments: bool) -> Sequence[Leg]:
    """Return the expected legs of a call whose stored arguments do not show what the guard knew."""
    if event.reservation is None:
        return () if has_arguments else event.records
    is_undetected = analysis.intent is None and not event.records[0].get("pattern_only")
    is_declared = event.reservation.get("rule") == DECLARED_RULE_ID
    return event.reservation["legs"] if is_undetected or is_declared or not has_arguments else ()


def _build_payment(record: Leg) -> Payment:
    """Return the final outcome of `record`. An imported record may have any shape."""
    amount, bucket = get_section(record, "amount"), get_bucket(record)
    money = get_money(amount)
    statuses: dict[str, PaymentStatus] = {"none": "failed", "unknown": "unknown", "unverified": "unverified"}
    kinds: dict[str, PaymentKind] = {"swap": "swap", "refund": "refund"}
    return Payment(
        status=statuses.get(bucket, "confirmed"),
        kind=kinds.get(bucket, "payment"),
        failure_type="pre_payment" if bucket == "none" else None,
        amount=money.value if money else None,
        currency=get_currency(amount),
        chain=get_string(amount, "chain") or None,
        payee=get_string(record, "payee") or None,
        service=get_service_name(record),
        url=get_string(record.get("service"), "url") or None,
        idempotency_key=get_string(record, "idempotency_key") or None,
        reference=get_string(record, "reference") or None,
        cap=get_money(get_section(record, "budget_hold")) if money is None else None,
        test=record.get("test") is True,
        charge=record.get("charge") is True,
        is_unconfirmed_success=record.get("silent") is True,
        has_receipt="receipt_tools" in record,
    )


def _replay_call(
    replay: _TemporaryContext, event: _HistoryEvent, patterns: tuple[Pattern, ...], call_id: str
) -> RefusalEntry | None:
    """Admit the call with only what was known before it ran. Return its refusal, or else record its outcome."""
    call, has_arguments = _build_call(event, call_id)
    call, payments = normalize_call(call), tuple(map(_build_payment, event.records))
    analysis = analyze_call(call, patterns)
    if legs := _find_undetectable_legs(event, analysis, has_arguments=has_arguments):
        expected = tuple(_build_payment(leg)._replace(status="unknown", failure_type=None) for leg in legs)
        intent_type: IntentType = "request" if expected[0].url or not expected[0].payee else "transfer"
        analysis = analysis._replace(intent=Intent(DECLARED_RULE_ID, expected, intent_type))
    replay.token_name = get_string(event.records[0] if event.records else event.activity, "token")
    first_seq = count_entries(replay.db)
    decision = tool_calls.admit_call(replay, build_admission_request(call, analysis, None))
    if decision.verdict != "allow":
        if refusal := replay_queries.find_refusal_from(replay.db, first_seq):
            return refusal
        raise LedgerError(f"The replay failed at {event.timestamp}. {decision.reason}")
    logged = event.activity
    result = Result(logged["result"], logged["status"] == "error") if logged and not payments else Result("")
    report = build_call_report(call, result, analysis, patterns)
    tool_calls.record_result(replay, report._replace(analysis=ResultAnalysis(payments)) if payments else report)
    return None


def _describe_stopped_call(event: _HistoryEvent, refusal: RefusalEntry) -> JsonObject:
    legs = event.records or refusal["legs"]
    return {
        "timestamp": event.timestamp,
        "verdict": refusal["verdict"],
        "rules": refusal["rules"],
        "cause": refusal["cause"],
        "amount": format_leg_total(legs),
        "payee": format_payees(legs),
        "agent": refusal.get("token") or refusal["context"]["agent"],
        "tool": refusal["context"]["tool_name"],
        "payments": [record["id"] for record in event.records],
    }
