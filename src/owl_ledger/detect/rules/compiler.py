"""Validate a rule file's TOML and compile it to the JSON that the loader reads."""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, Final, NamedTuple, NoReturn, get_type_hints

import msgspec

from owl_ledger.detect.parsing.amounts import UNITS
from owl_ledger.detect.parsing.identifiers import split_alphanumeric, to_snake_case
from owl_ledger.detect.patterns import validate_pattern
from owl_ledger.detect.registry.chains import CHAINS
from owl_ledger.detect.rules.endpoints import list_endpoints, list_signatures
from owl_ledger.detect.rules.schema import (
    READ_ONLY_RULE,
    UNKNOWN_RULE,
    Example,
    FileHeader,
    ReadOnlyOperations,
    Rule,
    RuleFile,
)
from owl_ledger.detect.rules.selectors import CALL_ROOTS, RESULT_ROOTS, match_regex, split_amount_selector
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import FIAT_DECIMALS, to_decimal

MAX_FILE_BYTES: Final = 256 << 10
_READ_VERBS: Final = "(?:get|list|ls|search|retrieve|show|view|status|info|inspect|history|balances?|describe|check)"
_RULE_TYPES: Final = {
    key: hint for key, hint in get_type_hints(Rule).items() if key not in ("path_words", "endpoints", "is_user_rule")
}
_REGEX_KEYS: Final = ("tool", "command", "request", "server", "sandbox", "last_line", "program")
_CONDITION_KEYS: Final = ("when", "unless", "test", "client", "any_host")
_AMOUNT_KEYS: Final = ("amount", "cap", "quantity")
_SELECTOR_KEYS: Final = (
    "service", "currency", "side", "pair", "transaction", "chain", "payee", "url", "hash", "confirmation", "key",
    "receipt_url",
)  # fmt: skip
_FIXED_PATHS: Final = {
    "invoice": ("amount", "payment_hash", "test"),
    "calldata": ("payee", "units"),
    "log": ("payee", "units", "token"),
    "found": ("hash", "payment_hash"),
    **dict.fromkeys(("flags", "unread", "origin", "text", "exit", "http"), ("",)),
}
_FIAT_CATEGORIES: Final = ("banks", "processors")
_GENERIC_PATH_WORDS: Final = ("api", "v", "v1", "v2", "v3", "get", "post", "put", "patch", "delete")


class _Table(NamedTuple):
    """A TOML table and its position, for error messages."""

    path: str
    lines: list[str]
    start: int
    values: dict[str, Any]

    def raise_error(self, key: str | None, message: str) -> NoReturn:
        key_lines = (
            index
            for index in range(self.start, len(self.lines))
            if key and re.match(rf"""\s*\[*["']?{re.escape(key)}["']?\s*[=.\]]""", self.lines[index])
        )
        raise InvalidInputError(f"{self.path}:{next(key_lines, self.start) + 1}: {message}")

    def convert_values(self, types: dict[str, Any], required: Sequence[str]) -> dict[str, Any]:
        converted = {}
        for key, value in self.values.items():
            if key not in types:
                self.raise_error(key, f"Unknown key {key!r}.{_format_suggestion(key, list(types))}")
            is_shorthand = isinstance(value, str) and types[key] == tuple[str, ...]
            try:
                converted[key] = msgspec.convert([value] if is_shorthand else value, types[key])
            except msgspec.ValidationError as error:
                self.raise_error(key, f"Invalid value of {key!r}: {str(error).replace('`$', f'`{key}')}.")
            try:
                _validate_value(key, converted[key])
            except InvalidInputError as error:
                self.raise_error(key, f"Invalid value of {key!r}: {error}")
        if missing := [key for key in required if converted.get(key) in (None, "") or converted.get(key) == ()]:
            self.raise_error(None, f"Missing key {missing[0]!r}.")
        return converted

    def list_tables(self, name: str) -> Iterator[_Table]:
        tables = self.values.get(name, [])
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            self.raise_error(name, f"Write each {name} as a [[{name}]] table.")
        starts = [index for index, line in enumerate(self.lines) if re.match(rf"\s*\[\[\s*{name}\s*\]\]", line)]
        for index, values in enumerate(tables):
            yield self._replace(start=starts[index] if index < len(starts) else 0, values=values)


