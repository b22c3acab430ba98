"""Record the payments that a result shows and release the call's reservation, in one transaction."""

from collections.abc import Sequence
from itertools import chain

from owl_ledger.detect.engine import analyze_repeated_script
from owl_ledger.guard import payment_state
from owl_ledger.guard.duplicates import compute_leg_keys
from owl_ledger.ledger import deduplication
from owl_ledger.ledger.events import CallReport, compute_call_key
from owl_ledger.ledger.history import RECEIPT_TOOL_RULE_ID, build_expected_payment
from owl_ledger.ledger.policy import load_policy
from owl_ledger.ledger.proxy_calls import build_child_key, find_replaced_transaction
from owl_ledger.ledger.records import append_amendment, build_record, build_record_fields, generate_payment_id
from owl_ledger.ledger.reservations import build_call_context, build_priced_leg, get_unit_price, release_reservation
from owl_ledger.ledger.usage_logs import SERVICE as USAGE_LOG_SERVICE
from owl_ledger.model.entries import Reservation
from owl_ledger.model.payment import Payment
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import (
    Leg,
    PaymentRecord,
    RecordChanges,
    get_money,
    get_service_name,
    is_failed_before_payment,
)
from owl_ledger.model.timestamps import to_unix_time
from owl_ledger.store import duplicate_index, refusals
from owl_ledger.store.payments import MAX_LEGS
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Transaction
lazy from owl_ledger.ledger.usage_logs.call_matching import join_call
lazy from owl_ledger.ledger.wallet_signatures import build_host_changes, settle_signature


def settle_call(
    transaction: Transaction,
    report: CallReport,
    reservation: Reservation | None,
    own_records: Sequence[PaymentRecord],
    source: str = "auto",
) -> list[PaymentRecord]:
    """Return the records added. `own_records` come from an earlier delivery of the same call."""
    policy, result = load_policy(transaction.db), report.result
    if reservation is None and not own_records:
        own_records = _find_expired_records(transaction, report)
    observed = _collect_payments(report, reservation) if result.ran else ()
    if reservation and not _is_still_open(reservation, report, len(observed)):
        release_reservation(transaction, reservation, "ended" if result.ran else "never ran", has_run=result.ran)
    if not observed and not result.running and (report.intent or not result.ran):
        for record in own_records:
            is_expired = payment_state.get_state(record) == "expired"
            if is_expired and (result.ran or not refusals.has_concurrent_duplicate(transaction.db, record["id"])):
                changes = payment_state.build_status_changes(record, "declined", "result")
                append_amendment(transaction, record, "hook", "A late result shows that no money moved.", **changes)
    added = []
    if observed:
        drafts = _build_drafts(transaction, report, reservation, observed, policy, source)
        added = _record_drafts(transaction, report, drafts, own_records, reservation, policy)
        _register_receipt_tools(transaction, added)
    for lookup in report.analysis.lookups:
        _apply_lookup(transaction, build_record_fields(lookup, policy), policy)
    return added


def _is_still_open(reservation: Reservation, report: CallReport, observed_count: int) -> bool:
    counts = [leg.get("repeat_count", 1) for leg in reservation["legs"]]
    expects_more = "proxy_run" in reservation or None in counts or observed_count < sum(filter(None, counts))
    return report.result.running and expects_more


def _find_expired_records(transaction: Transaction, report: CallReport) -> list[PaymentRecord]:
    """Return the unknown payments that replaced the call's reservation, if its result is late."""
    db, token_name, call = transaction.db, transaction.token_name, report.call
    if call.call_id:
        matches = duplicate_index.find_by_call_key(db, compute_call_key(token_name, call, report.fingerprint))
    else:
        matches = duplicate_index.find_in_session(db, report.fingerprint, "unknown", call.session, token_name, MAX_LEGS)
    return [record for _, _, record in matches if record.get("no_result") and _is_own_token(transaction, record)]


def _collect_payments(report: CallReport, reservation: Reservation | None) -> tuple[Payment, ...]:
    observed, intent, legs = report.analysis.payments, report.intent, reservation["legs"] if reservation else []
    if not report.call.args and len(observed) == len(legs):  # The host omitted the arguments.
        return tuple(map(_fill_from_leg, observed, legs, strict=True))
    if observed or not reservation or not legs or report.result.running or (intent and intent.intent_type != "watch"):
        return observed
    # The call was reserved because it or its tool has paid before, and this result shows no payment.
    outcomes = analyze_repeated_script([build_expected_payment(legs[0])], report.result)
    if not outcomes or (reservation.get("rule") == RECEIPT_TOOL_RULE_ID and not _is_inconclusive(outcomes[0])):
        return ()  # A tool that returns receipts has not paid if it succeeds without one.
    return tuple(
        outcomes[0]._replace(
            service=get_service_name(leg), currency=leg["amount"]["currency"], repeat_count=leg.get("repeat_count", 1)
        )
        for leg in legs
    )


