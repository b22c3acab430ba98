"""Build the Detection of an action that has no rule."""

from typing import Final

from owl_ledger.detect.action import HEURISTIC_RULE_ID, Action, Detection, ignore_output, mark_unverified
from owl_ledger.detect.heuristics.amount_units import has_api_arguments, has_api_fields
from owl_ledger.detect.heuristics.call_classifier import PaymentCandidate, classify_action
from owl_ledger.detect.heuristics.payment_fields import (
    PERSON_KEYS,
    has_amount_field,
    has_token_address,
    is_address,
)
from owl_ledger.detect.heuristics.result_only import has_payment_instruction, parse_unexpected_payments
from owl_ledger.detect.heuristics.result_parser import parse_candidate_result, parse_lookup_result
from owl_ledger.detect.heuristics.structure import ORDER_KEYWORD
from owl_ledger.detect.outcome.classifier import is_dry_run_result
from owl_ledger.detect.outcome.free_text import has_payment_statement
from owl_ledger.detect.outcome.keywords import STATUS_KEYS
from owl_ledger.detect.parsing.fields import find_scalar
from owl_ledger.detect.parsing.identifiers import make_word_set
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.parsing.references import is_hash
from owl_ledger.detect.protocols.receipts import find_receipts
from owl_ledger.detect.registry.assets import is_currency
from owl_ledger.model.payment import IntentType, Payment
lazy from owl_ledger.detect.tool_info import find_documented_unit, is_described_as_paying

_SENT_STATUSES: Final = make_word_set(
    """paid confirmed succeeded completed settled finalized sent executed filled pending submitted processing queued
    authorized"""
)


def detect_by_heuristics(action: Action) -> Detection | None:
    if action.form == "request" and _is_model_request(action):
        return None
    candidate = classify_action(action)
    is_described = not candidate.legs and bool(action.tool_info) and is_described_as_paying(action.tool_info)
    if is_described:
        candidate = classify_action(action, is_known=True)
    classification, name = candidate.classification, " ".join(candidate.context.name)
    is_exempt = classification.action_type == "other" and (
        classification.is_certain or not has_payment_instruction(action)
    )
    is_exempt = is_exempt and candidate.operation is None
    if is_exempt and (action.form != "command" or "help" in action.fields):
        return None
    if classification.action_type == "look":
        return _build_lookup_detection(action, HEURISTIC_RULE_ID, f"{name!r} reads payments")
    if not candidate.legs:
        reason = "the call shows no payment, so only its result can"
        return Detection(
            HEURISTIC_RULE_ID,
            reason,
            None,
            (),
            lambda output: mark_unverified(parse_unexpected_payments(candidate, output)),
        )
    kind = "grant" if classification.action_type == "grant" else candidate.expected[0].kind
    reason = f"{name!r}{'' if classification.is_certain else ', with these arguments,'} names a {kind}"
    detection = build_payment_detection(
        candidate, HEURISTIC_RULE_ID, "its description says that it pays" if is_described else reason
    )

    def parse_output(output: Output) -> list[Payment]:
        payments = _drop_unitless_amounts(detection.parse_output(output), candidate, output)
        return payments if candidate.is_metered and find_receipts(output) else mark_unverified(payments)

    return detection._replace(parse_output=parse_output)


def _is_model_request(action: Action) -> bool:
    """A conversation sent to a language model quotes earlier tool calls, which may be payments."""
    conversation = next((action.fields[key] for key in ("messages", "contents", "input") if key in action.fields), None)
    is_model_named = "model" in action.fields or "/model" in action.name
    return isinstance(conversation, list) and is_model_named and not has_amount_field([((), action.fields)])


def detect_for_rule(action: Action, rule: str, reason: str, *, is_lookup: bool) -> Detection:
    """Apply the heuristics for a rule that matches the name but defines no selectors."""
    if is_lookup:
        return _build_lookup_detection(action, rule, reason)
    candidate = classify_action(action, is_known=True, uses_major_units=True)
    if not candidate.legs:
        return Detection(rule, "it only asks for help", None, (), ignore_output)
    detection = build_payment_detection(candidate, rule, reason)
    if not candidate.context.is_provider_tool:
        return detection
    return detection._replace(
        parse_output=lambda output: _drop_unitless_amounts(detection.parse_output(output), candidate, output)
    )


def _build_lookup_detection(action: Action, rule: str, reason: str) -> Detection:
    return Detection(rule, reason, "lookup", (), lambda output: parse_lookup_result(action, output))


