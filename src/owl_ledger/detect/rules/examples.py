"""Run a rule file's examples through detection."""

from collections.abc import Sequence
from typing import Final

from owl_ledger.detect.engine import analyze_call, analyze_result
from owl_ledger.detect.parsing.http_requests import parse_request_arguments
from owl_ledger.detect.pipeline import detect_actions
from owl_ledger.detect.rules.loader import select_user_rule_files
from owl_ledger.detect.rules.matcher import find_matching_rules
from owl_ledger.detect.rules.schema import READ_ONLY_RULE, UNKNOWN_RULE, Example, RuleFile
from owl_ledger.detect.shell import get_command_line
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import decode_json
from owl_ledger.model.json_normalize import normalize_json
from owl_ledger.model.money import format_decimal
from owl_ledger.model.payment import Pattern, Payment

_OUTCOMES: Final = {"confirmed": "paid", "pre_payment": "rejected", "post_payment": "lost"}


def format_payment(payment: Payment) -> str:
    """Return a line of an example's `finds`: `swap paid 2.5 USDC base 0x…`, with `?` for an unknown amount."""
    outcome = payment.failure_type or payment.status
    words = (
        None if payment.kind == "payment" else payment.kind,
        _OUTCOMES.get(outcome, outcome),
        "?" if payment.amount is None else format_decimal(payment.amount),
        payment.currency,
        payment.chain,
        payment.tx_hash,
        payment.confirmation_id,
    )
    return " ".join(filter(None, words))


def format_findings(call: Call, result: Result, patterns: Sequence[Pattern] = ()) -> list[str]:
    analysis = analyze_result(call, result, analyze_call(call, patterns), patterns)
    return [*map(format_payment, analysis.payments), *(f"earlier {format_payment(item)}" for item in analysis.lookups)]


def build_example_call(example: Example) -> Call:
    if example.tool is None:
        return Call("Bash", {"command": example.command})
    return Call(example.tool, normalize_json(decode_json(example.args)))


def list_matching_rules(call: Call, patterns: Sequence[Pattern] = ()) -> list[str]:
    """Return the ids of all rules that match the last action of `call` that has any, in order of precedence."""
    rule_files = select_user_rule_files(call.tool, get_command_line(call), call.args, patterns)
    actions = [detected.action for detected in detect_actions(call)]
    request = parse_request_arguments(actions[0].fields) if actions and actions[0].form == "tool" else None
    candidates = reversed([request, *actions] if request else actions)
    matches = [
        rules for action in candidates if (rules := [item.rule for item in find_matching_rules(action, rule_files)])
    ]
    # As in the pipeline, a fetch tool's unannounced rule yields to the rule of its request.
    return [rule.id for rule in min(matches, key=lambda rules: not rules[0].announced, default=[])]


def check_rule_file(rule_file: RuleFile, patterns: Sequence[Pattern]) -> list[str]:
    """Return the problems of a user's file, which is the first of `patterns`. A `priority` permits an overlap."""
    problems = [] if rule_file.examples else ["the file has no [[example]], so nothing verifies its selectors"]
    for number, example in enumerate(rule_file.examples, 1):
        try:
            failures = check_example(rule_file.provider, example, patterns)
            others = find_other_providers(rule_file.provider, example, patterns)
        except InvalidInputError as error:
            failures, others = [f"invalid args: {error}"], set()
        if others and rule_file.header.priority <= 0:
            failures.append(f"it also matches {', '.join(sorted(others))}. Narrow the rule, or set priority = 1")
        problems += [f"example {number}: {failure}" for failure in failures]
    return problems


def check_example(provider: str, example: Example, patterns: Sequence[Pattern] = ()) -> list[str]:
    """Return how detection differs from `example`; an empty list if it passes."""
    call, problems = build_example_call(example), []
    rule_ids = list_matching_rules(call, patterns)
    if example.rule and rule_ids[:1] != [f"{provider}.{example.rule}"]:
        actual = rule_ids[0] if rule_ids else "no rule (check its pattern and the file's keywords)"
        problems.append(f"expected rule {provider}.{example.rule}, got {actual}")
    if (findings := format_findings(call, Result(example.result), patterns)) != list(example.finds):
        problems.append(f"expected finds = {list(example.finds)}, got {findings}")
    if example.reserves is not None:
        intent = analyze_call(call, patterns).intent
        if (reserved := list(map(_format_reservation, intent.expected if intent else ()))) != list(example.reserves):
            problems.append(f"expected reserves = {list(example.reserves)}, got {reserved}")
    return problems


def find_other_providers(provider: str, example: Example, patterns: Sequence[Pattern] = ()) -> set[str]:
    """Return the providers other than `provider` that have a specific rule for the call of `example`."""
    rule_ids = (rule_id.rpartition(".") for rule_id in list_matching_rules(build_example_call(example), patterns))
    return {name for name, _, rule in rule_ids if name != provider and rule not in (READ_ONLY_RULE, UNKNOWN_RULE)}


def _format_reservation(payment: Payment) -> str:
    amount, currency = (payment.amount, payment.currency) if payment.amount else payment.cap or (None, None)
    return "?" if amount is None else f"{format_decimal(amount)} {currency or ''}".strip()
