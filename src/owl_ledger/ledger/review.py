"""The owner's decisions on payments and refused calls. Each is bound to what the owner was shown."""

import os
from typing import Final, NamedTuple

from owl_ledger.guard import payment_state
from owl_ledger.guard.approvals import Approval, compute_call_price
from owl_ledger.guard.violations import APPROVABLE_CODES
from owl_ledger.ledger.approvals import build_approvals_key, build_rejection_key, compute_resource_key, load_approvals
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.ledger.records import append_amendment
from owl_ledger.ledger.reservations import expire_overdue_reservations, expire_reservation, release_reservation
from owl_ledger.model.call import ViolationCode
from owl_ledger.model.entries import Refusal
from owl_ledger.model.errors import InvalidInputError, LedgerError, NotFoundError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import Money, parse_amount, parse_currency
from owl_ledger.model.policy import Policy
from owl_ledger.model.record import CallContext, Leg, PaymentRecord, get_service_name
from owl_ledger.model.timestamps import DAY, format_timestamp
from owl_ledger.store import duplicate_index, payments, refusals, reservations
from owl_ledger.store.rows import to_index_key
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Transaction

APPROVAL_TTL_SECONDS: Final = DAY


class ReviewedCall(NamedTuple):
    """A refused call, or the duplicate of a recorded payment."""

    token_name: str
    session: str
    fingerprint: str
    codes: list[ViolationCode]
    context: CallContext
    legs: list[Leg]
    prior_id: str | None
    refusal: Refusal | None = None


@operation("owner", name="resolve")
def resolve_payment(
    context: LedgerContext,
    item_id: str,
    paid: bool,
    amount: Money | None = None,
    amendment_count: int | None = None,
    force: bool = False,
) -> PaymentRecord:
    """Set whether a payment was made. `item_id` is a payment, a running call, or a refusal that names one.

    `amendment_count` is the number of amendments that the owner saw. `force` overrides a receipt.
    """
    if amount and not paid:
        raise InvalidInputError("`amount` requires `paid` to be true.")
    if amount:
        amount = Money(parse_amount(amount.value), parse_currency(amount.currency))
    with context.open_transaction() as transaction:
        if refusal := refusals.find_by_id(transaction.db, item_id):
            if not refusal["earlier"]:
                raise LedgerError(f"{item_id} is a call that never ran. Answer it with `owl approve` or `owl reject`.")
            item_id = refusal["earlier"]
        reservation = reservations.find_by_id(transaction.db, item_id)
        if reservation and reservation["legs"]:  # Its process may have crashed.
            record = expire_reservation(transaction, reservation)[0]
        else:
            record = _load_payment(transaction, item_id)
        if amendment_count not in (None, len(record.get("amendments", ()))):
            raise LedgerError(f"Payment {item_id} has changed since it was shown, and is now {record['status']}.")
        return _append_resolution(transaction, record, paid, amount, "forced" if force else "owner")


@operation("owner", name="resolve_all", is_slow=True)
def resolve_payments(context: LedgerContext, paid: bool, service: str = "", before: str = "") -> list[PaymentRecord]:
    """Resolve the unknown and unverified payments to `service` before `before`, unless a receipt contradicts it."""
    with context.open_transaction() as transaction:
        expire_overdue_reservations(transaction)
        return [
            _append_resolution(transaction, record, paid)
            for _, record in payments.find_unresolved(transaction.db, service, before)
            if paid or payment_state.can_transition(record, "declined", "owner")
        ]


def _append_resolution(
    transaction: Transaction,
    record: PaymentRecord,
    is_paid: bool,
    amount: Money | None = None,
    source: payment_state.Source = "owner",
) -> PaymentRecord:
    changes = payment_state.build_status_changes(record, "confirmed" if is_paid else "declined", source)
    if not changes:
        reference = record.get("tx_hash") or record.get("confirmation_id")
        raise LedgerError(
            f"Payment {record['id']} was left as it is: a result shows that it was paid"
            f"{f' ({reference})' if reference else ''}. If the provider says otherwise, "
            f"run `owl resolve {record['id']} --not-paid --force`."
        )
    if amount:  # The owner's amount replaces any hold, so no budget is consulted.
        changes.update(payment_state.build_amount_changes(record, amount, Policy()))
    if not is_paid:
        _unregister_receipt_tools(transaction, record)
    return append_amendment(
        transaction, record, "owner", f"The owner says that it was {changes['resolved']}.", **changes
    )


def _load_payment(transaction: Transaction, payment_id: str) -> PaymentRecord:
    stored = payments.find_by_id(transaction.db, payment_id)
    if stored is None:
        raise NotFoundError(f"No payment or held call has the id {payment_id!r}. `owl spend review` lists what waits.")
    return stored.record


