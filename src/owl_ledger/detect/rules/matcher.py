"""Select the rule that matches an action, and build its detection."""

import re
from collections.abc import Iterator
from typing import Final

from owl_ledger.detect.action import Action, Detection, ignore_output, mark_unverified
from owl_ledger.detect.parsing.fields import format_scalar, is_true, select_values
from owl_ledger.detect.parsing.identifiers import split_alphanumeric, split_identifier, to_snake_case
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.rules import loader
from owl_ledger.detect.rules.extractor import (
    extract_expected_payments,
    extract_result_payments,
    extract_unknown_operation,
)
from owl_ledger.detect.rules.schema import READ_ONLY_RULE, UNKNOWN_RULE, Rule
from owl_ledger.detect.rules.sdk_matcher import build_endpoint_detection, find_endpoint_rule
from owl_ledger.detect.rules.selectors import RuleContext, match_regex
from owl_ledger.model.payment import IntentType, Payment
lazy from owl_ledger.detect.heuristics.detector import detect_by_heuristics, detect_for_rule
lazy from owl_ledger.detect.shell.actions import parse_flags

_MAX_SUBJECT_LENGTH: Final = 100_000
_MAX_PREFIX_SEGMENTS: Final = 4  # Of a gateway's base URL.
_SPACE_PLACEHOLDER: Final = "\0"  # Replaces a space inside an operand, so that `\S+` is one operand.


def detect_by_rule(action: Action, rule_files: tuple[str, ...] = ()) -> Detection | None:
    """`rule_files` are the owner's compiled files, which precede the built-in ones."""
    context = next(find_matching_rules(action, rule_files), None)
    if context and context.rule.does != "unknown":
        return _build_detection(context)
    endpoint = find_endpoint_context(action, rule_files)
    return (endpoint and build_endpoint_detection(endpoint)) or (context and _build_detection(context))


def find_endpoint_context(action: Action, rule_files: tuple[str, ...] = ()) -> RuleContext | None:
    """Return the request rule of the endpoint that a tool or a command is named after."""
    if action.form == "request" or "help" in action.fields:
        return None
    return find_endpoint_rule(action, [rule for rule_file in rule_files for rule in loader.load_user_rules(rule_file)])


def find_matching_rules(action: Action, rule_files: tuple[str, ...] = ()) -> Iterator[RuleContext]:
    """Yield every match in order of precedence. A provider's `read_only` table follows all specific rules."""
    text = f"{action.origin} {action.name} {' '.join(action.operands[:4])}"[: loader.MAX_KEYWORD_TEXT]
    words = {*split_identifier(action.name), *split_alphanumeric(text)}
    if action.form == "request":  # An SDK names its provider in a header.
        words.update(split_alphanumeric(" ".join((action.headers.get("user_agent", "")[:100], *action.headers))))
    rules = [rule for rule_file in rule_files for rule in loader.load_user_rules(rule_file)]
    providers = loader.find_providers_by_keywords(words)
    rules += [rule for provider in providers for rule in loader.load_rules(provider)]
    if action.form == "request" and any(_has_domain(rule, action.origin) for rule in rules):
        rules = [rule for rule in rules if not rule.domains or _has_domain(rule, action.origin)]
    elif action.form == "request":
        others = [provider for provider in loader.find_providers_by_path(words) if provider not in providers]
        candidates = (rule for provider in others for rule in loader.load_rules(provider))
        rules += [rule for rule in candidates if not words.isdisjoint(rule.path_words)]
    rules.sort(key=lambda rule: rule.id.endswith((f".{READ_ONLY_RULE}", f".{UNKNOWN_RULE}")))
    return filter(None, (_match_rule(rule, action) for rule in rules))


def extract_provider_object(action: Action, output: Output) -> list[Payment] | None:
    """Parse a provider's own object, returned by a tool or a script that no rule matches."""
    for provider in loader.find_providers_by_result(output.text):
        for rule in loader.load_rules(provider):
            context = RuleContext(rule, action, action.fields, output=output)
            if rule.shape and context.is_satisfied(*rule.shape):
                return extract_result_payments(context)
    return None


def _has_domain(rule: Rule, host: str) -> bool:
    return f".{host.partition(':')[0]}".endswith(tuple(f".{domain}" for domain in rule.domains))


def _match_rule(rule: Rule, action: Action) -> RuleContext | None:
    is_foreign_host = False
    if action.form == "command" and rule.command:
        action = parse_flags(action, frozenset(rule.switches)) if rule.switches else action
        match = _match_command(rule, rule.command, action)
    elif action.form == "tool" and rule.tool:
        match = _match_tool(rule, rule.tool, action)
    elif action.form == "request" and rule.request:
        is_other_domain = bool(rule.domains) and not _has_domain(rule, action.origin)
        is_foreign_host = is_other_domain and not RuleContext(rule, action, {}).is_any_satisfied(rule.client)
        if is_foreign_host and not rule.any_host:
            return None
        match = _match_request(rule, rule.request, action, _MAX_PREFIX_SEGMENTS if is_other_domain else 0)
    else:
        return None
    if match is None:
        return None
    fields = dict(action.fields)
    for path in rule.inside:
        fields.update(next((inner for inner in select_values(action.fields, path) if isinstance(inner, dict)), {}))
    # Group names are unique, so a second group for one field has a trailing underscore.
    groups = match.groupdict().items()
    fields.update({name.rstrip("_"): text.replace(_SPACE_PLACEHOLDER, " ") for name, text in groups if text})
    context = RuleContext(rule, action, fields)
    if is_foreign_host and not (isinstance(rule.any_host, bool) or context.is_any_satisfied(rule.any_host)):
        return None
    is_met = all(context.is_satisfied(*condition) for condition in rule.when)
    return context if is_met and not context.is_any_satisfied(rule.unless) else None


