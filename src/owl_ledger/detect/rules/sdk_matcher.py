"""Apply a `request` rule to the SDK function, generated MCP tool or CLI command of the same endpoint."""

from collections.abc import Sequence
from typing import Final

from owl_ledger.detect.action import Action, Detection
from owl_ledger.detect.parsing.identifiers import split_alphanumeric, split_identifier
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.rules import loader
from owl_ledger.detect.rules.endpoints import is_endpoint_name, list_signatures, normalize_words
from owl_ledger.detect.rules.extractor import extract_expected_payments, extract_result_payments
from owl_ledger.detect.rules.schema import Rule
from owl_ledger.detect.rules.selectors import RuleContext
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.payment import Payment
lazy from owl_ledger.detect.heuristics.detector import detect_by_heuristics

_NAME_KEYS: Final = ("endpoint_name", "operation_id", "tool_name")  # Of a tool that invokes any endpoint.
_BODY_KEYS: Final = ("args", "arguments", "request", "request_body", "body", "params", "parameters", "data")
_WRITE_VERBS: Final = ("create", "post", "new", "place", "submit", "make", "initiate", "issue")


def find_endpoint_rule(action: Action, rules: Sequence[Rule]) -> RuleContext | None:
    """`rules` are the owner's. Built-in providers are found by their names and the words of their endpoints."""
    name = _tokenize_operation(action)
    if not name or name[0] in ("get", "list", "search") or (len(name) == 1 and name[0].endswith("s")):
        return None  # A plural noun alone lists the resource too.
    words = normalize_words(name)
    origin = split_alphanumeric(action.origin[-100:] if action.form == "tool" else action.name)
    others = loader.find_providers_by_endpoint(words, (*origin, *name[:2]))
    for rule in (*rules, *(rule for provider in others for rule in loader.load_rules(provider))):
        provider_words = rule.id.partition(".")[0].split("-")
        own_words = words - normalize_words((*provider_words, "".join(provider_words)))
        if not rule.endpoints or not is_endpoint_name(own_words, rule.endpoints):
            continue
        context = RuleContext(rule, action, _merge_bodies(action.fields, rule))
        is_named = _is_provider_named(action, rule)
        is_named = is_named and (len(own_words) > 1 or not set(name).isdisjoint(_WRITE_VERBS))  # Not `stripe_charge`.
        is_met = all(context.is_satisfied(*condition) for condition in rule.when)
        if (
            is_met
            and (is_named or context.is_any_satisfied(list_signatures(rule)))
            and not context.is_any_satisfied(rule.unless)
        ):
            return context if rule.does != "nothing" or rule.when else None
    return None


def _is_provider_named(action: Action, rule: Rule) -> bool:
    words = {*split_alphanumeric(action.origin[-100:]), *split_identifier(action.name)}
    provider_words = rule.id.partition(".")[0].split("-")
    return words.issuperset(provider_words) or "".join(provider_words) in words


def _tokenize_operation(action: Action) -> tuple[str, ...]:
    if action.form == "command":
        return split_identifier(" ".join(word for word in action.operands[:3] if not any(map(str.isdigit, word))))
    names = (value for key in _NAME_KEYS if isinstance(value := action.fields.get(key), str))
    return split_identifier(next(names, action.name))


def _merge_bodies(fields: JsonObject, rule: Rule) -> JsonObject:
    """An SDK may take the request's body as one argument, which may be named after its type."""
    merged = dict(fields)
    for key in (*_BODY_KEYS, *rule.inside):
        if isinstance(body := merged.get(key), dict):
            merged.update(body)
    for key, body in list(merged.items()):
        if isinstance(body, dict) and (key.startswith("create_") or key.endswith(("_request", "_body"))):
            merged.update(body)
    return merged


def _has_own_arguments(context: RuleContext) -> bool:
    """Whether the arguments have fields of the provider's request, other than those that any payment has."""
    rule = context.rule
    conditions = () if isinstance(rule.any_host, bool) else rule.any_host
    return context.is_any_satisfied((*conditions, *((selector, "") for selector in rule.payee if "_" in selector)))


def build_endpoint_detection(context: RuleContext) -> Detection | None:
    """A wrapper may convert units, so the rule lowers a reservation only for the provider's own arguments.

    It reads a result only if that has the provider's own fields. Otherwise the heuristics apply.
    """
    rule, inferred = context.rule, detect_by_heuristics(context.action)
    fallback = inferred if inferred and inferred.is_guarded else None
    if rule.does == "nothing":
        return fallback and fallback._replace(
            parse_output=lambda output: [] if _is_provider_result(context, output) else fallback.parse_output(output)
        )
    expected = extract_expected_payments(context)
    is_priced = all(leg.amount or leg.cap for leg in expected)
    has_amount = any(leg.amount for leg in expected)
    if fallback and any((leg.amount and not has_amount) or (leg.cap and not is_priced) for leg in fallback.expected):
        return None  # Its arguments are not the endpoint's.
    is_program = context.action.form == "command" and "." not in context.action.name
    has_own_id = context.is_any_satisfied(tuple(item for item in list_signatures(rule) if "\\w" in item[1]))
    is_own = has_own_id or (_is_provider_named(context.action, rule) and (is_program or _has_own_arguments(context)))
    if not is_own:
        unpriced = tuple(leg._replace(amount=None, cap=None, is_amount_ambiguous=True) for leg in expected)
        expected = fallback.expected if fallback else unpriced

    def parse_output(output: Output) -> list[Payment]:
        if fallback and not is_own and not _is_provider_result(context, output):
            return fallback.parse_output(output)
        return extract_result_payments(context._replace(output=output))

    return Detection(rule.id, rule.about, "transfer", expected, parse_output, is_inferred=not is_own)


def _is_provider_result(context: RuleContext, output: Output) -> bool:
    rule, context = context.rule, context._replace(output=output)
    conditions = tuple((selector, pattern) for _, selector, pattern in rule.outcomes if selector != "text")
    return bool(output.documents) and (
        context.is_any_satisfied(conditions) or bool(context.select_text(rule.confirmation))
    )