@operation("owner", name="approve")
def approve_call(
    context: LedgerContext, item_id: str, every_seconds: int | None = None, version: str = "", any_query: bool = False
) -> JsonObject:
    """Let a refused call, or the duplicate of a payment, run once. An unverified payment is confirmed instead.

    `version` is that of the refusal that the owner saw. `any_query` extends a recurring approval to every query of
    the call's URL. Return `id`, `done` (approved or confirmed), and for an approval `until` and `every_seconds`.
    """
    if every_seconds is not None and every_seconds <= 0:
        raise InvalidInputError("`every_seconds` must be more than zero.")
    if any_query and not every_seconds:
        raise InvalidInputError("An approval for any query must be recurring: add `--every`.")
    with context.open_transaction() as transaction:
        item = _load_item(transaction, item_id, version)
        if not isinstance(item, ReviewedCall):
            if item["status"] == "unverified" and every_seconds is None:
                _append_resolution(transaction, item, True)
                return {"id": item_id, "done": "confirmed"}
            item = _build_duplicate_call(item)
        if item.refusal and not APPROVABLE_CODES.issuperset(item.codes):
            raise LedgerError(f"An approval can't lift this. {item.refusal['cause']}")
        if item.refusal and (payment_id := _find_later_payment(transaction, item.refusal)):
            if not every_seconds:
                raise LedgerError(
                    f"{item_id} was not approved: that call has run since it was refused, as {payment_id}. "
                    f"To let it pay again, run `owl approve {payment_id}`."
                )
            item = item._replace(codes=[])
        approval = _append_decision(transaction, item, every_seconds=every_seconds, any_query=any_query)
    return {"id": item_id, "done": "approved", "until": approval.expires_at, "every_seconds": every_seconds}


@operation("owner", name="reject")
def reject_call(context: LedgerContext, item_id: str, version: str = "") -> JsonObject:
    """Deny a call for 24 hours in every session, and revoke its approvals. An unverified payment is dismissed instead.

    Return `id` and `done` (rejected or dismissed).
    """
    with context.open_transaction() as transaction:
        item = _load_item(transaction, item_id, version)
        if not isinstance(item, ReviewedCall):
            if item["status"] == "unverified":
                _append_resolution(transaction, item, False)
                return {"id": item_id, "done": "dismissed"}
            item = _build_duplicate_call(item)
        _append_decision(transaction, item, is_rejection=True)
    return {"id": item_id, "done": "rejected"}


def _load_item(transaction: Transaction, item_id: str, version: str) -> ReviewedCall | PaymentRecord:
    refusal = refusals.find_by_id(transaction.db, item_id)
    if refusal is None:
        return _load_payment(transaction, item_id)
    if version and version != refusal["version"]:
        raise LedgerError(f"{item_id} has changed since it was shown, and is now {refusal['state']}. Review it again.")
    token_name, call_context = refusal.get("token", ""), refusal["context"]
    session, codes = call_context["session_key"] or "", refusal["rules"]
    return ReviewedCall(
        token_name, session, refusal["fingerprint"], codes, call_context, refusal["legs"], refusal["earlier"], refusal
    )


def _build_duplicate_call(record: PaymentRecord) -> ReviewedCall:
    payment_id = record["id"]
    if payment_state.get_duplicate_state(record) == "unknown":
        raise LedgerError(
            f"Payment {payment_id} has status 'unknown'. Check it with the provider, "
            f"then run `owl resolve {payment_id} --paid` or `--not-paid`."
        )
    if "guard" not in record:
        raise LedgerError(f"Payment {payment_id} did not come from a tool call, so there is no call to decide on.")
    call = record["guard"][0]
    codes: list[ViolationCode] = ["duplicate", "same_reference", "replay"]
    return ReviewedCall(
        record.get("token", ""), call["session"], call["keys"][0], codes, record["context"], [record], payment_id
    )


def _find_later_payment(transaction: Transaction, refusal: Refusal) -> str | None:
    """Return the id of a payment or running call with the fingerprint of `refusal` that started after it."""
    db, key, token_name = transaction.db, refusal["fingerprint"], refusal.get("token", "")
    # A duplicate is specific to its session, but a held call may have been retried from any.
    session = refusal["context"]["session_key"] if refusal["earlier"] and refusal["verdict"] == "deny" else None
    for state in ("paid", "unknown"):
        for seq, index_session, record in duplicate_index.find_latest(db, key, state):
            is_later = seq > refusal["seq"] and record["timestamp"] >= refusal["timestamp"]
            is_same_caller = record.get("token", "") == token_name and to_index_key(session) in ("", index_session)
            if (
                is_later
                and is_same_caller
                and record["id"] != refusal["earlier"]
                and not _is_unanswered_ask(record, refusal)
            ):
                return record["id"]
    for other in reservations.find_by_key(db, key, token_name, session):
        is_later = other["timestamp"] >= refusal["timestamp"] and other["id"] != refusal["earlier"]
        if is_later and other["legs"] and other.get("asked") != refusal["id"]:
            return other["id"]
    return None


