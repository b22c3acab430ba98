"""The output of `owl patterns test`."""

from owl_ledger.detect.action import HEURISTIC_RULE_ID, DetectedAction
from owl_ledger.detect.pipeline import apply_pattern, detect_actions
from owl_ledger.detect.prefilter import can_call_pay
from owl_ledger.detect.shell import get_command_line
from owl_ledger.model.call import Call
from owl_ledger.model.money import format_decimal
from owl_ledger.model.payment import CallAnalysis, Pattern, Payment, ResultAnalysis
from owl_ledger.model.redact import redact_text

_INTENT_DESCRIPTIONS = {
    "transfer": "The call may pay, so it is guarded.",
    "request": "The call may pay for a request, so it is guarded.",
    "grant": "The call allows or signs a payment, and moves nothing itself.",
    "watch": "The call is logged for review, and not guarded.",
}


def format_explanation(
    call: Call,
    pattern: Pattern | None,
    rule_files: tuple[str, ...],
    call_analysis: CallAnalysis,
    result_analysis: ResultAnalysis | None,
) -> str:
    if (
        pattern
        or rule_files
        or can_call_pay(call, get_command_line(call))
        or (result_analysis and result_analysis.payments)
    ):
        actions = apply_pattern(detect_actions(call, rule_files), pattern)
        lines = [_format_action(detected) for detected in actions] or [
            "Every command in it only reads, builds or tests."
        ]
    else:
        lines = ["No rule or pattern matches, and nothing in its name or arguments points to a payment."]
    if call_analysis.intent is None:
        lines.append("No rule fired before the call, so it is not guarded as a payment.")
    else:
        lines.append(_INTENT_DESCRIPTIONS[call_analysis.intent.intent_type])
        lines += [f"Expected: {_format_payment(payment)}" for payment in call_analysis.intent.expected]
    if result_analysis is not None:
        lines += [
            f"Found: {_format_payment(payment)}, {_format_status(payment)}" for payment in result_analysis.payments
        ]
        lines += [
            f"Looked up: {payment.tx_hash or payment.confirmation_id}, {_format_status(payment)}"
            for payment in result_analysis.lookups
        ]
        if not result_analysis.payments:
            lines.append("The result shows no payment.")
    return "\n".join(lines)


def _format_action(detected: DetectedAction) -> str:
    name, detection = redact_text(detected.action.name[:200]), detected.detection
    if detection is None:
        return f"{name}: no rule or pattern matches, and its name is not that of a payment."
    detector = {HEURISTIC_RULE_ID: "heuristic: ", "pattern": ""}.get(detection.rule, f"rule {detection.rule}: ")
    return redact_text(f"{name}: {detector}{detection.reason}.")


def _format_payment(payment: Payment) -> str:
    amount = "an unknown amount" if payment.amount is None else format_decimal(payment.amount)
    currency = payment.currency and (f"of {payment.currency}" if payment.amount is None else payment.currency)
    parts = (
        payment.kind,
        "of",
        amount,
        currency,
        payment.chain and f"on {payment.chain}",
        payment.payee and f"to {payment.payee}",
    )
    return " ".join(filter(None, parts))


def _format_status(payment: Payment) -> str:
    return f"failed ({payment.failure_type})" if payment.failure_type else payment.status