def compile_rule_file(provider: str, path: str, data: bytes) -> RuleFile:
    """Raise InvalidInputError, with `path` and a line number, if `data` is not a valid rule file."""
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInputError(f"{path}:1: The file is larger than the limit of {MAX_FILE_BYTES >> 10} KiB.")
    try:
        text = data.decode("utf-8-sig")
        root = _Table(path, text.split("\n"), 0, tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path}:{error.lineno}: Invalid TOML: {error.msg}.") from None
    except (UnicodeDecodeError, RecursionError) as error:
        raise InvalidInputError(f"{path}:1: Invalid TOML: {error}.") from None
    top = {key: value for key, value in root.values.items() if key not in ("rule", "example", "read_only")}
    shared_types = {key: hint for key, hint in _RULE_TYPES.items() if key not in ("id", "about")}
    shared = root._replace(values=top).convert_values(get_type_hints(FileHeader) | shared_types, ("name", "keywords"))
    header = FileHeader(**{key: shared.pop(key) for key in FileHeader._fields if key in shared})
    rules: list[Rule] = []
    for table in root.list_tables("rule"):
        rule = _compile_rule(provider, table, shared)
        if any(rule.id == earlier.id for earlier in rules):
            table.raise_error("id", f"Duplicate rule id {table.values['id']!r}.")
        rules.append(rule)
    rules += _compile_read_only(provider, root, shared)
    if not rules:
        root.raise_error(None, "The file has no [[rule]] table.")
    return RuleFile(provider, header, tuple(rules), tuple(map(_compile_example, root.list_tables("example"))))


def _compile_rule(provider: str, table: _Table, shared: dict[str, Any]) -> Rule:
    own = table.convert_values(_RULE_TYPES, ("id",))
    outcomes = own.get("outcomes", ()) + shared.get("outcomes", ())
    rule = Rule(**{"about": own["id"], **shared, **own, "id": f"{provider}.{own['id']}", "outcomes": outcomes})
    if own["id"] in (READ_ONLY_RULE, UNKNOWN_RULE) or rule.does == "unknown":
        table.raise_error("id", f"{READ_ONLY_RULE!r} and {UNKNOWN_RULE!r} are reserved for the [read_only] table.")
    if not (rule.tool or rule.command or rule.request or rule.shape):
        table.raise_error(None, "A rule needs one of the keys 'tool', 'command' and 'request'.")
    if rule.does == "nothing" and not rule.when:
        _reject_catch_all(table, rule)
    words = _list_literal_words(rule.request) if rule.request and rule.any_host else ()
    has_endpoints = rule.request and rule.does in ("pay", "swap", "trade", "nothing")
    return rule._replace(path_words=words, endpoints=list_endpoints(rule.request or "") if has_endpoints else ())


def _compile_read_only(provider: str, root: _Table, shared: dict[str, Any]) -> list[Rule]:
    """Return a rule for the listed operations, and one that guards every other operation."""
    if "read_only" not in root.values:
        return []
    if not isinstance(root.values["read_only"], dict):
        root.raise_error("read_only", "Write read_only as a [read_only] table.")
    start = next((index for index, line in enumerate(root.lines) if re.match(r"\s*\[?read_only\b", line)), 0)
    table = root._replace(start=start, values=root.values["read_only"])
    listed = ReadOnlyOperations(**table.convert_values(get_type_hints(ReadOnlyOperations), ()))
    for key, scope_key in (("command", "program"), ("tool", "server")):
        if (key in table.values) != (scope_key in table.values):
            table.raise_error(None, f"[read_only] needs both {key!r} and {scope_key!r}, or neither.")
    if listed.request and not shared.get("domains"):
        table.raise_error("request", "A read-only request needs the key 'domains' at the top of the file.")
    keys = ("domains", "client", "switches", "operation", "service", "sandbox", "dry_run")
    common: dict[str, Any] = {key: shared[key] for key in keys if key in shared} | {"server": listed.server}
    read_only = Rule(
        f"{provider}.{READ_ONLY_RULE}",
        "the operation is listed as read-only",
        "nothing",
        tool=listed.tool and listed.tool.replace("{read}", _READ_VERBS),
        command=listed.command and f"(?:{listed.program}) (?:help|{listed.command})".replace("{read}", _READ_VERBS),
        request=listed.request,
        **common,
    )
    _reject_catch_all(table, read_only, listed.program)
    unknown = Rule(
        f"{provider}.{UNKNOWN_RULE}",
        "the operation is not listed as read-only, so it may pay",
        "unknown",
        tool=listed.tool and ".+",
        # A first operand that is a file name or a URL is no subcommand: another program may have the same name.
        command=listed.command and rf"(?:{listed.program}) (?:[A-Za-z][\w:-]*|\$\S+)",
        request=listed.request and "(?:POST|PUT|PATCH) .*",
        **common,
    )
    return [read_only, unknown]


