"""An admission request may reach a server twice. Its entries carry its request id, so it gets the same decision."""

from owl_ledger.guard.violations import Violation, format_reason, select_review_id
from owl_ledger.ledger.events import AdmissionRequest, compute_arguments_key, compute_call_key
from owl_ledger.ledger.proxy_calls import build_host_call
from owl_ledger.model.call import ALLOW, Decision
from owl_ledger.model.entries import ActivityEntry, Reservation
from owl_ledger.store import refusals, reservations
from owl_ledger.store.call_lookups import find_denials
from owl_ledger.store.store import Transaction


def find_original_decision(transaction: Transaction, request: AdmissionRequest) -> Decision | None:
    """Return None if the request is new, or if its call has ended."""
    reservation = find_request_reservation(transaction, request)
    if reservation is None:
        denial = find_request_denial(transaction, request)
        if denial is None:
            return None
        refusal = refusals.find_by_id(transaction.db, denial["refusal"]) if "refusal" in denial else None
        review_id = select_review_id(refusal["rules"], refusal["id"], refusal["earlier"]) if refusal else None
        return Decision("deny", denial["result"], review_id)
    if reservation["entry"] == "join" and request.call.is_proxied:
        return Decision("allow", host_call=build_host_call(reservation))
    refusal = refusals.find_by_id(transaction.db, reservation["asked"]) if "asked" in reservation else None
    if refusal is None:
        return ALLOW
    reason = format_reason([Violation(refusal["rules"][0], refusal["cause"])], refusal["id"], is_host_asking=True)
    return Decision("ask", reason, refusal["id"])


def find_request_reservation(transaction: Transaction, request: AdmissionRequest) -> Reservation | None:
    db, token_name, call = transaction.db, transaction.token_name, request.call
    key = compute_call_key(token_name, call, request.fingerprint) if call.call_id else request.fingerprint
    candidates = [other for other in reservations.find_by_key(db, key, token_name, call.session) if other["legs"]]
    if call.is_proxied:
        same_arguments = reservations.find_by_key(db, compute_arguments_key(call.args), token_name)
        candidates += [other for other in same_arguments if other["entry"] == "join"]
    return next((other for other in candidates if other.get("request_id") == transaction.request_id), None)


def find_request_denial(transaction: Transaction, request: AdmissionRequest) -> ActivityEntry | None:
    denials = find_denials(transaction.db, compute_call_key(transaction.token_name, request.call, request.fingerprint))
    return next((entry for entry in denials if entry.get("request_id") == transaction.request_id), None)
