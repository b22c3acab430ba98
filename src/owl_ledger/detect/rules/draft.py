"""Draft a rule file from one call, for its owner to review."""

import json
import re
from collections.abc import Iterator
from typing import Final

from owl_ledger.detect.action import Action
from owl_ledger.detect.parsing.amounts import parse_amount_literal
from owl_ledger.detect.parsing.envelope import Envelope
from owl_ledger.detect.parsing.fields import format_scalar, walk_objects
from owl_ledger.detect.parsing.http_requests import parse_request_arguments
from owl_ledger.detect.parsing.identifiers import split_alphanumeric, split_identifier
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.pipeline import detect_actions
from owl_ledger.detect.registry.assets import is_currency
from owl_ledger.detect.rules.compiler import compile_rule_file, encode_rule_file
from owl_ledger.detect.rules.examples import build_example_call, format_findings
from owl_ledger.detect.rules.schema import Example
from owl_ledger.detect.shell import get_command_line
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, encode_json
from owl_ledger.model.payment import Pattern

_AMOUNT_WORDS: Final = (
    "total", "amount", "charged", "billed", "debited", "paid", "spend", "cost", "price", "cents", "pence", "worth",
    "value", "sum",
)  # fmt: skip
_TEXT_AMOUNT: Final = r"[$€£]\d[\d,.]*\d|[$€£]\d"
_MINOR_WORDS: Final = ("cents", "minor", "subunits", "pence")
_PAYEE_WORDS: Final = ("payee", "recipient", "to", "destination", "merchant", "vendor", "shop", "seller", "supplier")
_ID_WORDS: Final = ("id", "reference", "ref", "confirmation", "receipt", "number")
_IGNORED_WORDS: Final = ("fee", "tax", "balance", "unit", "discount", "shipping", "count", "quantity")


def draft_rule_file(call: Call, result: Result | None) -> tuple[str, str]:
    """Return a provider name and the TOML of a rule for `call`, with `call` as its example."""
    actions = [detected.action for detected in detect_actions(call)]
    if not actions:
        raise InvalidInputError("Every command in this call only reads, builds or tests, so there is no rule to draft.")
    action = (parse_request_arguments(actions[0].fields) if actions[0].form == "tool" else None) or actions[-1]
    result_text = Envelope(result).to_text() if result else ""  # Selectors don't see a host's or MCP's envelope.
    fields = [*_list_scalars("call", [action.fields]), *_list_scalars("result", Output(result_text).trees)]
    provider, header, match_lines = _draft_match(action)
    amounts = [path for path in _find_paths(fields, _AMOUNT_WORDS) if parse_amount_literal(dict(fields)[path])]
    # The result has the final charge, and the call the amount to reserve.
    amounts = [next((path for path in amounts if path.startswith(root)), "") for root in ("result", "call")]
    if not amounts[0] and not any(path[0] == "r" for path in _find_paths(fields, _AMOUNT_WORDS)):
        amounts[0] = _draft_text_selector(result_text)
    currencies = [path for path, text in fields if len(text) <= 5 and is_currency(text)]
    lines = [
        *header,
        "",
        "[[rule]]",
        'id = "pay"',
        'about = "a payment"',
        *match_lines,
        '# Check the unit: an amount in cents ends with " in minor".',
        _format_key("amount", [_append_unit(path) for path in amounts if path]),
        *(() if amounts[1] else (_format_missing_amount(fields),)),
        _format_key("currency", currencies[:2]) + ("" if currencies else '  # Name it, such as ["USD"].'),
        _format_key("payee", _find_paths(fields, _PAYEE_WORDS)[:1]),
        _format_key("confirmation", [path for path in _find_paths(fields, _ID_WORDS) if path[0] == "r"][:1]),
        "# A result with no error is a payment.",
        'otherwise = "paid"',
    ]
    compiled = encode_rule_file(compile_rule_file(provider, "draft", "\n".join(lines).encode()))
    line = get_command_line(call)
    example = Example((), line, None if line else call.tool, encode_json(call.args), result_text, "pay")
    findings = format_findings(build_example_call(example), Result(result_text), [Pattern("", provider_rules=compiled)])
    call_keys = {"command": line} if line else {"tool": call.tool, "args": example.args}
    keys = call_keys | {"result": result_text, "rule": "pay", "finds": findings}
    return provider, "\n".join((*lines, "", "[[example]]", *(_format_key(*item) for item in keys.items()), ""))


def _draft_match(action: Action) -> tuple[str, list[str], list[str]]:
    """Return the provider name, the file's header lines, and the rule's matching lines."""
    header = []
    if action.form == "request":
        host = action.origin.partition(":")[0]
        name, keyword = max(host.split(".")[-3:-1] or [host], key=len), host
        segments = action.name.split("/")
        is_id = (len(part) > 3 and any(map(str.isdigit, part)) for part in segments)
        pattern = "/".join("[^/]+" if next(is_id) else _escape(part) for part in segments)
        header = [_format_key("domains", [host])]
    elif action.form == "command":
        subcommands = [word for word in action.operands[:2] if re.fullmatch("[a-z][a-z-]*", word)][:1]
        name, keyword, pattern = action.name, action.name, " ".join(map(_escape, (action.name, *subcommands)))
    else:
        name, keyword, pattern = (
            action.origin or action.name,
            " ".join(split_identifier(action.name)),
            _escape(action.name),
        )
    provider = "-".join(split_alphanumeric(name)) or "provider"
    header = [_format_key("name", provider), _format_key("keywords", [keyword]), *header]
    return provider, [*header, _format_key("service", [f"={provider}"])], [_format_key(action.form, pattern)]


def _draft_text_selector(result_text: str) -> str:
    """Return a selector for the only amount in the text that follows a word, or an empty string."""
    labels = re.findall(rf"([A-Za-z]+:? )(?:{_TEXT_AMOUNT})", result_text[:20_000])
    return f"text:{labels[0]}({_TEXT_AMOUNT})" if len(labels) == 1 else ""


def _format_missing_amount(fields: list[tuple[str, str]]) -> str:
    numbers = [path for path, text in fields if path.startswith("call") and parse_amount_literal(text)]
    listed = ", ".join(numbers[:10]) or "none"
    return f"# No argument is named as an amount, so a budget holds each call. Numbers: {listed}."


def _escape(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def _list_scalars(root: str, trees: list[Json]) -> Iterator[tuple[str, str]]:
    for path, node in walk_objects(trees)[:200]:
        for key, value in node.items():
            if (text := format_scalar(value)) and len(path) < 5 and all(map(str.isidentifier, (*path, key))):
                yield ".".join((root, *path, key)), text


def _find_paths(fields: list[tuple[str, str]], words: tuple[str, ...]) -> list[str]:
    """Return the paths whose last key has one of `words`, in the order of `words`."""
    paths = [path for path, _ in fields if set(split_alphanumeric(path)).isdisjoint(_IGNORED_WORDS)]
    return [path for word in words for path in paths if word in split_alphanumeric(path.rpartition(".")[2])]


def _append_unit(path: str) -> str:
    return (
        path
        if path.startswith("text:") or set(split_alphanumeric(path)).isdisjoint(_MINOR_WORDS)
        else f"{path} in minor"
    )


def _format_key(key: str, value: object) -> str:
    if isinstance(value, str) and value.isprintable() and "'" not in value and not set(value).isdisjoint('"\\'):
        return f"{key} = '{value}'"
    return f"{key} = {json.dumps(value, ensure_ascii=False)}".replace("\x7f", r"\u007f")
