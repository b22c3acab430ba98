"""Split a call into actions, and run the detectors on each: protocols, then rules, then heuristics."""

from collections.abc import Iterable, Sequence
from typing import Final

from owl_ledger.detect import fingerprint
from owl_ledger.detect.action import HEURISTIC_RULE_ID, Action, DetectedAction, Detection
from owl_ledger.detect.business_reference import find_business_reference, find_other_references
from owl_ledger.detect.duplicate_keys import build_script_keys, build_tool_keys, hash_arguments, hash_command
from owl_ledger.detect.live_mode import resolve_test_mode
from owl_ledger.detect.parsing.envelope import Envelope
from owl_ledger.detect.parsing.fields import normalize_keys, walk_objects
from owl_ledger.detect.parsing.http_requests import parse_request_arguments
from owl_ledger.detect.parsing.identifiers import split_tool_name
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.prefilter import COMMAND_ARGUMENTS, find_embedded_text
from owl_ledger.detect.rules.matcher import detect_by_rule
from owl_ledger.detect.rules.schema import READ_ONLY_RULE, UNKNOWN_RULE
from owl_ledger.detect.sanitization import sanitize_payment
from owl_ledger.detect.shell import get_command_line, parse_command_line, quote_word
from owl_ledger.detect.shell.command import Command
from owl_ledger.model.call import Call
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.payment import DECLARED_RULE_ID, CallAnalysis, DuplicateKeys, Intent, Pattern, Payment
from owl_ledger.model.redact import redact_json, redact_text
lazy from owl_ledger.detect.extraction import extract_payments
lazy from owl_ledger.detect.heuristics.declared import parse_declared_result
lazy from owl_ledger.detect.heuristics.detector import detect_by_heuristics
lazy from owl_ledger.detect.parsing.sdk_calls import is_sdk_payment, parse_sdk_calls
lazy from owl_ledger.detect.pattern_detector import detect_by_pattern
lazy from owl_ledger.detect.protocols.credentials import detect_signed_payment
lazy from owl_ledger.detect.protocols.wire import detect_wire_payment
lazy from owl_ledger.detect.shell.actions import (
    build_action,
    can_print_outcome,
    find_embedded_commands,
    fingerprint_paying_line,
    is_scheduled_script,
    parse_process_calls,
)
lazy from owl_ledger.detect.shell.invocation import is_interpreter
lazy from owl_ledger.detect.shell.lexer import split_command_line

_MAX_EMBEDDED_SEARCHES: Final = 50  # Commands of one line that are inspected as unknown wrappers.


def analyze_declared_call(call: Call, redacted: Json, intent: Intent) -> CallAnalysis | None:
    """Return None if the duplicate keys need the detectors: for a secret, a command, a request or an unknown price."""
    action = _build_tool_action(call)
    is_opaque = redacted != call.args or "meta" in action.fields or find_embedded_text(call)
    if is_opaque or not all(leg.amount for leg in intent.expected) or parse_request_arguments(action.fields):
        return None
    is_transfer = all(leg.payee or leg.reference for leg in intent.expected)
    keys = DuplicateKeys(similar=(hash_arguments(action.name, redacted, is_transfer=is_transfer),))
    digest = fingerprint.fingerprint_call(call.tool, redacted, is_shell=False)
    return CallAnalysis(redacted, digest, intent, keys)


def run_call_detectors(
    call: Call, redacted: Json, pattern: Pattern | None, rule_files: tuple[str, ...] = ()
) -> CallAnalysis:
    actions = detect_actions(call, rule_files)
    built_in = [detection for _, detection in _select_guarded(actions)]
    terms = " ".join(detection.signed_terms for detection in built_in if detection.signed_terms)
    line = get_command_line(call._replace(args=redacted))
    if built_in and line is None and not terms:
        terms = fingerprint.hash_redacted_identifiers(call.args, redacted)
    digest = fingerprint.fingerprint_call(call.tool, redacted, is_shell=line is not None, terms=terms)
    actions = apply_pattern(actions, pattern)
    keys = _build_keys(call, redacted, line, actions, terms)
    if built_in and line is not None:
        # A version without this detection stored the plain fingerprint.
        keys = keys._replace(legacy=(digest, *keys.legacy))
        digest = fingerprint_paying_line(call.tool, line, redacted, terms)
    return CallAnalysis(redacted, digest, _build_intent(_select_guarded(actions), call.tool), keys, actions)


