"""Detect payments that only the result shows."""

import re
from typing import Final

from owl_ledger.detect.action import Action, mark_unverified
from owl_ledger.detect.heuristics.action_name import classify_action_name
from owl_ledger.detect.heuristics.call_classifier import PaymentCandidate, classify_action
from owl_ledger.detect.heuristics.legs import Leg, build_legs
from owl_ledger.detect.heuristics.name_classifier import (
    classify_name,
    has_action_verb,
    has_payment_noun,
    has_read_verb,
)
from owl_ledger.detect.heuristics.operations import Operation
from owl_ledger.detect.heuristics.payment_fields import (
    RANK_AMOUNT,
    RANK_SPENT,
    RANK_VALUE,
    find_amount_field,
    find_asset_field,
    has_amount_field,
)
from owl_ledger.detect.heuristics.result_amounts import has_paid_amount_text
from owl_ledger.detect.heuristics.result_parser import parse_leg_result, parse_paid_request_result, select_payment_nodes
from owl_ledger.detect.outcome.classifier import find_status
from owl_ledger.detect.outcome.free_text import has_payment_statement
from owl_ledger.detect.parsing.fields import find_scalar
from owl_ledger.detect.parsing.http_requests import find_url
from owl_ledger.detect.parsing.identifiers import contains_any
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.parsing.references import find_confirmation_id, find_node_hash, find_text_hashes, is_hash
from owl_ledger.detect.registry.assets import USD_STABLECOINS
from owl_ledger.model.payment import Payment

_INSTRUCTION_KEYS: Final = ("prompt", "code", "script", "message", "instruction", "input", "task")
_INSTRUCTION_VERBS: Final = ("send", "pay", "transfer", "swap", "buy")
_START_VERBS: Final = frozenset({"release", "processing", "commit"})
_PAID_LINE: Final = r"(?:\[\w{1,10}\])?\W{0,5}(?:Paid|Cost|Charged):? \$?\d"
_PAYMENT_WORDS: Final = ("payment", "charge", "transfer", "payout", "transaction", "paid")


def parse_unexpected_payments(candidate: PaymentCandidate, output: Output) -> list[Payment]:
    action, action_type = candidate.action, candidate.classification.action_type
    is_script, payment_nodes = action.form == "command", select_payment_nodes(output)
    has_proof = find_node_hash(payment_nodes) or any(node.get("paid") is True for _, node in payment_nodes)
    operation = candidate.operation
    if has_proof and (action_type != "other" or is_script or operation):
        payments = filter(_has_moved_funds, parse_paid_request_result(Payment(), candidate, output))
        has_receipt = contains_any(output.text.lower(), ("x402", "l402", '"mpp"'))
        return [payment._replace(has_receipt=has_receipt) for payment in payments]
    if operation and _is_new_charge(action, operation, output):
        return list(filter(_has_moved_funds, parse_leg_result(Leg(Payment()), candidate, output)))
    leg = _build_argument_leg(candidate)
    # A name that suggests no payment raises the required evidence to a transaction hash, and exempts nothing.
    needs_hash = action_type == "other" or not (is_script or action_type == "finish" or leg.amount_field)
    if (
        needs_hash
        and not is_script
        and not (has_payment_instruction(action) and has_payment_statement(output.free_text))
    ):
        return []
    if leg.amount_field is None:
        candidate = candidate._replace(context=candidate.context._replace(nodes=[]))
    return [
        payment._replace(is_amount_ambiguous=payment.amount is None)
        for payment in parse_leg_result(leg, candidate, output)
        if _has_result_evidence(payment, candidate, output) and (payment.tx_hash or not needs_hash)
    ]


def _is_new_charge(action: Action, operation: Operation, output: Output) -> bool:
    """Return whether the result is a new transaction with an amount, or a new priced object that is paid for."""
    nodes = output.payment_nodes[:20]
    if len(output.documents) != 1 or not isinstance(output.documents[0], dict) or not (action.fields or action.url):
        return False
    charged, call_text = find_amount_field(nodes, RANK_VALUE), action.encode_input()
    has_word = operation.weight > 0 or any(path[-1:] == ("payment",) for path, _ in nodes)
    has_amount = charged is not None or has_amount_field([((), action.fields)], RANK_VALUE)
    if (find_node_hash(nodes) or call_text) not in call_text:
        return (has_amount and has_action_verb(operation.words)) or "submit" in operation.words
    if charged is None or not charged.amount.value or not (charged.amount.currency or find_asset_field(nodes)):
        return False
    if charged.rank == RANK_SPENT and not find_scalar(nodes[:1], ("id",)):
        return True
    is_paid = (
        has_word or charged.rank == RANK_SPENT or (has_action_verb(operation.words) and find_status(nodes)[0] == "paid")
    )
    is_new = (find_scalar(nodes[:1], ("id",)) or "\0") not in call_text
    if not _START_VERBS.isdisjoint(operation.words) and find_status(nodes)[0] == "pending":
        return True  # A prepared batch or order is now processing.
    return is_paid and is_new and find_confirmation_id(nodes, "", call_text, ()) is not None


