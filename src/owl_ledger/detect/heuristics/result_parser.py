"""Parse the result of an expected payment or of a status lookup."""

import re
from typing import Final

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.action_name import classify_action_name
from owl_ledger.detect.heuristics.call_classifier import PaymentCandidate
from owl_ledger.detect.heuristics.legs import Leg
from owl_ledger.detect.heuristics.name_classifier import CANCEL_VERBS
from owl_ledger.detect.heuristics.payment_fields import RANK_AMOUNT, RANK_SPENT, find_amount_field, find_payee
from owl_ledger.detect.heuristics.result_amounts import merge_result_fields
from owl_ledger.detect.heuristics.structure import CARD_KEYWORD
from owl_ledger.detect.heuristics.trades import apply_filled_cost
from owl_ledger.detect.outcome.classifier import (
    apply_outcome,
    classify_outcome,
    find_error,
    find_status,
    is_connection_failure,
    is_dry_run_result,
    parse_status,
)
from owl_ledger.detect.outcome.free_text import has_settlement_text, is_payable_in_person
from owl_ledger.detect.outcome.keywords import Outcome, ReportedStatus
from owl_ledger.detect.parsing.fields import JsonNodes, KeyPath, find_scalar
from owl_ledger.detect.parsing.identifiers import contains_any
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.parsing.references import (
    find_confirmation_id,
    find_custom_hash,
    find_node_hash,
    find_output_hash,
    find_receipt_url,
    is_hash,
    is_unique_id,
)
from owl_ledger.detect.protocols.lightning import compute_payment_hash, find_invoice
from owl_ledger.detect.protocols.receipts import extract_receipt_payments, find_receipts, is_unpaid_challenge
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import Money
from owl_ledger.model.payment import Payment

_PAYMENT_PATH_SUBSTRINGS: Final = ("payment", "receipt", "settlement", "x402", "l402", "mpp", "charge")
_PAYMENT_FIELDS: Final = ("pay", "paid", "tx", "transaction", "network", "chain", "cost", "charged", "l402", "x402")
_CARD_RESULT_KEYS: Final = ("card_id", "card_token", "token", "id", "last4", "last_four", "last_four_digits")
_OUTGOING_KEYS: Final = ("merchant_name", "merchant_url", "payee", "beneficiar", "iban", "recipient_id")
_PROOF_KEYS: Final = ("payment", "payment_proof", "payment_response", "payment_info")
_HISTORY_SUBSTRINGS: Final = ("history", "recent", "previous")
_REFUND_TEXT: Final = r"(?:been|was) (?:refunded|credited back) to your (?:bank|card|account|original)"
_OUTCOME_FIELDS: Final = (
    "status", "failure_type", "is_unconfirmed_success", "tx_hash", "confirmation_id", "is_id_shared", "receipt_url",
)  # fmt: skip
_LOOKUP_ID_KEYS: Final = (
    "id", "payment_id", "transfer_id", "transaction_id", "payout_id", "payout_batch_id", "order_id",
)  # fmt: skip
MAX_LOOKUPS: Final = 100


def parse_candidate_result(candidate: PaymentCandidate, output: Output) -> list[Payment]:
    if candidate.is_metered:
        return parse_paid_request_result(candidate.legs[0].payment, candidate, output)
    legs, lists = candidate.legs, _find_outcome_lists(output)
    if len(legs) == 1:
        # The call has one amount, and only the result lists the payees.
        rows = next((rows for rows in lists if _is_payment_list(rows)), None)
        if rows is None:
            return parse_leg_result(legs[0], candidate, output)
        template = legs[0].payment._replace(amount=None)
        legs = tuple(Leg(template._replace(payee=find_payee([((), row)]) or template.payee)) for row in rows)
    else:
        rows = next((rows for rows in lists if len(rows) == len(legs)), None)
    if rows:
        pairs = zip(legs, rows, strict=True)
        return [payment for leg, row in pairs for payment in parse_leg_result(leg, candidate, Output("", row))]
    batch_result = parse_leg_result(Leg(Payment()), candidate, output)
    if batch_result and batch_result[0].failure_type == "pre_payment" and not _is_atomic_rejection(candidate, output):
        batch_result = [apply_outcome(Payment(), "unknown")]
    return [
        leg._replace(**{key: getattr(shared, key) for key in _OUTCOME_FIELDS})
        for shared in batch_result
        for leg in candidate.expected
    ]