def build_payment_detection(candidate: PaymentCandidate, rule: str, reason: str) -> Detection:
    action_type = candidate.classification.action_type
    if action_type == "grant":
        return Detection(rule, reason, "grant", candidate.expected, ignore_output)
    intent_type: IntentType | None = (
        None if action_type == "refund" else "request" if candidate.is_metered else "transfer"
    )
    documented = _apply_documented_unit(candidate) if candidate.action.tool_info else candidate

    def parse_output(output: Output) -> list[Payment]:
        payments = parse_candidate_result(documented, output)
        if candidate.needs_evidence:
            return [payment for payment in payments if _has_send_evidence(payment, output)]
        if not candidate.is_structural:
            return payments
        is_created = _has_new_id(candidate, output)
        payments = [payment for payment in payments if is_created or not payment.is_unconfirmed_success]
        return [] if _is_unpaid_order(candidate, output) else payments

    expected = tuple(map(_keep_largest_amount, documented.expected, candidate.expected, strict=True))
    return Detection(
        rule,
        reason,
        intent_type,
        expected,
        parse_output,
        is_inferred=True,
        needs_evidence=candidate.needs_evidence or candidate.is_structural,
    )


def _apply_documented_unit(candidate: PaymentCandidate) -> PaymentCandidate:
    """Interpret a bare amount in the unit and currency that the tool's schema documents."""
    action, field = candidate.action, candidate.legs[0].amount_field
    key = next((key for key in ("amount", "value", "total", "price") if key in action.fields), None)
    if key is None or field is None or field.unit or field.amount.currency or len(candidate.legs) > 1:
        return candidate
    unit, currency = find_documented_unit(action.tool_info, key)
    fields = {f"{name}_{unit}" if name == key and unit else name: value for name, value in action.fields.items()}
    if currency and is_currency(currency) and not candidate.expected[0].currency:
        fields["currency"] = currency
    documented = classify_action(action._replace(fields=fields), is_known=True)
    return documented if len(documented.legs) == 1 and documented.expected[0].amount is not None else candidate


def _keep_largest_amount(documented: Payment, inferred: Payment) -> Payment:
    """A description determines the recorded amount, but never lowers the reservation."""
    largest = inferred.upper_bound or inferred.amount or (inferred.cap and inferred.cap.value)
    is_lower = documented.amount is not None and largest is not None and documented.amount < largest
    return documented._replace(upper_bound=largest) if is_lower else documented


def _has_send_evidence(payment: Payment, output: Output) -> bool:
    """A dry run also returns "ok" and an id, so it takes a hash, a payment status or an ambiguous error."""
    if payment.failure_type == "pre_payment" or (is_dry_run_result(output) and not output.is_error):
        return False
    if payment.status == "unknown" and not payment.is_unconfirmed_success:
        return True
    statuses = (str(node[key]).lower() for _, node in output.payment_nodes for key in STATUS_KEYS if key in node)
    has_own_id = payment.tx_hash is not None or (payment.confirmation_id is not None and not payment.is_id_shared)
    is_stated = has_payment_statement(output.free_text) or not _SENT_STATUSES.isdisjoint(statuses)
    return is_stated or (has_own_id and not payment.is_unconfirmed_success)


def _has_new_id(candidate: PaymentCandidate, output: Output) -> bool:
    """Return whether an object near the root has an id of any name that the call does not."""
    ids = (
        value for path, node in output.nodes[:5] if len(path) < 3 for key, value in node.items() if key.endswith("id")
    )
    call_text = str((candidate.action.fields, candidate.action.operands, candidate.action.name))
    return any(type(value) in (str, int) and str(value) not in call_text for value in ids)


def _is_unpaid_order(candidate: PaymentCandidate, output: Output) -> bool:
    """An order without a payment method is either paid from a balance or left for a later call to pay."""
    status = find_scalar(output.payment_nodes, STATUS_KEYS) or ""
    return candidate.classification.keyword == ORDER_KEYWORD and status.lower() in ("created", "open")


def _drop_unitless_amounts(payments: list[Payment], candidate: PaymentCandidate, output: Output) -> list[Payment]:
    """Clear an amount without a currency that is on a chain, or in a provider's implied currency and unit."""
    # An unlisted token has no symbol, but its amount is exact.
    if all(payment.currency for payment in payments) or has_token_address(candidate.context.nodes):
        return payments
    is_provider = _has_implied_unit(candidate, output)
    return [
        payment._replace(amount=None, is_amount_ambiguous=True)
        if payment.amount is not None and not payment.currency and (is_provider or _is_on_chain(payment))
        else payment
        for payment in payments
    ]


def _has_implied_unit(candidate: PaymentCandidate, output: Output) -> bool:
    """Return False for what may be the owner's own code, or a tool that was written for a model."""
    context, fields = candidate.context, [field for _, field in candidate.legs if field]
    if has_api_fields(output.payment_nodes) or any(field.unit for field in fields):
        return True
    if not context.is_provider_tool and not context.is_origin_host:
        return False
    is_bare_integer = any(field.amount.is_integer for field in fields)
    is_api = has_api_arguments(context.nodes) or has_api_arguments(output.payment_nodes)
    return is_api or (
        is_bare_integer and (context.is_origin_host or find_scalar(context.nodes[:1], PERSON_KEYS) is None)
    )


def _is_on_chain(payment: Payment) -> bool:
    return payment.chain is not None or is_hash(payment.tx_hash or "") or is_address(payment.payee or "")
