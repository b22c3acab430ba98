"""Check a call that may pay and reserve it, in one transaction."""

from collections.abc import Iterator
from decimal import Decimal
from hashlib import sha256
from itertools import chain
from typing import Final

from owl_ledger.guard import limits
from owl_ledger.guard.approvals import compute_call_price
from owl_ledger.guard.budgets import build_budget_scope, check_budgets
from owl_ledger.guard.duplicates import MatchType, check_duplicates, compute_leg_keys
from owl_ledger.guard.violations import Violation, compute_verdict, format_causes, format_reason, select_review_id
from owl_ledger.ledger.activity import log_call, truncate_arguments
from owl_ledger.ledger.approvals import apply_stored_approvals
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.events import AdmissionRequest, compute_arguments_key, compute_call_key
from owl_ledger.ledger.history import (
    INFERRED_RULE_IDS,
    build_lookup_keys,
    find_concurrent_duplicate,
    find_prior_attempts,
)
from owl_ledger.ledger.idempotency import find_original_decision
from owl_ledger.ledger.policy import compute_used_and_held, load_policy
from owl_ledger.ledger.proxy_calls import (
    build_host_call,
    find_http_host_call,
    find_mcp_host_call,
    mark_replacement,
    take_over_host_leg,
)
from owl_ledger.ledger.reservations import (
    build_call_context,
    build_empty_reservation,
    build_priced_leg,
    expire_overdue_reservations,
    release_reservation,
)
from owl_ledger.ledger.settings import Settings
from owl_ledger.model.call import ALLOW, Decision, ViolationCode
from owl_ledger.model.entries import RefusalEntry, Reservation
from owl_ledger.model.errors import ConfigurationError
from owl_ledger.model.money import EXACT
from owl_ledger.model.payment import Intent
from owl_ledger.model.policy import Budget, Policy, is_listed
from owl_ledger.model.record import Leg, get_bucket, get_money, get_service_name
from owl_ledger.model.timestamps import MINUTE, format_timestamp
from owl_ledger.store import payments, reservations
from owl_ledger.store.budget_counters import build_reservation_charges
from owl_ledger.store.rows import to_index_key
from owl_ledger.store.store import Transaction
lazy from owl_ledger.detect.action import HEURISTIC_RULE_ID
lazy from owl_ledger.ledger.wallet_signatures import link_signed_legs

_FROZEN_VIOLATION: Final = Violation(
    "frozen", "Payment blocked: the owner has frozen all payments. Tell the owner, who can run `owl unfreeze`."
)


def admit_payment(
    context: LedgerContext, request: AdmissionRequest, intent: Intent, *, is_preview: bool = False
) -> Decision:
    """With `is_preview`, store nothing but the refusal of a call that needs approval."""
    call = request.call
    with context.open_transaction() as transaction:
        expire_overdue_reservations(transaction)
        host = find_http_host_call(transaction, call, intent.expected[0]) if call.is_http else None
        if host:
            host_context = host["context"]
            agent, skill = host_context["agent"] or call.agent, host_context["skill"] or ""
            call = call._replace(session=host["session"], agent=agent, skill=skill, is_session_implicit=False)
            request = request._replace(call=call)
        decision = find_original_decision(transaction, request) if transaction.request_id else None
        if decision is None and call.is_proxied and (mcp_host := find_mcp_host_call(transaction, call)):
            if _rank_exactness(mcp_host.get("rule")) >= _rank_exactness(intent.rule):
                mcp_host["entry"] = "join"
                transaction.append(mcp_host)
                return Decision("allow", host_call=build_host_call(mcp_host))
            # The proxy has the more exact amount, and its session has this tool's earlier payments.
            decision = _check_and_reserve(context, transaction, request, intent, mcp_host, is_preview)
            release_reservation(transaction, mcp_host, "the proxy took over", has_run=True)
        decision = decision or _check_and_reserve(context, transaction, request, intent, host, is_preview)
    return decision._replace(host_call=call) if host and decision.verdict == "allow" else decision


def _rank_exactness(rule_id: str | None) -> int:
    """A rule or a declaration ranks above the heuristics, and those above an inference from earlier payments."""
    return 0 if rule_id in INFERRED_RULE_IDS else 1 if rule_id == HEURISTIC_RULE_ID else 2


