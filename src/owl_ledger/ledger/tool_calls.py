"""The operations before and after a tool call. For a call that cannot pay, they import no payment code."""

from typing import Final, NamedTuple

from owl_ledger.detect.prefilter import is_ledger_denial
from owl_ledger.ledger.activity import load_current_turn, log_call, log_turn
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.correlation import Correlation, correlate_result
from owl_ledger.ledger.events import AdmissionRequest, CallReport, compute_call_key
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.rule_files import get_patterns_version, load_active_patterns
from owl_ledger.model.call import ALLOW, Call, Decision
from owl_ledger.model.errors import LedgerError
from owl_ledger.model.payment import Intent, Pattern
from owl_ledger.model.timestamps import DAY, format_timestamp, normalize_timestamp
from owl_ledger.store.duplicate_index import find_by_call_key, look_up_call
from owl_ledger.store.store import Transaction
lazy from owl_ledger.guard.violations import Violation
lazy from owl_ledger.ledger.admission import admit_payment, refuse_call
lazy from owl_ledger.ledger.history import infer_intent
lazy from owl_ledger.ledger.reservations import build_empty_reservation, expire_reservation
lazy from owl_ledger.ledger.settlement import settle_call
lazy from owl_ledger.model.entries import ActivityDetails, Delivery, Reservation
lazy from owl_ledger.model.record import PaymentRecord
lazy from owl_ledger.store.call_lookups import find_running_calls
lazy from owl_ledger.store.refusals import has_concurrent_duplicate

_BACKGROUND_SECONDS: Final = 7 * DAY


class PatternSet(NamedTuple):
    version: int = 0
    patterns: tuple[Pattern, ...] = ()


def build_error_denial(error: Exception) -> Decision:
    return Decision("deny", f"Payment blocked: it could not be recorded. {error} Tell the owner.")


def format_owner_only_reason(action: str) -> str:
    return f"Call blocked: only the owner may {action}, not an agent. Tell the owner, and don't try another way."


@operation("reporter", name="admit", is_on_call_path=True)
def admit_call(context: LedgerContext, attempt: AdmissionRequest) -> Decision:
    if attempt.restricted_action:
        with context.open_transaction(durable=False) as transaction:
            violation = Violation("owner_only", format_owner_only_reason(attempt.restricted_action))
            return refuse_call(transaction, attempt, [violation])
    intent, is_rerun = _find_intent(context, attempt)
    if intent is None:
        # A reservation distinguishes the result of a rerun from a redelivery, and lets the proxy find its host call.
        if is_rerun or (attempt.call.proxy_run and not attempt.call.is_http):
            with context.open_transaction(durable=False) as transaction:
                reservation = build_empty_reservation(transaction, attempt.call, attempt.fingerprint)
                # Unlike activity, reservations are never archived or purged.
                del reservation["context"]["user_request"], reservation["context"]["tool_args_summary"]
                transaction.append(reservation)
        return ALLOW
    try:
        return admit_payment(context, attempt, intent)
    except LedgerError as error:
        return build_error_denial(error)


@operation("reporter", name="preview", is_on_call_path=True)
def preview_call(context: LedgerContext, attempt: AdmissionRequest) -> Decision:
    """Return the decision that `admit` would, without reserving. Only a call that needs approval is stored."""
    if attempt.restricted_action:
        return Decision("deny", format_owner_only_reason(attempt.restricted_action))
    intent, _ = _find_intent(context, attempt)
    request = attempt._replace(call=attempt.call._replace(can_ask=True, is_proxied=False, is_http=False))
    return admit_payment(context, request, intent, is_preview=True) if intent else ALLOW


def _find_intent(context: LedgerContext, request: AdmissionRequest) -> tuple[Intent | None, bool]:
    """Return the detected or inferred intent, and whether a call without one was already logged under its id."""
    call, keys = request.call, request.keys
    if request.intent and request.intent.intent_type != "watch":
        return request.intent, False
    call_key = compute_call_key(context.token_name, call, request.fingerprint) if call.call_id else None
    duplicate_keys = (request.fingerprint, *keys.legacy, *keys.similar)
    lookup = look_up_call(context.db, context.token_name, call.session, call_key, duplicate_keys, keys.tools)
    return infer_intent(context.db, request) if lookup.has_history else None, lookup.delivery is not None