def _is_atomic_rejection(candidate: PaymentCandidate, output: Output) -> bool:
    """A tool that pays sequentially may fail after some legs have succeeded."""
    is_atomic = candidate.action.form == "request" or candidate.classification.keyword in ("book", "order")
    return is_atomic or contains_any(output.text.lower(), ("revert", "total", "nothing was", "validation", "-32602"))


def _find_outcome_lists(output: Output) -> list[list[JsonObject]]:
    inner = (
        value
        for _, node in output.nodes[:5]
        for key, value in node.items()
        if not contains_any(key, _HISTORY_SUBSTRINGS)
    )
    values = [*output.documents, output.documents, *inner]
    return [rows for rows in values if isinstance(rows, list) and len(rows) > 1 and all(map(_is_outcome, rows))]


def _is_payment_list(rows: list[JsonObject]) -> bool:
    """Return whether each row is a payment: it has an amount, and its own hash or its own payee."""
    payees, hashes = {find_payee([((), row)]) for row in rows}, {find_node_hash([((), row)]) for row in rows}
    has_distinct_payees = None not in payees and len(payees) > 1 and hashes != {None}
    has_distinct_hashes = None not in hashes and len(hashes) == len(rows) and "approv" not in str(rows[0]).lower()
    return (has_distinct_payees or has_distinct_hashes) and all(
        find_amount_field([((), row)], RANK_AMOUNT) for row in rows
    )


def _is_outcome(row: object) -> bool:
    return isinstance(row, dict) and bool(
        parse_status(row)[0] or "error" in row or "success" in row or find_node_hash([((), row)])
    )


def parse_leg_result(leg: Leg, candidate: PaymentCandidate, output: Output) -> list[Payment]:
    action, expected, nodes = candidate.action, leg.payment, output.payment_nodes
    call_text = action.encode_input()
    tx_hash = find_output_hash(output, nodes) or find_node_hash(output.nodes[:50])
    tx_hash = tx_hash or (find_custom_hash(nodes) if candidate.legs else None)
    if tx_hash and (tx_hash in call_text or (tx_hash == expected.tx_hash and find_error(output) is not None)):
        tx_hash = None  # An echoed key, address or invoice hash.
    if expected.tx_hash is None and _is_unpaid_invoice(output):
        return []
    confirmation = find_confirmation_id(nodes, "" if tx_hash else output.free_text, call_text, candidate.context.name)
    outcome = classify_outcome(
        output, action.name, has_hash=bool(tx_hash), has_id=bool(confirmation), is_script=action.form == "command"
    )
    if (
        outcome == "silent"
        and candidate.classification.keyword == CARD_KEYWORD
        and find_scalar(output.nodes[:5], _CARD_RESULT_KEYS)
    ):
        outcome = "pending"
    if outcome == "nothing" and confirmation and _awaits_owner_approval(candidate, output):
        outcome = "pending"
    if outcome == "silent" and (spent := find_amount_field(nodes, RANK_SPENT)) and spent.amount.value:
        outcome = "paid"
    if action.form == "request" and is_connection_failure(output):
        outcome = "rejected"
    is_reserved = outcome in ("paid", "pending", "silent") and not tx_hash and candidate.classification.keyword != "pay"
    if is_reserved and is_payable_in_person(output.text):
        return []
    if outcome == "nothing" or (expected.kind == "refund" and outcome not in ("paid", "pending")):
        return []
    payment = expected._replace(
        kind="refund"
        if " to your " in output.free_text and re.search(_REFUND_TEXT, output.free_text)
        else expected.kind,
        tx_hash=expected.tx_hash or tx_hash,
        confirmation_id=confirmation if confirmation != tx_hash else None,
        is_id_shared=confirmation is not None and not is_unique_id(confirmation, nodes),
        receipt_url=find_receipt_url(nodes),
        payee=expected.payee if candidate.legs else find_payee(nodes),
        test=expected.test or any(node.get("livemode") is False for _, node in nodes[:3]),
    )
    was_sent = outcome in ("paid", "pending", "lost") or (outcome == "unknown" and tx_hash and not candidate.legs)
    if was_sent or (outcome == "silent" and leg.amount_field):
        if payment.kind == "swap" and payment.amount is None and leg.amount_field is None:
            payment = apply_filled_cost(payment, nodes)
        payment = merge_result_fields(Leg(payment, leg.amount_field), candidate.context, output, nodes)
    if outcome in ("paid", "pending") and payment.amount is not None:
        charged = find_amount_field(nodes, RANK_AMOUNT) if payment.upper_bound else None
        if charged and charged.amount.value == payment.upper_bound:
            payment = payment._replace(amount=payment.upper_bound)
        payment = payment._replace(upper_bound=None) if charged else payment
        has_quantity = find_scalar(candidate.context.nodes[:1], ("quantity", "qty")) not in (None, "1")
        if payment.upper_bound and payment.currency and has_quantity:  # The amount may be that of one item.
            payment = payment._replace(
                amount=None,
                cap=Money(payment.upper_bound, payment.currency),
                upper_bound=None,
                is_amount_ambiguous=True,
            )
    return [apply_outcome(payment, outcome)]