def _check_and_reserve(
    context: LedgerContext,
    transaction: Transaction,
    request: AdmissionRequest,
    intent: Intent,
    host: Reservation | None,
    is_preview: bool,
) -> Decision:
    policy, lookup_keys = load_policy(transaction.db), build_lookup_keys(request, intent)
    reservation = _build_reservation(transaction, request, intent, policy)
    waived_codes: frozenset[ViolationCode] = frozenset()
    if host and reservation["legs"]:
        waived_codes = take_over_host_leg(transaction, host, reservation, intent.expected[0])
    if request.call.is_http:
        waived_codes |= link_signed_legs(transaction, reservation, intent, policy)
    violations = [
        violation
        for violation in dict.fromkeys(
            _find_violations(context, transaction, request, reservation, intent, policy, lookup_keys, host)
        )
        if violation.code not in waived_codes
    ]
    violations = apply_stored_approvals(transaction, reservation, violations, lookup_keys)
    if policy.is_observing and policy.frozen:
        violations = [_FROZEN_VIOLATION]
    if not violations or (policy.is_observing and not policy.frozen):
        if violations and not is_preview:
            _append_refusal(transaction, request, violations, reservation, is_observed=True)
        decision = ALLOW
    elif is_preview and compute_verdict(violations) == "deny":
        refusal_id = _compute_refusal_id(transaction, request, violations, reservation["legs"])
        return Decision("deny", format_reason(violations, refusal_id, is_host_asking=False))
    else:
        concurrent_id = find_concurrent_duplicate(transaction, request.call, request.fingerprint)
        decision = refuse_call(transaction, request, violations, reservation, concurrent_id)
    if decision.verdict == "ask" and decision.id:  # The host sends no second request once its user approves.
        reservation["asked"] = decision.id
        reservation["waived"] = _list_codes(violations)
    if decision.verdict != "deny" and not is_preview:
        transaction.append(reservation)
    return decision


def _build_reservation(
    transaction: Transaction, request: AdmissionRequest, intent: Intent, policy: Policy
) -> Reservation:
    call, fingerprint = request.call, request.fingerprint
    expected = () if intent.intent_type == "grant" else intent.expected
    reservation = build_empty_reservation(transaction, call, fingerprint)
    reservation["rule"] = intent.rule
    reservation["legs"] = [build_priced_leg(transaction, leg, reservation["context"], policy) for leg in expected]
    reservation["leg_keys"] = compute_leg_keys(call.tool, expected, is_transfer=intent.intent_type == "transfer")
    reservation["keys"] = [fingerprint, *request.keys.similar]
    if call.call_id:
        reservation["keys"].append(compute_call_key(transaction.token_name, call, fingerprint))
    if not (call.is_proxied or call.is_http):
        reservation["arguments_key"] = compute_arguments_key(call.args)
    for leg in reservation["legs"]:
        _mark_capture(transaction, leg)
        if call.is_http:
            mark_replacement(transaction, leg)
    return reservation


def _mark_capture(transaction: Transaction, leg: Leg) -> None:
    """Link `leg` to the pending authorization that it captures, if that has already used enough budget."""
    reference = leg.get("confirmation_id")
    for _, record in payments.find_by_reference(transaction.db, reference) if reference else ():
        amount, authorized = get_money(leg["amount"]), get_money(record.get("amount"))
        if authorized and record["status"] == "pending" and record.get("source") == "auto":
            is_within = amount is None or (amount.currency == authorized.currency and amount.value <= authorized.value)
            if is_within and get_bucket(record) == "spent" and get_service_name(record) == get_service_name(leg):
                leg["captures"] = record["id"]
                return


def _find_violations(
    context: LedgerContext,
    transaction: Transaction,
    request: AdmissionRequest,
    reservation: Reservation,
    intent: Intent,
    policy: Policy,
    lookup_keys: dict[str, MatchType],
    host: Reservation | None,
) -> Iterator[Violation]:
    try:
        settings = context.load_settings()
    except ConfigurationError as error:
        yield Violation("ledger", f"Payment blocked: the settings can't be read. {error} Tell the owner.")
        return
    if integrity_error := transaction.get_integrity_error():
        message = f"Payment blocked: the ledger fails its check. {integrity_error} The owner must run `owl verify`."
        yield Violation("ledger", message)
    if reservation["legs"] and (attempts := list(find_prior_attempts(transaction, reservation, lookup_keys))):
        may_repeat = is_listed(settings.repeat_tools, request.call.tool) or all(
            is_listed(settings.repeat_services, leg.service) for leg in intent.expected
        )
        yield from check_duplicates(
            [attempt for attempt in attempts if not host or attempt.id != host["id"]],
            transaction.timestamp,
            is_transfer=intent.intent_type == "transfer",
            is_session_implicit=request.call.is_session_implicit,
            may_repeat=may_repeat,
        )
    if policy.frozen:
        yield _FROZEN_VIOLATION
    yield from limits.check_payees(
        policy.limits, intent.expected, lambda payee: payments.has_paid_payee(transaction.db, payee)
    )
    if reservation["legs"]:
        yield from _check_spending(transaction, reservation, intent, policy, settings)