def _reject_catch_all(table: _Table, rule: Rule, program: str | None = None) -> None:
    """A rule that exempts an arbitrary operation would also exempt a paying one that a later version adds."""
    programs = re.findall(r"[\w-]+", program or rule.command or "")[: None if program else 1]
    probes = {
        "tool": ["unlisted", "unlisted_operation"],
        "command": [f"{name} unlisted" for name in programs],
        "request": ["POST /unlisted"],
    }
    for key, subjects in probes.items():
        pattern = getattr(rule, key)
        pattern = pattern and (f"(?:{pattern})(?: .*)?" if key == "command" else pattern)
        if pattern and any(match_regex(rule._replace(is_user_rule=True), pattern, subject) for subject in subjects):
            table.raise_error(key, f"{key!r} exempts every operation. List only those that move no money.")


def _compile_example(table: _Table) -> Example:
    values = dict(table.values)
    if isinstance(values.get("args"), dict):
        values["args"] = json.dumps(values["args"], default=str)
    # An example's `tool` and `command` are literals, not patterns.
    call = {key: values.pop(key) for key in ("tool", "command") if isinstance(values.get(key), str)}
    fields = table._replace(values=values).convert_values(get_type_hints(Example), ())
    if len(call) != 1 or "finds" not in fields:
        table.raise_error(None, "An example needs 'finds', and either 'tool' or 'command'.")
    return Example(**fields, **call)


def _validate_value(key: str, value: Any) -> None:
    if key in _REGEX_KEYS:
        validate_pattern(value)
    elif key in _SELECTOR_KEYS:
        for selector in value:
            _validate_selector(selector, is_constant=_is_constant(key, selector))
    elif key == "legs":
        _validate_selector(value)
    elif key in _AMOUNT_KEYS:
        for terms, _, unit in map(split_amount_selector, value):
            if unit not in ("major", "minor", "atomic", *UNITS, *FIAT_DECIMALS):
                raise InvalidInputError(
                    f"Unknown unit {unit!r}. Use major, minor, atomic, or a unit such as wei or sat."
                )
            for term in terms:
                _validate_selector(term, is_constant=to_decimal(term) is not None)
    elif key in (*_CONDITION_KEYS, "outcomes", "shape") and not isinstance(value, bool):
        for *_, selector, pattern in [value] if key == "shape" else value:
            _validate_selector(selector)
            if pattern:
                validate_pattern(pattern)
    elif key == "keywords" and not all(map(split_alphanumeric, value)):
        raise InvalidInputError("A keyword needs a letter or a digit.")
    elif key == "domains" and not all(re.fullmatch(r"[a-z0-9.-]+", domain) for domain in value):
        raise InvalidInputError("A domain is a lower-case host name without scheme or port, such as example.com.")


def _is_constant(key: str, text: str) -> bool:
    """Whether `text` is a constant that cannot be a misspelt selector."""
    if key == "currency":
        return text == "native" or (text.isalnum() and text.isupper())
    if key == "service":
        return text[:1].isupper()
    return (key == "chain" and text in CHAINS) or (key == "side" and text in ("buy", "sell"))


