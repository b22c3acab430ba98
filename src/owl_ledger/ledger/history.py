"""Find the earlier payments and open reservations that bear on a call."""

import re
from collections.abc import Iterator, Sequence
from typing import Final
lazy from urllib.parse import urlsplit

from owl_ledger.detect.parsing.identifiers import to_snake_case
from owl_ledger.guard.duplicates import (
    MatchType,
    PriorAttempt,
    PriorState,
    compute_lookup_keys,
    normalize_business_references,
)
from owl_ledger.guard.payment_state import get_reserved_amount
from owl_ledger.ledger.events import AdmissionRequest, compute_call_key
from owl_ledger.model.call import Call
from owl_ledger.model.entries import Reservation
from owl_ledger.model.json_codec import JsonObject, get_string
from owl_ledger.model.payment import Intent, Payment
from owl_ledger.model.record import Leg, PaymentRecord, get_currency, get_section, get_service_name
from owl_ledger.store import duplicate_index, reservations
from owl_ledger.store.database import Database
from owl_ledger.store.payments import MAX_LEGS
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Transaction
lazy from owl_ledger.detect.business_reference import find_business_reference, parse_memo_reference

RECEIPT_TOOL_RULE_ID: Final = "receipt tool"
_PAID_BEFORE_RULE_ID: Final = "paid before"
INFERRED_RULE_IDS: Final = (RECEIPT_TOOL_RULE_ID, _PAID_BEFORE_RULE_ID)
_RECORDED_STATES: Final = ("paid", "unknown")


def infer_intent(db: Database, request: AdmissionRequest) -> Intent | None:
    """Return the payments to expect of a call with no detected intent, if it or its tool has paid before."""
    keys = request.keys
    for key in (request.fingerprint, *keys.legacy, *keys.similar):
        if records := _load_latest_call_records(db, key):
            legs = tuple(build_expected_payment(record)._replace(repeat_count=keys.repeat_count) for record in records)
            return Intent(_PAID_BEFORE_RULE_ID, legs, "transfer" if records[0].get("payee") else "request")
    if keys.tools and load_state(db, *map(duplicate_index.build_receipt_tool_key, keys.tools)):
        leg = Payment(service=_find_url_host(request.call) or request.call.tool, repeat_count=keys.repeat_count)
        return Intent(RECEIPT_TOOL_RULE_ID, (leg,), "request")
    return None


def _load_latest_call_records(db: Database, key: str) -> list[PaymentRecord]:
    """Return every record of the latest call with `key`, unless only a pattern, since removed, identified it."""
    for state in _RECORDED_STATES:
        for limit in (2, 100, MAX_LEGS):
            records = [indexed.record for indexed in duplicate_index.find_latest(db, key, state, limit)]
            records = [record for record in records if record["timestamp"] == records[0]["timestamp"]]
            records = [record for record in records if record["context"] == records[0]["context"]]
            if len(records) < limit:
                break
        if records := [record for record in records if not record.get("pattern_only")]:
            return records
    return []


def _find_url_host(call: Call) -> str | None:
    try:
        return urlsplit(get_string(call.args, "url")).hostname
    except ValueError:
        return None


def build_expected_payment(leg: Leg) -> Payment:
    """Return a repetition of `leg`, whose amount is only a cap."""
    amount = get_section(leg, "amount")
    return Payment(
        kind="swap" if leg.get("kind") == "swap" else "payment",
        currency=get_currency(amount),
        chain=amount.get("chain"),
        payee=leg.get("payee"),
        service=get_service_name(leg),
        url=get_section(leg, "service").get("url"),
        cap=get_reserved_amount(leg),
        test=leg.get("test") is True,
        charge=leg.get("charge") is True,
    )


def build_lookup_keys(request: AdmissionRequest, intent: Intent) -> dict[str, MatchType]:
    keys = compute_lookup_keys(request.call.tool, intent.expected, is_transfer=intent.intent_type == "transfer")
    keys |= dict.fromkeys(request.keys.similar, "rewritten")
    keys |= dict.fromkeys((request.fingerprint, *request.keys.legacy), "exact")
    return keys