def is_read_operation(action: Action) -> bool:
    name, classification = classify_action_name(action)
    return classification.action_type == "look" or has_read_verb(name)


def _build_argument_leg(candidate: PaymentCandidate) -> Leg:
    """Return a leg for an unclassified tool whose arguments have an amount and a currency or payee."""
    if (
        candidate.action.form == "tool"
        and candidate.context.nodes
        and classify_name(candidate.context.name).action_type == "unclear"
    ):
        leg = build_legs(candidate.action, candidate.classification, candidate.context)[0]
        if leg.amount_field and leg.amount_field.rank <= RANK_AMOUNT and (leg.payment.currency or leg.payment.payee):
            return leg
    return Leg(Payment())


def parse_paid_response(action: Action, output: Output) -> list[Payment]:
    """Parse the on-chain or Lightning payment that any tool or request may report beside the data that it bought."""
    name = classify_action_name(action)[0]
    has_x402_object = find_node_hash([item for item in output.nodes[:20] if item[0] in (("x402",), ("x402_payment",))])
    if not has_x402_object and (
        has_payment_noun(name)
        or not _has_payment_report(output, has_url=action.form == "command" and bool(find_url(action)))
    ):
        return []
    payments = [
        payment if payment.currency else payment._replace(amount=None, is_amount_ambiguous=True)
        for payment in parse_paid_request_result(Payment(), classify_action(action), output)
        if _has_moved_funds(payment)
    ]
    return mark_unverified([payment._replace(has_receipt="x402" in output.text) for payment in payments])


def _has_payment_report(output: Output, *, has_url: bool) -> bool:
    nodes = [
        (path, node) for path, node in select_payment_nodes(output) if path[0].startswith(("payment", "settlement"))
    ]
    root = output.nodes[0][1] if output.nodes else {}
    is_flagged = root.get("payment_made") is True or is_hash(str(root.get("payment_made")))
    last_line = output.free_text.rstrip()[-300:].rpartition("\n")[2]
    is_proven = "402" in last_line or bool(find_text_hashes(last_line)) or (has_url and "Cost" not in last_line)
    is_stated = re.match(_PAID_LINE, last_line) is not None and is_proven
    asset = find_asset_field(nodes)
    is_settled = asset is not None and asset.symbol in USD_STABLECOINS and has_amount_field(nodes)
    return is_flagged or is_stated or is_settled or find_node_hash(nodes) is not None


def has_payment_instruction(action: Action) -> bool:
    """Return whether a prompt or code argument instructs another program to pay."""
    texts = [*action.operands, *(action.fields[key] for key in _INSTRUCTION_KEYS if key in action.fields)]
    return any(contains_any(text.lower(), _INSTRUCTION_VERBS) for text in texts if isinstance(text, str))


def _has_moved_funds(payment: Payment) -> bool:
    return payment.status in ("confirmed", "pending") or payment.failure_type == "post_payment"


def _has_result_evidence(payment: Payment, candidate: PaymentCandidate, output: Output) -> bool:
    """Require both an amount and a payment confirmation, because programs print unrelated successes."""
    nodes = output.payment_nodes
    has_amount = payment.amount is not None or find_amount_field(nodes, RANK_AMOUNT) is not None
    is_money = payment.currency is not None or (payment.tx_hash is not None and payment.payee is not None)
    has_statement = has_payment_statement(output.free_text)
    if not _has_moved_funds(payment) and not (payment.status == "unknown" and payment.tx_hash and has_statement):
        return False
    if has_statement and payment.tx_hash is not None and contains_any(output.free_text.lower(), ("payment", "paid")):
        return True
    if has_statement and payment.amount is None and has_paid_amount_text(output.free_text):
        return True
    if not has_amount or payment.amount == 0 or not (is_money or (has_statement and candidate.action.form == "tool")):
        return False
    status, is_payment_status = find_status(nodes)
    keys = " ".join(f"{node.get('object')} {' '.join((*path, *node))}" for path, node in nodes[:5])
    is_named = payment.confirmation_id is not None and contains_any(keys, _PAYMENT_WORDS)
    is_settled = (status == "paid" and (is_payment_status or is_named)) or (is_named and bool(candidate.context.nodes))
    return has_statement or payment.tx_hash is not None or is_settled