def _is_unanswered_ask(record: PaymentRecord, refusal: Refusal) -> bool:
    """Whether `record` is the reservation of the host's own prompt for `refusal`, expired or since resolved."""
    return record["timestamp"] == refusal["timestamp"] and bool(record.get("no_result")) and not record.get("resolved")


def _append_decision(
    transaction: Transaction,
    call: ReviewedCall,
    *,
    every_seconds: int | None = None,
    any_query: bool = False,
    is_rejection: bool = False,
) -> Approval:
    """Store an approval or a rejection. It replaces the opposite decision, and any earlier one for its session."""
    db, refusal, resource_key = transaction.db, call.refusal, compute_resource_key(call.legs)
    if any_query and not resource_key:
        raise InvalidInputError("That call does not pay for one URL, so `--any-query` does not apply to it.")
    expires_at = format_timestamp(transaction.unix_time + APPROVAL_TTL_SECONDS)
    # A payment's amount does not bound its duplicate, which is reserved at the call's cap.
    price = compute_call_price(call.legs if refusal else [])
    target = call.legs[0]["service"]["url"] if any_query else call.context.get("tool_args_summary")
    approval = Approval(
        os.urandom(8).hex(),
        call.session,
        expires_at,
        call.codes,
        price,
        every_seconds,
        is_rejection,
        call.fingerprint if any_query else "",
        f"{call.context.get('tool_name')} {target}",
    )
    state: JsonObject = {}
    for subject in filter(None, (call.fingerprint, resource_key)):
        key, is_target = build_approvals_key(call.token_name, subject), (subject == resource_key) == any_query
        stored = load_approvals(db, key)
        retained = [] if is_rejection or (any_query and is_target) else stored
        if subject == call.fingerprint:
            retained = [
                other
                for other in retained
                if other.session != call.session
                and not other.is_rejection
                and (not every_seconds if other.every_seconds else other.expires_at > transaction.timestamp)
            ]
        if is_target or retained != stored:
            state[key] = [other.to_json() for other in ([*retained, approval] if is_target else retained)] or None
    rejection_keys = [build_rejection_key(call.token_name, key) for key in refusal.get("keys", ())] if refusal else []
    if is_rejection:
        state |= dict.fromkeys(rejection_keys, expires_at)
    elif rejection_keys and "similar_rejected" not in call.codes:
        state |= dict.fromkeys(load_state(db, *rejection_keys))
    answer = {"answers": refusal["id"], "answer": "rejected" if is_rejection else "approved"} if refusal else {}
    log_owner_action(transaction, "reject" if is_rejection else "approve", state, earlier=call.prior_id, **answer)
    for reservation in reservations.find_by_key(db, call.fingerprint, call.token_name, call.session):
        if refusal and reservation.get("asked") == refusal["id"]:  # This decision supersedes the host's prompt.
            release_reservation(transaction, reservation, "the owner answered")
    return approval


@operation("owner", name="dismiss_tool")
def dismiss_tool(context: LedgerContext, payment_id: str) -> list[str]:
    """Stop treating every call of the tool that made a payment as a payment. Return the tool's names."""
    with context.open_transaction() as transaction:
        tools = _unregister_receipt_tools(transaction, _load_payment(transaction, payment_id))
    if not tools:
        raise NotFoundError(f"No tool is guarded because of a receipt in payment {payment_id}.")
    return tools


def _unregister_receipt_tools(transaction: Transaction, record: PaymentRecord) -> list[str]:
    tools = {duplicate_index.build_receipt_tool_key(tool): tool for tool in record.get("receipt_tools", ())}
    registered = load_state(transaction.db, *tools) if tools else {}
    if registered:
        log_owner_action(transaction, "dismiss", dict.fromkeys(registered), earlier=record["id"])
    return [tools[key] for key in registered]


@operation("owner", name="mark_shop", is_slow=True)
def set_merchant_ownership(context: LedgerContext, service: str, is_own: bool) -> int:
    """Set whether card charges at `service` are the owner's income. Return the number of amended payments."""
    name = service.strip().casefold()
    if not name:
        raise InvalidInputError("Name the service, as `owl spend list` shows it.")
    with context.open_transaction() as transaction:
        merchants = load_state(transaction.db, "shops").get("shops", {})
        log_owner_action(transaction, "shop", {"shops": {**merchants, name: is_own}}, service=service)
        charges = [
            record for _, record in payments.find_charges(transaction.db, name) if record.get("collected") is not is_own
        ]
        for record in charges:
            note = f"The owner says that {get_service_name(record)} is {'' if is_own else 'not '}their own shop."
            append_amendment(transaction, record, "owner", note, collected=is_own)
    return len(charges)