def _awaits_owner_approval(candidate: PaymentCandidate, output: Output) -> bool:
    """A payment page for a call that names its merchant or a bank account is the owner's, and not a customer's."""
    has_merchant = (
        contains_any(" ".join(candidate.action.fields), _OUTGOING_KEYS) or "merchant" in candidate.action.fields
    )
    return has_merchant and not is_dry_run_result(output) and find_status(output.payment_nodes)[0] != "nothing"


def _is_unpaid_invoice(output: Output) -> bool:
    """An invoice without proof of payment was created for another party to pay."""
    invoice = find_scalar(output.payment_nodes, ("payment_request", "bolt11", "invoice"))
    is_unpaid = invoice is not None and find_invoice(invoice) is not None and not compute_payment_hash(output.text)
    return is_unpaid and find_status(output.payment_nodes)[0] is None and find_error(output) is None


def parse_paid_request_result(expected: Payment, candidate: PaymentCandidate, output: Output) -> list[Payment]:
    """Parse a pay-per-request result, most of which is the seller's response body."""
    nodes = select_payment_nodes(output)
    for path, node in output.nodes[:5]:
        if not path and (fields := _select_payment_fields(node)):
            nodes.append((("payment",), fields))
    lines = [
        line
        for line in output.free_text[:50_000].split("\n")
        if contains_any(line.lower(), ("paid", "payment", "charged"))
    ]
    words, context = Output("\n".join(lines)), candidate.context._replace(nodes=[])
    if find_receipts(output):
        paid = extract_receipt_payments(output, expected)
        return [merge_result_fields(Leg(paid[0]), context, words, nodes)] if len(paid) == 1 else paid
    if is_unpaid_challenge(output):
        return []
    status, error = find_status(nodes)[0], find_error(output)
    tx_hash = (
        find_node_hash(nodes)
        or find_output_hash(words)
        or (find_output_hash(output, []) if "reimage" in output.text else None)
    )
    tx_hash = tx_hash or next(filter(is_hash, [find_scalar(nodes, ("payment_made", "payment")) or ""]), None)
    spent = find_amount_field(nodes, RANK_SPENT)
    if spent is not None and spent.amount.value == 0 and error is None:
        return []
    has_proof = (
        tx_hash
        or spent
        or has_settlement_text(words.free_text)
        or any(node.get("success") is True for _, node in nodes)
    )
    if status in ("paid", "pending") or (status is None and has_proof):
        payment = merge_result_fields(
            Leg(expected._replace(tx_hash=expected.tx_hash or tx_hash)), context, words, nodes
        )
        return [apply_outcome(payment, "pending" if status == "pending" else "paid" if error is None else "lost")]
    null_keys = [key for _, node in output.nodes[:1] for key, value in node.items() if value is None]
    is_free = status == "nothing" or any(key in _PROOF_KEYS or key.startswith("paid") for key in null_keys)
    outcome: Outcome = (
        "nothing" if is_free and error is None else classify_outcome(output, candidate.action.name, is_script=True)
    )
    if outcome == "nothing":
        return []
    return [apply_outcome(expected, _classify_unconfirmed_request(outcome, find_status(output.nodes[:1])[0], error))]


