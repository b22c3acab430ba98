"""Record historical tool calls through the same detection and settlement as a hook."""

from collections.abc import Generator, Iterable, Iterator
from hashlib import sha256
from typing import Final, NamedTuple

from owl_ledger.detect.engine import analyze_call
from owl_ledger.guard.duplicates import RESULT_TIMEOUT_SECONDS
from owl_ledger.importers.batch_writer import BatchWriter
from owl_ledger.importers.summary import ImportSummary
from owl_ledger.ledger.activity import MAX_REQUEST_LENGTH, load_current_turn, log_turn
from owl_ledger.ledger.events import CallReport, build_call_report, compute_call_key, normalize_call
from owl_ledger.ledger.records import append_amendment
from owl_ledger.ledger.settlement import settle_call
from owl_ledger.ledger.tool_calls import append_result
from owl_ledger.model.call import Call, Result
from owl_ledger.model.entries import TurnEntry
from owl_ledger.model.json_codec import JsonObject, encode_json
from owl_ledger.model.payment import Pattern, ResultAnalysis
from owl_ledger.model.record import (
    IndexedCall,
    PaymentRecord,
    get_section,
    is_failed_before_payment,
    normalize_reference,
)
from owl_ledger.model.redact import redact_text_prefix
from owl_ledger.model.timestamps import format_timestamp, to_unix_time
from owl_ledger.store.bulk_queries import find_logged_calls, find_tool_payments_between
from owl_ledger.store.duplicate_index import find_by_call_key
from owl_ledger.store.legacy_owl import has_owl_row
from owl_ledger.store.store import Transaction

IMPORT_SOURCE: Final = "import"
_HOOK_SKEW_SECONDS: Final = 30  # Tolerance between a hook's timestamp and the transcript's.
# Spend Ledger timestamps a payment when it saves the result; Owl Ledger does when the call starts.
SAVE_DELAY_SECONDS: Final = 5
MAX_CALL_SECONDS: Final = 120


class HistoricalCall(NamedTuple):
    call: Call
    result: Result  # `running` if the source has no final result.
    start_time: str
    end_time: str
    request: str = ""
    owl_row_id: int | None = None


type HistoricalCalls = Generator[HistoricalCall]  # Keeps its source open until closed.


class AnalyzedCall(NamedTuple):
    """A historical call after detection and redaction."""

    report: CallReport
    end_time: str
    request: str | None
    skill: str | None
    spend_ledger_hash: str
    owl_row_id: int | None


def analyze_calls(calls: Iterable[HistoricalCall], patterns: tuple[Pattern, ...], now: str) -> Iterator[AnalyzedCall]:
    turn, skill = None, None
    expiry_cutoff = shift_timestamp(now, -RESULT_TIMEOUT_SECONDS)
    for historical in calls:
        call = normalize_call(historical.call)
        report = build_call_report(call, historical.result, analyze_call(call, patterns), patterns)
        if turn != (call.session, historical.request):
            turn, skill = (call.session, historical.request), None
        analysis = report.analysis
        if (
            historical.result.running
            and report.intent
            and not analysis.payments
            and historical.end_time < expiry_cutoff
        ):
            # A hook's reservation would have expired into an unknown payment.
            unknown = tuple(leg._replace(status="unknown") for leg in report.intent.expected)
            analysis = ResultAnalysis(unknown if report.intent.intent_type in ("transfer", "request") else ())
        request = (analysis.payments and redact_text_prefix(historical.request, MAX_REQUEST_LENGTH)) or None
        args_hash = hash_spend_ledger_input(encode_json(call.args)) if analysis.payments else ""
        stored_report = report._replace(timestamp=historical.start_time, analysis=analysis, loaded_skill=None)
        yield AnalyzedCall(stored_report, historical.end_time, request, skill, args_hash, historical.owl_row_id)
        skill = report.loaded_skill or skill


def import_calls(writer: BatchWriter, analyzed_calls: Iterable[AnalyzedCall], summary: ImportSummary) -> None:
    first_seq = None

    def import_call(transaction: Transaction, analyzed: AnalyzedCall) -> None:
        nonlocal first_seq
        entry_count = transaction.entry_count
        first_seq = first_seq or entry_count
        records = _record_call(transaction, analyzed, first_seq)
        summary.read += 1
        summary.added += transaction.entry_count > entry_count
        summary.already_present += transaction.entry_count == entry_count
        summary.payments += len(records)
        summary.for_review += sum(record["status"] in ("unknown", "unverified") for record in records)

    writer.write_items(analyzed_calls, import_call)