def _check_spending(
    transaction: Transaction, reservation: Reservation, intent: Intent, policy: Policy, settings: Settings
) -> Iterator[Violation]:
    db, now = transaction.db, transaction.timestamp

    def get_committed_amount(budget: Budget) -> Decimal:
        scope = build_budget_scope(budget, now, to_index_key(reservation["session"]), settings.zone)
        return EXACT.add(*compute_used_and_held(db, budget, scope, persist=True))

    if policy.budgets or policy.limits.ask_above:
        charges = build_reservation_charges(reservation)
        yield from check_budgets(policy.budgets, charges, get_committed_amount)
        yield from limits.check_amount_thresholds(policy, charges)
    if per_minute := policy.limits.per_minute:
        since = format_timestamp(transaction.unix_time - MINUTE)
        recent_count = payments.count_in_range(db, since, now, per_minute) + reservations.count_payments_since(
            db, since
        )
        yield from limits.check_rate_limit(per_minute, recent_count, intent.expected)


def refuse_call(
    transaction: Transaction,
    request: AdmissionRequest,
    violations: list[Violation],
    reservation: Reservation | None = None,
    concurrent_id: str | None = None,
) -> Decision:
    """`concurrent_id` is a running call that no call id distinguishes from this one."""
    call = request.call
    refusal = _append_refusal(transaction, request, violations, reservation, concurrent_id)
    is_host_asking = refusal["verdict"] == "ask" and call.can_ask
    reason = format_reason(violations, refusal["id"], is_host_asking=is_host_asking)
    if is_host_asking:
        return Decision("ask", reason, refusal["id"])
    call_key = compute_call_key(transaction.token_name, call, request.fingerprint)
    log_call(transaction, call, "denied", reason, True, call_key=call_key, refusal=refusal["id"])
    return Decision("deny", reason, select_review_id(refusal["rules"], refusal["id"], refusal["earlier"]))


def _append_refusal(
    transaction: Transaction,
    request: AdmissionRequest,
    violations: list[Violation],
    reservation: Reservation | None,
    concurrent_id: str | None = None,
    *,
    is_observed: bool = False,
) -> RefusalEntry:
    call, legs = request.call, reservation["legs"] if reservation else []
    refusal: RefusalEntry = {
        "entry": "refusal",
        "timestamp": transaction.timestamp,
        "id": _compute_refusal_id(transaction, request, violations, legs, concurrent_id, is_observed),
        "verdict": compute_verdict(violations),
        "rules": _list_codes(violations),
        "cause": format_causes(violations),
        "earlier": concurrent_id or next((item.prior_id for item in violations if item.prior_id), None),
        "twin": concurrent_id is not None,
        "fingerprint": request.fingerprint,
        "context": reservation["context"]
        if reservation
        else build_call_context(transaction, call, request.fingerprint),
        "legs": legs,
        "args": truncate_arguments(call.args),
    }
    if reservation:
        refusal["keys"] = list(dict.fromkeys(chain(request.keys.similar, *reservation["leg_keys"])))
    if is_observed:
        refusal["observed"] = True
    transaction.append(refusal)
    return refusal


def _compute_refusal_id(
    transaction: Transaction,
    request: AdmissionRequest,
    violations: list[Violation],
    legs: list[Leg],
    concurrent_id: str | None = None,
    is_observed: bool = False,
) -> str:
    """An identical retry gets the same id. Another price gets another id, so an id approves only what it showed."""
    call_identity = (transaction.token_name, request.call.session, request.fingerprint)
    shown = (_list_codes(violations), compute_call_price(legs), concurrent_id, is_observed)
    return f"call_{sha256(ascii((call_identity, shown)).encode()).hexdigest()[:12]}"


def _list_codes(violations: list[Violation]) -> list[ViolationCode]:
    return list(dict.fromkeys(violation.code for violation in violations))
