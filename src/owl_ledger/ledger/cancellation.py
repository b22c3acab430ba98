"""A client denies a call whose admission request timed out, and later sends the cancellation from its spool."""

from owl_ledger.guard.violations import Violation
from owl_ledger.ledger.activity import log_call
from owl_ledger.ledger.admission import refuse_call
from owl_ledger.ledger.events import AdmissionRequest, compute_call_key
from owl_ledger.ledger.history import find_concurrent_duplicate
from owl_ledger.ledger.idempotency import find_request_denial, find_request_reservation
from owl_ledger.ledger.reservations import release_reservation
from owl_ledger.store.store import Transaction


def cancel_request(transaction: Transaction, request: AdmissionRequest, reason: str, timestamp: str) -> None:
    """Release the request's reservation and log its denial, which the request gets if it arrives later."""
    call = request.call
    reservation = find_request_reservation(transaction, request)
    if reservation and reservation["entry"] == "reserve":  # A joined reservation belongs to the host's hook.
        release_reservation(transaction, reservation, "never ran")
    if find_request_denial(transaction, request):
        return
    original_id = find_concurrent_duplicate(transaction, call, request.fingerprint, reservation and reservation["id"])
    if original_id:  # The host may report that this call never ran, which must not release the original.
        refuse_call(transaction, request, [Violation("ledger", reason)], concurrent_id=original_id)
    else:
        call_key = compute_call_key(transaction.token_name, call, request.fingerprint)
        log_call(transaction, call, "denied", reason, True, timestamp, call_key=call_key)