def _match_command(rule: Rule, pattern: str, action: Action) -> re.Match[str] | None:
    operands = (_SPACE_PLACEHOLDER.join(word.split()) or '""' for word in action.operands)
    return match_regex(rule, f"(?:{pattern})(?: .*)?", " ".join((action.name, *operands))[:_MAX_SUBJECT_LENGTH])


def _match_tool(rule: Rule, pattern: str, action: Action) -> re.Match[str] | None:
    # Any function may mention a provider, so only the provider's own server has unknown operations.
    server = action.origin if rule.does == "unknown" else f"{action.origin} {action.name}"
    if rule.server and not match_regex(rule, rule.server, server.lower(), is_full=False):
        return None
    operation = filter(None, (format_scalar(action.fields.get(key)) for key in rule.operation))
    subject = " ".join((action.name, *operation))[:200]
    while not (match := match_regex(rule, pattern, subject)) and action.has_server_prefix and "_" in subject:
        subject = subject.partition("_")[2]
    return match


def _match_request(rule: Rule, pattern: str, action: Action, max_prefix_segments: int) -> re.Match[str] | None:
    method, _, path = action.name[:_MAX_SUBJECT_LENGTH].partition(" /")
    segments = path.split("/", max_prefix_segments)
    paths = ("/".join(segments[start:]) for start in range(len(segments)))
    return next(filter(None, (match_regex(rule, pattern, f"{method} /{path}") for path in paths)), None)


def _has_switch(context: RuleContext, name: str) -> bool:
    """Whether the flag `--name` is given as a flag, not as another flag's value; or the argument `name` is true."""
    action = context.action
    if not name.startswith("-"):
        return action.form != "command" and is_true(context.fields.get(name))
    if action.form != "command" or {name, f"{name}=true"}.isdisjoint(action.words):
        return False
    if context.fields.get(to_snake_case(name)) != "true":  # `--dry-run false`, or a later `--dry-run=false`.
        return False
    probe = action._replace(words=tuple("\0" if word in (name, f"{name}=true") else word for word in action.words))
    return "\0" in parse_flags(probe, frozenset(context.rule.switches)).operands


def _build_detection(context: RuleContext) -> Detection:
    rule, action = context.rule, context.action
    if rule.id.endswith(f".{READ_ONLY_RULE}"):
        return _detect_read_only_operation(rule, action)
    if rule.does == "nothing":
        return Detection(rule.id, rule.about, None, (), ignore_output)
    if any(_has_switch(context, name) for name in rule.dry_run):
        return Detection(rule.id, "it is a dry run", None, (), ignore_output)

    def parse_output(output: Output) -> list[Payment]:
        return [] if rule.does == "grant" else extract_result_payments(context._replace(output=output))

    # With a value, -h is a header or a host.
    if _has_switch(context, "--help") or (action.words[-1:] == ("-h",) and _has_switch(context, "-h")):
        # A script may ignore the flag, so a transaction in its output is still recorded.
        return Detection(
            rule.id,
            "it asks for help",
            None,
            (),
            lambda output: [item for item in parse_output(output) if item.tx_hash],
        )
    if rule.does == "unknown":
        return _detect_unknown_operation(context)
    if rule.general:
        return detect_for_rule(action, rule.id, rule.about, is_lookup=rule.does == "lookup")
    if rule.does == "lookup" or not rule.announced:
        return Detection(rule.id, rule.about, "lookup" if rule.does == "lookup" else None, (), parse_output)
    intent_type: IntentType = "request" if rule.does == "request" else "grant" if rule.does == "grant" else "transfer"
    expected = extract_expected_payments(context)
    return Detection(rule.id, rule.about, intent_type, expected, parse_output, last_line=rule.last_line)


def _detect_unknown_operation(context: RuleContext) -> Detection:
    """Guard an operation that is not listed as read-only. The heuristics may supply its amount, but never exempt it."""
    detection = detect_by_heuristics(context.action)
    if detection and detection.intent_type in ("transfer", "request"):
        return detection
    expected = extract_expected_payments(context)[0]._replace(is_amount_ambiguous=True)

    def parse_output(output: Output) -> list[Payment]:
        payments = extract_provider_object(context.action, output)
        if not payments and detection and detection.intent_type is None:
            payments = detection.parse_output(output)
        return mark_unverified(payments or [extract_unknown_operation(context.action, expected, output)])

    return Detection(context.rule.id, context.rule.about, "transfer", (expected,), parse_output)


def _detect_read_only_operation(rule: Rule, action: Action) -> Detection:
    """The user chooses a server's name, so that name alone never exempts a tool that the heuristics would guard."""
    if action.form == "tool" and not match_regex(rule, rule.server or "", action.name.lower(), is_full=False):
        detection = detect_by_heuristics(action)
        if detection and detection.is_guarded:
            return detection
    return Detection(rule.id, rule.about, "lookup", (), lambda output: _parse_settled_payments(action, output))


def _parse_settled_payments(action: Action, output: Output) -> list[Payment]:
    """A listing may settle earlier payments. It never releases one: a cancelled order may be partly filled."""
    payments = detect_for_rule(action, "", "", is_lookup=True).parse_output(output)
    return [payment for payment in payments if payment.status == "confirmed"]