def _validate_selector(selector: str, *, is_constant: bool = False) -> None:
    if selector.startswith("text:"):
        validate_pattern(selector[5:])
        return
    if is_constant or selector.startswith("="):
        return
    root, _, path = selector.partition(".")
    if root not in (roots := (*CALL_ROOTS, *RESULT_ROOTS)):
        suggestion = _format_suggestion(root, roots)
        raise InvalidInputError(f"{selector!r} is not a selector.{suggestion} A constant is written '={selector}'.")
    if path not in _FIXED_PATHS.get(root, (path,)):
        raise InvalidInputError(f"{root!r} has no field {path!r}.{_format_suggestion(path, _FIXED_PATHS[root])}")
    for key in re.sub(r"\[[^]]*\]", "", path).split(".") if path else ():
        if key != "**" and (not key or key != to_snake_case(key)):
            raise InvalidInputError(f"Keys in {selector!r} must be in snake case: {to_snake_case(key)!r}.")


def _format_suggestion(word: str, candidates: Sequence[str]) -> str:
    return "".join(f" Did you mean {match!r}?" for match in get_close_matches(word, candidates, 1))


def _list_literal_words(pattern: str) -> tuple[str, ...]:
    """Return the words of a request pattern. A word with an optional last letter is listed in both forms."""
    literal = re.sub(r"\(\?P<\w+>|\\.|\[[^]]*\]|\{[^}]*\}", " ", pattern)
    words = {*split_alphanumeric(literal), *re.findall(r"([a-z]+)[a-z]\?", literal)}
    return tuple(sorted(words.difference(_GENERIC_PATH_WORDS)))


def encode_rule_file(rule_file: RuleFile) -> str:
    defaults = Rule._field_defaults
    rules = [
        {key: value for key, value in rule._asdict().items() if key not in defaults or value != defaults[key]}
        for rule in rule_file.rules
    ]
    return json.dumps({"keywords": rule_file.header.keywords, "rules": rules}, separators=(",", ":"))


def _summarize_units(rules: Sequence[Rule]) -> tuple[str | None, str | None]:
    """Return the unit of the amounts in a provider's calls, and its currency if it has only one."""
    paying = [rule for rule in rules if rule.does == "pay"]
    units = {
        split_amount_selector(entry)[2]
        for rule in paying
        for entry in rule.amount
        if entry.startswith(("call.", "leg.")) and "cents" not in entry
    }
    currencies = {rule.currency[-1] if rule.currency else "" for rule in paying}
    currency = currencies.pop() if len(currencies) == 1 else ""
    return "minor" if "minor" in units else "major" if units else None, currency if currency in FIAT_DECIMALS else None


def build_index(rule_files: Sequence[RuleFile]) -> str:
    """Return the text of `parsed.jsonl`."""
    keywords: dict[str, list[list[str]]] = {}
    catalog: dict[str, dict[str, Any]] = {
        key: {} for key in ("offsets", "markers", "path_words", "endpoints", "names", "units")
    }
    body = ""
    for rule_file in sorted(rule_files, key=lambda rule_file: (-rule_file.header.priority, rule_file.provider)):
        provider = rule_file.provider
        for first, *rest in map(split_alphanumeric, rule_file.header.keywords):
            keywords.setdefault(first, []).append([provider, *rest])
        for word in sorted({word for rule in rule_file.rules for word in rule.path_words}):
            catalog["path_words"].setdefault(word, []).append(provider)
        signed = filter(list_signatures, rule_file.rules)
        for first, *rest in sorted({tuple(last.split()) for rule in signed for last, _ in rule.endpoints}):
            catalog["endpoints"].setdefault(first, []).append([provider, *rest])
        catalog["names"] |= dict.fromkeys((provider.partition("-")[0], provider.replace("-", "")), provider)
        if rule_file.header.category in _FIAT_CATEGORIES:
            catalog["units"][provider.replace("-", "")] = _summarize_units(rule_file.rules)
        if rule_file.header.markers:
            catalog["markers"][provider] = rule_file.header.markers
        catalog["offsets"][provider] = len(body)
        body += encode_rule_file(rule_file) + "\n"
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (keywords, catalog)) + body