def run_result_detectors(
    call: Call, envelope: Envelope, analysis: CallAnalysis, pattern: Pattern | None, rule_files: tuple[str, ...] = ()
) -> tuple[tuple[Payment, ...], tuple[Payment, ...]]:
    """Return the call's own payments, and the earlier payments that it looked up."""
    output, lookups = Output.from_envelope(envelope), list[Payment]()
    if analysis.intent and analysis.intent.rule == DECLARED_RULE_ID:
        payments = parse_declared_result(_build_tool_action(call), analysis.intent, output)
    elif call.pays is False:  # A receipt is still a record.
        payments, _ = extract_payments([DetectedAction(_build_tool_action(call), None)], output)
    else:
        actions = analysis.actions or apply_pattern(detect_actions(call, rule_files), pattern)
        payments, lookups = extract_payments(actions, output)
    own_payments = tuple(
        sanitize_payment(_drop_echoed_hash(payment, call, analysis), call.tool) for payment in payments
    )
    return own_payments, tuple(sanitize_payment(payment, None) for payment in lookups)


def _drop_echoed_hash(payment: Payment, call: Call, analysis: CallAnalysis) -> Payment:
    """A value from the arguments is not a new transaction's hash, and may be a private key."""
    expected_hashes = [leg.tx_hash for leg in analysis.intent.expected] if analysis.intent else []
    is_new = payment.tx_hash is None or payment.tx_hash in expected_hashes or payment.has_receipt
    is_echoed = not is_new and str(payment.tx_hash).removeprefix("0x") in str(call.args)
    return payment._replace(tx_hash=None) if is_echoed and payment.status in ("failed", "unknown") else payment


def _select_guarded(actions: Iterable[DetectedAction]) -> list[tuple[Action, Detection]]:
    return [(action, detection) for action, detection in actions if detection and detection.is_guarded]


def _build_intent(guarded: list[tuple[Action, Detection]], tool: str) -> Intent | None:
    guarded = [item for item in guarded if item[1].intent_type != "grant"] or guarded
    detections = [detection for _, detection in guarded]
    lead = min(detections, key=lambda detection: detection.intent_type != "transfer", default=None)
    if lead is None or lead.intent_type is None or lead.intent_type == "lookup":
        return None
    legs = (
        sanitize_payment(
            resolve_test_mode(leg, None, detection)._replace(
                repeat_count=action.repeat_count and action.repeat_count * action.max_attempts
            ),
            tool,
        )
        for action, detection in guarded
        for leg in detection.expected
    )
    return Intent(lead.rule, tuple(legs), lead.intent_type)


def _build_keys(
    call: Call, redacted: Json, line: str | None, actions: list[DetectedAction], terms: str
) -> DuplicateKeys:
    guarded = _select_guarded(actions)
    if line is None and not (guarded and guarded[0][0].command):
        if not guarded and not call.pays:
            return build_tool_keys(call.tool, redacted)
        is_transfer = any(_has_named_target(detection) for _, detection in guarded)
        name = split_tool_name(call.tool)[1]
        similar = [hash_arguments(name, redacted, terms, is_transfer=is_transfer)]
        if guarded and not terms and isinstance(redacted, dict):
            similar += _hash_target(name, redacted, guarded[0][1])
        return DuplicateKeys(similar=tuple(dict.fromkeys(similar)))
    scripts = [
        _redact_command(detected.action.command)
        for detected in actions
        if detected.action.command and not detected.has_rule and not detected.has_expected_payments
    ]
    script_keys = build_script_keys(scripts)
    if not guarded:
        return script_keys
    similar = [key for item in guarded for key in _hash_paying_action(*item)]
    return DuplicateKeys(script_keys.similar, tuple(dict.fromkeys(similar)))


def _hash_target(name: str, redacted: JsonObject, detection: Detection) -> list[str]:
    """Without an amount, text arguments name what a tool buys, and a retry may add switches or counts."""
    leg = detection.expected[0]
    texts = {key: value for key, value in redacted.items() if isinstance(value, str | dict | list)}
    if detection.intent_type == "request":
        return (
            [hash_arguments("request", {"url": leg.url})]
            if leg.url and texts.keys() == {"url"} and set(map(type, redacted.values())) <= {str, bool}
            else []
        )
    has_numeric_id = any(key.lower().endswith(("id", "number")) for key in redacted.keys() - texts.keys())
    is_unpriced = leg.amount is None and not leg.is_amount_ambiguous
    return [hash_arguments(name, texts)] if texts and is_unpriced and not has_numeric_id else []