def _is_inconclusive(payment: Payment) -> bool:
    return payment.status == "unknown" and not payment.is_unconfirmed_success


def _fill_from_leg(payment: Payment, leg: Leg) -> Payment:
    money = get_money(leg["amount"])
    if payment.amount is None and money:
        payment = payment._replace(amount=money.value, currency=money.currency)
    return payment._replace(service=get_service_name(leg), payee=payment.payee or leg.get("payee"))


def _match_leg_indexes(observed: Sequence[Payment], legs: Sequence[Leg]) -> list[int]:
    """Return the index of the reserved leg of each payment. A loop has more payments than legs."""
    if len(observed) == len(legs):
        return list(range(len(legs)))
    by_payee = {leg.get("payee"): index for index, leg in enumerate(legs) if leg.get("payee")}
    return [by_payee.get(payment.payee, min(index, len(legs) - 1)) for index, payment in enumerate(observed)]


def _build_drafts(
    transaction: Transaction,
    report: CallReport,
    reservation: Reservation | None,
    observed: Sequence[Payment],
    policy: Policy,
    source: str,
) -> list[PaymentRecord]:
    """Return a record without an id for each payment."""
    call, intent, legs = report.call, report.intent, reservation["legs"] if reservation else []
    # A payment counts in the period that admitted it. A server ignores the client's time, which could pick a period.
    end_time = report.timestamp or transaction.timestamp
    timestamp = (
        reservation["timestamp"] if reservation else transaction.timestamp if transaction.token_name else end_time
    )
    context = (
        reservation["context"] if reservation and legs else build_call_context(transaction, call, report.fingerprint)
    )
    duration_ms = report.result.duration_ms
    if duration_ms is None and reservation:
        duration_ms = max(round((to_unix_time(end_time) - to_unix_time(timestamp)) * 1000), 0)
    leg_indexes = _match_leg_indexes(observed, legs) if legs else []
    if legs:
        observed = [
            payment._replace(reference=legs[index]["reference"])
            if "reference" in legs[index] and not payment.reference
            else payment
            for payment, index in zip(observed, leg_indexes, strict=True)
        ]
    keys = _compute_duplicate_keys(transaction, report, reservation, observed, leg_indexes)
    drafts = []
    for index, payment in enumerate(observed):
        reserved = get_unit_price(legs[leg_indexes[index]]) if legs else None
        draft = build_record("", timestamp, build_priced_leg(transaction, payment, context, policy, reserved))
        draft["context"], draft["execution_time_ms"], draft["source"] = context, duration_ms, source
        draft["guard"] = [{"session": call.session, "keys": keys[index]}]
        if intent and intent.intent_type == "watch" and not legs:
            draft["watched"] = True
        if payment.has_receipt and report.keys.tools and (intent is None or intent.intent_type == "watch"):
            draft["receipt_tools"] = list(report.keys.tools)
        elif intent and intent.rule == "pattern" and not (payment.has_receipt or payment.tx_hash):
            draft["pattern_only"] = True
        drafts.append(draft)
    return drafts


def _compute_duplicate_keys(
    transaction: Transaction,
    report: CallReport,
    reservation: Reservation | None,
    observed: Sequence[Payment],
    leg_indexes: Sequence[int],
) -> list[list[str]]:
    """Return the keys of each payment: the call's, its expected leg's, and those that only the result provides."""
    call, intent = report.call, report.intent
    call_keys = [report.fingerprint, *report.keys.similar, *(reservation["keys"] if reservation else ())]
    if call.call_id or report.delivery_id:
        call_keys.append(compute_call_key(transaction.token_name, call, report.fingerprint, report.delivery_id))
    is_transfer = intent is not None and intent.intent_type == "transfer"
    if reservation:
        expected_keys = [reservation["leg_keys"][index] for index in leg_indexes]
    else:
        expected_keys = compute_leg_keys(call.tool, intent.expected, is_transfer=is_transfer) if intent else []
    is_transfer = is_transfer or all(payment.payee and not payment.url for payment in observed)
    return [
        list(dict.fromkeys(chain(call_keys, *expected_keys[index : index + 1], observed_keys)))
        for index, observed_keys in enumerate(compute_leg_keys(call.tool, observed, is_transfer=is_transfer))
    ]