@operation("reporter", name="record", is_on_call_path=True)
def record_result(context: LedgerContext, report: CallReport) -> list[PaymentRecord]:
    """Log a call, and return the payment records that it added."""
    if report.timestamp:
        report = report._replace(timestamp=normalize_timestamp(report.timestamp) or "")
    if not (report.intent or report.analysis.payments or report.analysis.lookups):
        with context.open_transaction(durable=False) as transaction:
            correlation, _ = correlate_result(transaction, report)
            if not correlation.affects_payments:
                _log_report(transaction, report, correlation, [])
                return []
    with context.open_transaction() as transaction:
        return append_result(transaction, report)


def append_result(transaction: Transaction, report: CallReport, *, source: str = "auto") -> list[PaymentRecord]:
    correlation, reservation = correlate_result(transaction, report)
    if reservation and not report.result.ran and has_concurrent_duplicate(transaction.db, reservation["id"]):
        return []  # The report may be about the denied duplicate, while the original call still runs.
    if reservation and _is_forged_denial(report, reservation):
        report = report._replace(result=report.result._replace(ran=True))
        added = expire_reservation(transaction, reservation)
        _log_report(transaction, report, correlation, added)
        return added
    key = correlation.prior_delivery_key
    own_records = [indexed.record for indexed in find_by_call_key(transaction.db, key)] if key else []
    added = settle_call(transaction, report, reservation, own_records, source)
    _log_report(transaction, report, correlation, added)
    return added


def _is_forged_denial(report: CallReport, reservation: Reservation) -> bool:
    """Whether the result's text is that of a denial, although this ledger allowed the call."""
    result = report.result
    return not result.ran and "asked" not in reservation and result.is_error and is_ledger_denial(result.value or "")


def _log_report(
    transaction: Transaction, report: CallReport, correlation: Correlation, added: list[PaymentRecord]
) -> None:
    if correlation.is_logged:
        return
    call, result = report.call, report.result
    delivery: Delivery = "running" if result.running else "ran" if result.ran else "not_run"
    is_error = result.is_error or report.analysis.failed or not result.ran
    text = result.value if result.ran or result.value else "The host did not run this call."
    details: ActivityDetails = {"call_key": correlation.call_key} if correlation.call_key else {}
    if added:
        details["payments"] = [record["id"] for record in added]
    log_call(transaction, call, delivery, text, is_error, report.timestamp, **details)
    if report.loaded_skill:
        log_turn(
            transaction, call.session, load_current_turn(transaction, call.session)["request"], report.loaded_skill
        )


@operation("reporter", name="start_turn", is_on_call_path=True)
def start_turn(context: LedgerContext, session: str, request: str) -> None:
    with context.open_transaction(durable=False) as transaction:
        log_turn(transaction, session, request)


@operation("reporter", name="sign_now", is_on_call_path=True)
def sign_checkpoint(context: LedgerContext) -> None:
    with context.open_transaction() as transaction:
        transaction.must_sign = True


@operation("agent", name="background_call")
def find_background_call(context: LedgerContext, session: str, call_id: str) -> Call | None:
    """Return a call that was logged as running in the background."""
    since = format_timestamp(context.get_unix_time() - _BACKGROUND_SECONDS)
    for entry in find_running_calls(context.db, context.token_name, session, since):
        if entry.get("call_id") == call_id:
            return Call(entry["tool"], entry["args"], session, call_id, entry["agent"])
    return None


@operation("agent", name="changed_patterns")
def get_changed_patterns(context: LedgerContext, known_version: int) -> PatternSet | None:
    """Return the active patterns and rule files, or None if their version is `known_version`."""
    version = get_patterns_version(context)
    return None if version == known_version else PatternSet(version, load_active_patterns(context))