def _hash_paying_action(action: Action, detection: Detection) -> list[str]:
    is_transfer, terms = _has_named_target(detection), detection.signed_terms
    if action.form != "command" or action.command is None:
        fields = redact_json({**action.fields, "unparsed_bodies": list(action.unparsed_bodies)})
        if action.form == "request":
            fields["request_line"] = redact_text(f"{action.origin} {action.name}")
        return [hash_arguments("" if action.form == "request" else action.name, fields, terms, is_transfer=is_transfer)]
    command = _redact_command(action.command)
    keys = [hash_command(command, terms, is_transfer=is_transfer, is_paying=is_paying) for is_paying in (False, True)]
    if detection.intent_type == "request" and (url := detection.expected[0].url):
        # The resource identifies a pay-per-request call, whatever the client and its flags.
        body = [
            action.fields[key]
            for key in ("d", "b", "data", "body", "json", "q", "query")
            if action.fields.get(key, "true") != "true"
        ]
        keys.append(hash_arguments("request", redact_json({"url": url, "body": body})))
    elif detection.rule != HEURISTIC_RULE_ID and any(map(_is_identifier, action.words)):
        # A provider's command is identified by its legs and identifier values, whatever its other flags.
        values = {word.rpartition("=")[2] for word in command.words[1:] if _is_identifier(word)}
        legs = [str((leg.amount, leg.payee and leg.payee.lower())) for leg in detection.expected]
        keys.append(hash_arguments(detection.rule, {"values": sorted(values), "legs": redact_json(legs)}))
    return keys


def _is_identifier(word: str) -> bool:
    return len(word) >= 6 and "://" not in word and any(map(str.isdigit, word))


def _has_named_target(detection: Detection) -> bool:
    return detection.intent_type == "transfer" and all(leg.payee or leg.reference for leg in detection.expected)


def _redact_command(command: Command) -> Command:
    line = " ".join(map(quote_word, command.words))
    redacted_line = redact_text(line)
    words = command.words
    if redacted_line != line:
        words = next(iter(split_command_line(redacted_line)), Command(words[:1], {})).words
    return command._replace(
        words=words, env=redact_json(command.env), stdin=command.stdin and redact_text(command.stdin)
    )


def detect_actions(call: Call, rule_files: tuple[str, ...] = ()) -> list[DetectedAction]:
    line = get_command_line(call)
    if line is not None:
        return _detect_command_actions(parse_command_line(line), rule_files)
    detected = _detect_tool_action(call, rule_files)
    if not detected.has_expected_payments and (embedded := find_embedded_text(call)):
        key, text = embedded
        commands = parse_command_line(text) if key in COMMAND_ARGUMENTS else parse_process_calls(text)
        if any(map(_is_explicit_payment, actions := _detect_command_actions(commands, rule_files))):
            return actions
        if key not in COMMAND_ARGUMENTS and (actions := _detect_sdk_calls(text, detected.action, rule_files)):
            return actions
    return [detected]


def _detect_sdk_calls(code: str, runner: Action, rule_files: tuple[str, ...]) -> list[DetectedAction]:
    """Return the paying calls in the `code` that `runner` executes."""
    actions = (_run_detectors(action, rule_files) for action in parse_sdk_calls(code, runner))
    return [
        item
        for item in actions
        if item.detection
        and item.detection.is_guarded
        and (item.has_rule or is_sdk_payment(item.action, item.detection))
    ]


def _detect_command_actions(commands: Sequence[Command], rule_files: tuple[str, ...]) -> list[DetectedAction]:
    actions: list[tuple[int, DetectedAction]] = []
    other_steps = []  # Indexes of commands that do not pay, but may print an error.
    for index, command in enumerate(commands):
        detected = _detect_command(command, rule_files)
        embedded = _detect_embedded_payments(command, detected, rule_files) if index < _MAX_EMBEDDED_SEARCHES else []
        actions += [(index, item) for item in embedded or filter(None, [detected])]
        if embedded or (can_print_outcome(command) and not (detected and detected.has_expected_payments)):
            other_steps.append(index)
    # A step before `&&` either succeeded or prevented the payment, so its error is not ambiguous.
    first_step, last_step = min(other_steps, default=len(commands)), max(other_steps, default=-1)
    return [
        DetectedAction(
            action._replace(has_other_steps=last_step >= index or (first_step < index and not action.needs_success)),
            detection,
        )
        for index, (action, detection) in actions
    ]


def _detect_command(command: Command, rule_files: tuple[str, ...]) -> DetectedAction | None:
    action = build_action(command)
    return _run_detectors(action._replace(command=command), rule_files) if action else None