def _record_call(transaction: Transaction, analyzed: AnalyzedCall, first_seq: int) -> list[PaymentRecord]:
    report, call = analyzed.report, analyzed.report.call
    logged = _find_activity_entry(transaction, analyzed)
    if logged and (logged["delivery"] != "running" or not report.analysis.payments):
        return []
    if logged:  # A background call whose final result the hook may have missed.
        call = call._replace(session=logged["session"], call_id=logged["call_id"])
    elif not _is_unique_call_id(call.call_id):
        call = call._replace(call_id=f"{call.call_id}@{report.timestamp}")
    report = report._replace(call=call)
    key = compute_call_key(transaction.token_name, call, report.fingerprint)
    call_records = [historical.record for historical in find_by_call_key(transaction.db, key)]
    if (
        report.analysis.payments
        and not call_records
        and (existing := _find_existing_record(transaction, analyzed, first_seq))
    ):
        is_paid = any(payment.failure_type != "pre_payment" for payment in report.analysis.payments)
        report = report._replace(analysis=ResultAnalysis())
        if "guard" not in existing and is_paid:  # Spend Ledger stored no arguments, so add the fingerprint now.
            guard: list[IndexedCall] = [{"session": call.session, "keys": [report.fingerprint, key]}]
            append_amendment(
                transaction, existing, IMPORT_SOURCE, "A transcript showed the call behind this payment.", guard=guard
            )
    turn = _switch_turn(transaction, analyzed) if report.analysis.payments and not call_records else None
    if analyzed.owl_row_id is not None and has_owl_row(
        transaction.db, analyzed.owl_row_id, report.timestamp, call.tool
    ):
        added = settle_call(transaction, report, None, call_records, IMPORT_SOURCE)
    else:
        added = append_result(transaction, report, source=IMPORT_SOURCE)
    if turn:  # Restore the turn, because the session may still be active.
        log_turn(transaction, call.session, turn.get("request"), turn.get("skill"))
    return added


def _is_unique_call_id(call_id: str) -> bool:
    """Some providers restart call ids at 0 in every turn. Anthropic's ids and other long ones are random."""
    return call_id.startswith("toolu_") or len(call_id) >= 20


def _switch_turn(transaction: Transaction, analyzed: AnalyzedCall) -> TurnEntry | None:
    """Set the session's turn to the call's request and skill. Return the replaced turn, if it differed."""
    session = analyzed.report.call.session
    turn = load_current_turn(transaction, session)
    if (turn.get("request"), turn.get("skill")) == (analyzed.request, analyzed.skill):
        return None
    log_turn(transaction, session, analyzed.request, analyzed.skill)
    return turn


def _find_activity_entry(transaction: Transaction, analyzed: AnalyzedCall) -> JsonObject | None:
    """Search all sessions: a forked session copies earlier calls, and a hook renames a session on reset."""
    report, call = analyzed.report, analyzed.report.call
    time_range = (
        shift_timestamp(report.timestamp, -_HOOK_SKEW_SECONDS),
        shift_timestamp(analyzed.end_time, _HOOK_SKEW_SECONDS),
    )
    for entry in find_logged_calls(transaction.db, call.tool, call.call_id, *time_range):
        if entry.get("call_id") == f"{call.call_id}@{report.timestamp}":
            return entry
        key = compute_call_key(entry.get("token", ""), call._replace(session=entry["session"]), report.fingerprint)
        if entry.get("call_id") == call.call_id and (_is_unique_call_id(call.call_id) or entry.get("call_key") == key):
            return entry
    return None


def _find_existing_record(transaction: Transaction, analyzed: AnalyzedCall, first_seq: int) -> PaymentRecord | None:
    """Return Spend Ledger's record of this call, or a hook's record whose activity was archived."""
    report = analyzed.report
    time_range = (
        shift_timestamp(report.timestamp, -SAVE_DELAY_SECONDS),
        shift_timestamp(analyzed.end_time, SAVE_DELAY_SECONDS),
    )
    tx_hashes = {normalize_reference(payment.tx_hash) for payment in report.analysis.payments if payment.tx_hash}
    records = [
        record
        for _, record in find_tool_payments_between(transaction.db, *time_range, first_seq)
        if get_section(record, "context").get("input_hash") in (analyzed.spend_ledger_hash, report.fingerprint)
        and not (tx_hashes and record.get("tx_hash") and normalize_reference(str(record["tx_hash"])) not in tx_hashes)
        # Spend Ledger recorded some timeouts as declines, which must not hide a possible payment.
        and (
            not is_failed_before_payment(record)
            or all(payment.failure_type == "pre_payment" for payment in report.analysis.payments)
        )
    ]
    return min(records, key=lambda record: "guard" in record, default=None)


def hash_spend_ledger_input(compact_args: str) -> str:
    return sha256(compact_args.encode(errors="replace")).hexdigest()


def shift_timestamp(timestamp: str, seconds: float) -> str:
    return format_timestamp(max(to_unix_time(timestamp) + seconds, 0))