def _record_drafts(
    transaction: Transaction,
    report: CallReport,
    drafts: list[PaymentRecord],
    own_records: Sequence[PaymentRecord],
    reservation: Reservation | None,
    policy: Policy,
) -> list[PaymentRecord]:
    """Merge each draft into its existing record, or append it."""
    added: list[PaymentRecord] = []
    claimed_ids: set[str] = set()
    # The first record takes the id of the released reservation, which refusals may already refer to.
    released_id = reservation["id"] if reservation and not _is_still_open(reservation, report, len(drafts)) else None
    proxied_records, proxied_legs = [], reservation.get("proxied_legs", ()) if reservation else ()
    if reservation and "proxy_run" in reservation:
        proxied_records = [
            item.record for item in duplicate_index.find_by_call_key(transaction.db, build_child_key(reservation))
        ]
    for draft in drafts:
        # A decline is a separate attempt: "already captured" says nothing about the capture.
        is_declined = is_failed_before_payment(draft)
        is_paid = not is_declined and draft["status"] != "unknown"
        if report.call.is_http and (record := settle_signature(transaction, draft, claimed_ids)):
            pass
        elif report.call.is_http and not is_declined and (record := _find_resubmitted(transaction, draft)):
            changes = payment_state.build_resubmission_changes(record, draft, policy)
            _append_observation(transaction, record, draft, changes)
        elif own_records and (record := deduplication.find_same_leg(own_records, draft, claimed_ids)):
            _merge_observation(transaction, record, draft, "result", policy)
        elif record := None if is_declined else _find_mergeable_record(transaction, draft, claimed_ids):
            _merge_observation(transaction, record, draft, "other_call", policy)
        elif proxied_records and (record := _find_proxied_record(proxied_records, draft, claimed_ids, is_paid=is_paid)):
            _append_observation(transaction, record, draft, build_host_changes(record, draft, policy))
        elif not is_paid and any(deduplication.is_compatible(leg, draft) for leg in proxied_legs):
            continue  # The proxy refused this payment, or will report it.
        elif get_service_name(draft) != USAGE_LOG_SERVICE or not (record := join_call(transaction, draft, policy)):
            record = draft
            record["id"] = released_id or generate_payment_id(transaction, draft["timestamp"], claimed_ids)
            released_id = None
            added.append(record)
        claimed_ids.add(record["id"])
    if added:
        transaction.append_payments(added)
    return added


def _find_resubmitted(transaction: Transaction, draft: PaymentRecord) -> PaymentRecord | None:
    record = find_replaced_transaction(transaction, draft)
    return record if record and record["amount"]["currency"] == draft["amount"]["currency"] else None


def _find_mergeable_record(
    transaction: Transaction, draft: PaymentRecord, claimed_ids: set[str]
) -> PaymentRecord | None:
    record = deduplication.find_existing_record(transaction.db, draft, claimed_ids)
    # Otherwise one token could hide another's payment behind a smaller record of its own.
    if record and (_is_own_token(transaction, record) or deduplication.has_same_budget_usage(record, draft)):
        return record
    return None


def _find_proxied_record(
    records: Sequence[PaymentRecord], draft: PaymentRecord, claimed_ids: set[str], *, is_paid: bool
) -> PaymentRecord | None:
    candidates = [
        record
        for record in records
        if deduplication.is_compatible(record, draft) and not (is_paid and is_failed_before_payment(record))
    ]
    return deduplication.find_same_leg(candidates, draft, claimed_ids)


def _is_own_token(transaction: Transaction, record: PaymentRecord) -> bool:
    return record.get("token", "") == transaction.token_name


def _merge_observation(
    transaction: Transaction, record: PaymentRecord, draft: PaymentRecord, source: payment_state.Source, policy: Policy
) -> None:
    if not _is_own_token(transaction, record):  # A token cannot settle another token's payment.
        changes: RecordChanges = {}
    elif deduplication.is_manual_entry(record):
        changes = payment_state.build_replacement_changes(record, draft)
    else:
        changes = payment_state.build_observation_changes(record, draft, source, policy)
    _append_observation(transaction, record, draft, changes)


def _append_observation(
    transaction: Transaction, record: PaymentRecord, draft: PaymentRecord, changes: RecordChanges
) -> None:
    """Amend `record`, and index it under the call of `draft`, so that a duplicate of that call is found too."""
    call = draft["guard"][0]
    indexed_keys = {
        key for other in record.get("guard", ()) if other["session"] == call["session"] for key in other["keys"]
    }
    if not indexed_keys.issuperset(call["keys"]):
        changes["guard"] = draft["guard"]
    if changes:
        append_amendment(transaction, record, "hook", "A tool call showed this payment.", **changes)


def _register_receipt_tools(transaction: Transaction, records: Sequence[PaymentRecord]) -> None:
    """Guard every later call of a tool that has returned a protocol receipt."""
    state = {
        duplicate_index.build_receipt_tool_key(tool): record["id"]
        for record in records
        for tool in record.get("receipt_tools", ())
    }
    if state and len(load_state(transaction.db, *state)) < len(state):
        transaction.append({"entry": "mark", "timestamp": transaction.timestamp, "state": state})


def _apply_lookup(transaction: Transaction, observed: Leg, policy: Policy) -> None:
    record = deduplication.find_existing_record(transaction.db, observed, (), include_declined=True)
    if record and _is_own_token(transaction, record):
        changes = payment_state.build_observation_changes(record, observed, "result", policy)
        if changes:
            append_amendment(transaction, record, "hook", "A status lookup showed this payment's outcome.", **changes)
