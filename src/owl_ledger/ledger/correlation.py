"""Match a result to the reservation or the earlier delivery of its call."""

from typing import Final, NamedTuple

from owl_ledger.ledger.events import CallReport, compute_arguments_key, compute_call_key, is_same_tool
from owl_ledger.model.call import Call
from owl_ledger.model.timestamps import MINUTE, format_timestamp
from owl_ledger.store.duplicate_index import look_up_call
from owl_ledger.store.store import Transaction
lazy from owl_ledger.model.entries import ActivityEntry, Reservation
lazy from owl_ledger.store.call_lookups import find_proxied_calls
lazy from owl_ledger.store.reservations import find_by_call_id, find_by_key

_HOST_REPORT_DELAY_SECONDS: Final = MINUTE  # The longest delay between the MCP proxy's report and the hook's.


class Correlation(NamedTuple):
    call_key: str | None  # None if nothing identifies the call.
    is_logged: bool  # The call already has an activity entry.
    prior_delivery_key: str | None  # The duplicate key of any records from an earlier delivery.
    affects_payments: bool  # Even if the result shows no payment.


def correlate_result(transaction: Transaction, report: CallReport) -> tuple[Correlation, Reservation | None]:
    call, has_run, token_name = report.call, report.result.ran, transaction.token_name
    has_identity = call.call_id or report.delivery_id or not has_run
    key = compute_call_key(token_name, call, report.fingerprint, report.delivery_id) if has_identity else None
    lookup = look_up_call(transaction.db, token_name, call.session, key, (report.fingerprint,))
    transaction.cache_entry_count(lookup.entry_count)
    delivery = lookup.delivery
    if lookup.has_reservation and (reservation := _find_reservation(transaction, report)):
        is_logged = has_run and delivery == "running"  # Otherwise a reservation means a new run of the call.
        return Correlation(key, is_logged, key if is_logged else None, True), reservation
    proxy_entry = _find_proxy_entry(transaction, call) if lookup.has_proxy and delivery is None else None
    is_logged = proxy_entry is not None or (delivery in ("ran", "running") if has_run else delivery is not None)
    # A call without an activity entry may be a redelivery too, because archival removes those entries.
    prior_key = proxy_entry.get("call_key") if proxy_entry else key if is_logged or delivery is None else None
    return Correlation(key, is_logged, prior_key, lookup.has_history and not has_run), None


def _find_reservation(transaction: Transaction, report: CallReport) -> Reservation | None:
    db, token_name, call = transaction.db, transaction.token_name, report.call
    same_id = find_by_call_id(db, token_name, call.session, call.call_id) if call.call_id else []
    if exact := next((other for other in same_id if other["fingerprint"] == report.fingerprint), None):
        return exact

    def may_match(other: Reservation) -> bool:
        # Without a call id, a "never ran" report could be about a duplicate that was denied.
        return not other["call_id"] or (not call.call_id and report.result.ran)

    for other in filter(may_match, find_by_key(db, report.fingerprint, token_name, call.session)):
        if other["fingerprint"] == report.fingerprint:
            return other
    if call.is_proxied and not call.call_id:
        same_id = list(filter(may_match, find_by_key(db, compute_arguments_key(call.args), token_name, call.session)))
    return next((other for other in same_id if _is_same_call(other, report)), None)


def _is_same_call(reservation: Reservation, report: CallReport) -> bool:
    """The fingerprints can differ: another hook may rewrite the arguments, and the MCP proxy also sees `_meta`."""
    call = report.call
    if reservation["context"]["tool_name"] != call.tool:
        return False
    if call.is_proxied and reservation["entry"] == "join":
        return True
    may_pay = report.intent or report.analysis.payments or not report.result.ran or "proxy_run" in reservation
    return bool(call.call_id and may_pay)


def _find_proxy_entry(transaction: Transaction, call: Call) -> ActivityEntry | None:
    """Return the MCP proxy's entry for a call that the host's hook now reports."""
    if call.is_proxied:
        return None
    since = format_timestamp(transaction.unix_time - _HOST_REPORT_DELAY_SECONDS)
    for entry in find_proxied_calls(transaction.db, compute_arguments_key(call.args), since):
        if entry.get("token", "") == transaction.token_name and is_same_tool(call.tool, entry["tool"]):
            return entry
    return None