def _detect_embedded_payments(
    command: Command, detected: DetectedAction | None, rule_files: tuple[str, ...]
) -> list[DetectedAction]:
    """Return the payments that `command` runs as an unknown wrapper, if they are more specific than `detected`."""
    is_paying = detected is not None and detected.has_expected_payments
    for commands in () if detected and detected.has_rule else find_embedded_commands(command):
        payments = [
            item
            for inner in commands
            if (item := _detect_command(inner, rule_files))
            and (_is_explicit_payment(item) or (is_scheduled_script(command, inner) and item.has_expected_payments))
        ]
        if payments and (not is_paying or payments[0].has_rule or payments[0].action.repeat_count is None):
            return payments
    if detected is None or is_paying or not is_interpreter(detected.action.name):
        return []
    code = "\n".join((*command.words[1:], command.stdin or ""))
    return _detect_sdk_calls(code, detected.action, rule_files)


def _is_explicit_payment(detected: DetectedAction) -> bool:
    """Text that may not be a command needs a rule and an argument, or a payment name with an amount and a payee."""
    action, detection = detected
    if detection is None or not detection.is_guarded or detection.needs_evidence:
        return False
    leg = detection.expected[0]
    has_argument = bool(leg.amount or leg.payee or leg.url) or any(word[-1:].isdigit() for word in action.words)
    is_script = action.form == "request" or "." in action.origin or "/" in action.origin
    return has_argument if detected.has_rule else is_script and bool(leg.payee and (leg.amount or leg.cap))


def apply_pattern(actions: list[DetectedAction], pattern: Pattern | None) -> list[DetectedAction]:
    if pattern is None or len(actions) != 1:
        return actions
    return [_add_references(actions[0].action, detect_by_pattern(pattern, *actions[0]))]


def _build_tool_action(call: Call) -> Action:
    args = normalize_keys(call.args)
    fields = args if isinstance(args, dict) else {"input": args}
    server, name = split_tool_name(call.tool)
    has_server_prefix = bool(server) and "__" not in call.tool
    return Action("tool", name, fields, server, has_server_prefix=has_server_prefix, tool_info=call.tool_info)


def _detect_tool_action(call: Call, rule_files: tuple[str, ...]) -> DetectedAction:
    """A fetch tool is detected as its request, unless the tool itself has the more specific detection."""
    tool = _run_detectors(_build_tool_action(call), rule_files)
    action = parse_request_arguments(tool.action.fields)
    if action is None or (tool.has_rule and tool.has_expected_payments):
        return tool
    request = _run_detectors(action, rule_files)
    if request.has_expected_payments:
        return request if request.has_rule or not tool.has_expected_payments else tool
    is_lookup = request.detection is not None and request.detection.intent_type == "lookup"
    return request if is_lookup and not tool.has_expected_payments else tool


def _run_detectors(action: Action, rule_files: tuple[str, ...]) -> DetectedAction:
    detection = detect_wire_payment(action) if action.form == "request" else None
    if detection and not any(leg.amount or leg.cap or leg.tx_hash for leg in detection.expected):
        # An unsigned or undecodable transaction may still have readable fields.
        inferred = detect_by_heuristics(action) if detection.intent_type == "transfer" else None
        is_priced = inferred is not None and any(leg.amount or leg.cap for leg in inferred.expected)
        by_rule = detect_by_rule(action, rule_files)
        is_specific = by_rule is not None and not by_rule.rule.endswith((f".{UNKNOWN_RULE}", f".{READ_ONLY_RULE}"))
        detection = by_rule if is_specific else inferred if is_priced else detection
    if detection is None and (action.headers or "meta" in action.fields):
        detection = detect_signed_payment(action)
    return _add_references(action, detection or detect_by_rule(action, rule_files) or detect_by_heuristics(action))


def _add_references(action: Action, detection: Detection | None) -> DetectedAction:
    """Set each leg's business reference, from the object that names its payee or else from the whole call."""
    if detection is None or detection.intent_type != "transfer":
        return DetectedAction(action, detection)
    nodes = [node for _, node in walk_objects([action.fields])]
    nodes.append({"operand": " ; ".join(action.operands), "path": action.name if action.form == "request" else ""})
    if len(detection.expected) == 1:
        leg_nodes = [nodes[:50]]
    else:
        by_value = {value: node for node in nodes for value in node.values() if isinstance(value, str)}
        leg_nodes = [[by_value.get(leg.payee or "", {}), nodes[0]] for leg in detection.expected]
    legs = tuple(map(_add_leg_references, detection.expected, leg_nodes, strict=True))
    return DetectedAction(action, detection if legs == detection.expected else detection._replace(expected=legs))


def _add_leg_references(leg: Payment, nodes: list[JsonObject]) -> Payment:
    reference = leg.reference or find_business_reference(nodes)
    return (
        leg._replace(reference=reference, other_references=find_other_references(nodes, reference))
        if reference
        else leg
    )