def _classify_unconfirmed_request(outcome: Outcome, status: ReportedStatus | None, error: str | None) -> Outcome:
    if outcome == "rejected" and (error is not None or status == "rejected"):
        return "rejected"
    return "silent" if error is None else "unknown"


def _select_payment_fields(node: JsonObject) -> JsonObject:
    """Return the payment fields of `node`. Its `price` counts only beside a payment or a hash."""
    key_substrings = (
        (*_PAYMENT_FIELDS, "price", "amount", "currency", "asset", "token")
        if {"payment", "paid", "tx_hash", "transaction_hash"} & node.keys()
        else _PAYMENT_FIELDS
    )
    return {
        key.removeprefix("l402_").removeprefix("x402_"): value
        for key, value in node.items()
        if contains_any(key, key_substrings) and not isinstance(value, dict | list)
    }


def select_payment_nodes(output: Output) -> JsonNodes:
    return [
        (path, node) for path, node in output.payment_nodes if contains_any("_".join(path), _PAYMENT_PATH_SUBSTRINGS)
    ]


def parse_lookup_result(action: Action, output: Output) -> list[Payment]:
    """Return a payment for each object that has an id and a final status."""
    payments = []
    queried_hash = find_node_hash([((), action.fields)])
    is_cancelling = not CANCEL_VERBS.isdisjoint(classify_action_name(action)[0])
    for path, node in output.nodes:
        status = _parse_cancellation_status(node) if is_cancelling else parse_status(node)[0]
        if status not in ("paid", "rejected", "failed") or _is_lookup_envelope(path, node, output):
            continue
        is_receipt = not path and ("confirmations" in node or "block_number" in node)
        tx_hash = find_node_hash([((), node)]) or (queried_hash if is_receipt else None)
        confirmation = find_scalar([((), node)], _LOOKUP_ID_KEYS)
        if tx_hash or confirmation:
            payment = Payment(tx_hash=tx_hash, confirmation_id=confirmation if confirmation != tx_hash else None)
            payments.append(apply_outcome(payment, "paid" if status == "paid" else "rejected"))
        if len(payments) == MAX_LOOKUPS:
            break
    return payments


def _parse_cancellation_status(node: JsonObject) -> ReportedStatus | None:
    """Other statuses, such as "success" or "failed", may describe the cancellation itself."""
    status = find_scalar([((), node)], ("status", "state")) or ""
    return "rejected" if status.lower() in ("canceled", "cancelled", "voided") else None


def _is_lookup_envelope(path: KeyPath, node: JsonObject, output: Output) -> bool:
    """Return whether the status of `node` describes the lookup rather than the payment."""
    if path:
        return False
    has_inner = any(len(inner_path) == 1 and parse_status(inner)[0] for inner_path, inner in output.payment_nodes[:20])
    return has_inner or output.is_error or bool(node.get("error")) or node.get("status") in ("ok", "error")