def find_prior_attempts(
    transaction: Transaction, reservation: Reservation, lookup_keys: dict[str, MatchType]
) -> Iterator[PriorAttempt]:
    legs = reservation["legs"]
    continued_ids = {leg.get(key) for leg in legs for key in ("captures", "replaces")}
    for key in duplicate_index.filter_known_keys(transaction.db, list(lookup_keys)):
        match_type = lookup_keys[key]
        for attempt, prior_legs in _iterate_matches(transaction, reservation["session"], key, match_type):
            if attempt.id in continued_ids or (match_type == "transfer" and not _can_share_currency(legs, prior_legs)):
                continue
            yield attempt
            # Format 1 stored no reference keys, but an equal fingerprint implies an equal invoice number.
            if (match_type == "exact" and any(_may_share_reference(leg, prior_legs[0]) for leg in legs)) or (
                match_type == "transfer" and _has_reference_in_summary(legs, prior_legs[0])
            ):
                yield attempt._replace(match_type="reference")


def _iterate_matches(
    transaction: Transaction, session: str, key: str, match_type: MatchType
) -> Iterator[tuple[PriorAttempt, Sequence[Leg]]]:
    db, token_name = transaction.db, transaction.token_name

    def build_attempt(
        prior: Reservation | PaymentRecord, leg: Leg, state: PriorState, is_same_session: bool
    ) -> PriorAttempt:
        return PriorAttempt(prior["id"], state, match_type, is_same_session, prior["timestamp"], get_service_name(leg))

    for other in reservations.sample_paying_by_key(db, key, token_name, session):
        is_same_session = other["session"] == session and other.get("token", "") in ("", token_name)
        yield build_attempt(other, other["legs"][0], "running", is_same_session), other["legs"]
    for state in _RECORDED_STATES:
        in_session = duplicate_index.find_in_session(db, key, state, session, token_name)
        for _, _, record in in_session:
            yield build_attempt(record, record, state, True), [record]
        for seq, _, record in duplicate_index.find_latest(db, key, state):
            if all(seq != indexed.seq for indexed in in_session):
                yield build_attempt(record, record, state, False), [record]


def _can_share_currency(legs: Sequence[Leg], other_legs: Sequence[Leg]) -> bool:
    """An unknown currency matches any, because a rewritten call often omits it."""
    currencies, others = ({get_currency(get_section(leg, "amount")) for leg in side} for side in (legs, other_legs))
    return None in currencies | others or not currencies.isdisjoint(others)


def _may_share_reference(leg: Leg, prior: Leg) -> bool:
    key = leg.get("idempotency_key")
    return bool(leg.get("reference") or (key and key == prior.get("idempotency_key")))


def _has_reference_in_summary(legs: Sequence[Leg], prior: Leg) -> bool:
    """Compare with the stored arguments of a record that has no reference. They may be truncated JSON."""
    references = {text for leg in legs for text in normalize_business_references(leg.get("reference"))}
    if not references or prior.get("reference"):
        return False
    summary = get_string(get_section(prior, "context"), "tool_args_summary")
    pairs = re.findall(r'"([\w-]+)": ?"?([^"}]*?)(?:"|,"|}|$)', summary)
    node: JsonObject = {to_snake_case(key): value for key, value in pairs}
    reference = find_business_reference([node]) or parse_memo_reference(summary)
    return not references.isdisjoint(normalize_business_references(reference))


def find_concurrent_duplicate(
    transaction: Transaction, call: Call, fingerprint: str, excluded_id: str | None = None
) -> str | None:
    """Return the id of a call that has no result yet and has the same session, fingerprint and call id."""
    key = compute_call_key(transaction.token_name, call, fingerprint) if call.call_id else fingerprint
    for other in reservations.find_by_key(transaction.db, key, transaction.token_name, call.session):
        if other["legs"] and other["call_id"] == call.call_id and other["id"] != excluded_id:
            return other["id"]
    expired = duplicate_index.find_in_session(transaction.db, key, "unknown", call.session, transaction.token_name)
    return next((indexed.record["id"] for indexed in expired if indexed.record.get("no_result")), None)
