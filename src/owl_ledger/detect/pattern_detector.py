"""Apply a user or community pattern: the heuristics, overridden by the pattern's field paths."""

from owl_ledger.detect.action import HEURISTIC_RULE_ID, Action, Detection, mark_unverified
from owl_ledger.detect.heuristics.call_classifier import classify_action
from owl_ledger.detect.heuristics.detector import build_payment_detection
from owl_ledger.detect.parsing.amounts import parse_amount_literal
from owl_ledger.detect.parsing.fields import format_scalar, select_values
from owl_ledger.detect.parsing.identifiers import to_snake_case
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.registry.assets import resolve_asset
from owl_ledger.model.json_codec import Json
from owl_ledger.model.payment import IntentType, Pattern, Payment


def detect_by_pattern(pattern: Pattern, action: Action, built_in: Detection | None) -> Detection | None:
    """A rule overrides any pattern, and the heuristics override a community pattern."""
    if built_in and (built_in.rule != HEURISTIC_RULE_ID or (pattern.community and built_in.expected)):
        return built_in
    candidate = classify_action(action, is_known=True)
    if not candidate.legs or candidate.classification.action_type == "grant":
        return built_in
    if pattern.amount_path:
        candidate = candidate._replace(legs=candidate.legs[:1])

    inferred = build_payment_detection(candidate, "pattern", "")

    def parse_output(output: Output) -> list[Payment]:
        if (
            pattern.community
            and built_in
            and built_in.intent_type is None
            and (detected := built_in.parse_output(output))
        ):
            return detected
        payments = [_apply_pattern_paths(pattern, payment, action, output) for payment in inferred.parse_output(output)]
        # The pattern declares that the tool pays, so an unconfirmed success is a payment to review.
        return mark_unverified(
            [
                payment._replace(status="confirmed", is_unconfirmed_success=False)
                if payment.is_unconfirmed_success
                else payment
                for payment in payments
            ]
        )

    reason = f"its name matches {'a community' if pattern.community else 'your'} pattern, {pattern.tool_name_pattern!r}"
    intent_type: IntentType = "watch" if pattern.community else "request" if candidate.is_metered else "transfer"
    expected = tuple(_apply_pattern_paths(pattern, payment, action, None) for payment in inferred.expected)
    return inferred._replace(reason=reason, intent_type=intent_type, expected=expected, parse_output=parse_output)


def _apply_pattern_paths(pattern: Pattern, payment: Payment, action: Action, output: Output | None) -> Payment:
    def resolve_field(path: str) -> str | None:
        root, _, rest = path.partition(".")
        tree = (output.trees if output else None) if root == "result" else action.fields
        return format_scalar(_resolve_path(tree, rest if root in ("args", "result") else path))

    payment = payment._replace(category=pattern.category)
    if pattern.amount_path and (parsed_amount := parse_amount_literal(resolve_field(pattern.amount_path))):
        payment = payment._replace(amount=parsed_amount.value, currency=parsed_amount.currency or payment.currency)
    elif pattern.amount_path:
        payment = payment._replace(amount=None)
    if pattern.currency and (name := resolve_field(pattern.currency) if "." in pattern.currency else pattern.currency):
        payment = payment._replace(currency=resolve_asset(name, payment.chain).symbol or name.upper()[:20])
    return payment._replace(payee=resolve_field(pattern.payee_path) or payment.payee) if pattern.payee_path else payment


def _resolve_path(tree: Json, path: str) -> Json:
    for key in path.split("."):
        if isinstance(tree, list) and key.isascii() and key.isdigit() and len(key) < 9:
            tree = next(iter(tree[int(key) :]), None)
        else:
            tree = next(select_values(tree, to_snake_case(key)), None)
    return tree
