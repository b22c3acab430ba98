"""The TOML form of the policy. docs/policy.md defines its keys. No I/O."""

import re
import tomllib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, Final, NamedTuple

import tomlkit

from owl_ledger.detect.registry.assets import SYMBOLS
from owl_ledger.ledger.patterns import MAX_PATTERNS, validate_pattern_fields
from owl_ledger.ledger.policy import parse_period, validate_budget, validate_limits
from owl_ledger.ledger.settings import LEDGER_SETTINGS, validate_settings
from owl_ledger.model.errors import ConfigurationError, InvalidInputError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import Money, format_decimal, parse_amount, parse_currency
from owl_ledger.model.payment import Pattern
from owl_ledger.model.policy import SCOPE_NAMES, Budget, Limits
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE, parse_duration

MAX_FILE_BYTES: Final = 1024 * 1024
PATTERN_KEYS: Final = ("tool_name_pattern", "description", "category", "amount_path", "payee_path", "currency")
_APPROVAL_KEY: Final = re.compile(r"[0-9a-f]{64}|url-[0-9a-f]{32}")
_TYPE_NAMES: Final = {str: "a quoted string", bool: "true or false", int: "an integer", list: "a list", dict: "a table"}

type KeyPath = tuple[str | int, ...]
type Parser = Callable[[Any], Any]


class PolicyDocument(NamedTuple):
    settings: JsonObject  # Only the settings that the file names.
    limits: Limits
    budgets: list[Budget]
    patterns: list[Pattern]
    recurring_approvals: list[JsonObject]  # As `ledger.approvals.list_recurring_approvals` returns them.


def parse_policy(text: str) -> PolicyDocument:
    """Raise InvalidInputError with the line number of the first invalid key or value."""
    if len(text) > MAX_FILE_BYTES:
        raise InvalidInputError(f"The policy is larger than the limit of {MAX_FILE_BYTES >> 20} MiB.")
    try:
        data = tomllib.loads(text, parse_float=Decimal)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"The policy is not valid TOML: {error}.") from None
    return _PolicyParser(text).parse_document(data)


def _require_type[T](expected_type: type[T], value: Any) -> T:
    if type(value) is not expected_type:
        raise InvalidInputError(f"It must be {_TYPE_NAMES[expected_type]}.")
    return value


def _parse_string(value: Any) -> str:
    return _require_type(str, value)


def _parse_boolean(value: Any) -> bool:
    return _require_type(bool, value)


def _parse_names(value: Any) -> tuple[str, ...]:
    if not all(type(name) is str and name.strip() for name in _require_type(list, value)):
        raise InvalidInputError("It must be a list of quoted, non-empty strings.")
    return tuple(dict.fromkeys(value))


def _parse_approval_key(value: Any) -> str:
    if not _APPROVAL_KEY.fullmatch(_parse_string(value)):
        raise InvalidInputError("It must come from `owl policy export`, after `owl approve ID --every`.")
    return str(value)


def _find_line(text: str, path: KeyPath) -> int:
    """Return the line that defines `path`. tomllib reports no positions, so search for the shortest prefix with it."""
    lines = text.split("\n")

    def has_path(line_count: int) -> bool:
        # A prefix that ends inside a multi-line value is extended to the value's end.
        for end in range(line_count, len(lines) + 1):
            if end == line_count or re.search(r"[]}]|\"\"\"|'''", lines[end - 1]):
                try:
                    value: Any = tomllib.loads("\n".join(lines[:end]) + "\n")
                    for key in path:
                        value = value[key]
                except LookupError:
                    return False
                except tomllib.TOMLDecodeError:
                    continue
                break
        return True

    return bisect_left(range(1, len(lines)), True, key=has_path) + 1


class _PolicyParser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._declared_currencies: set[str] = set()

    @contextmanager
    def _locate_errors(self, *path: str | int) -> Iterator[None]:
        try:
            yield
        except (InvalidInputError, ConfigurationError) as error:
            key = ".".join(key for key in path if isinstance(key, str))
            raise InvalidInputError(f"Line {_find_line(self._text, path)}, {key[:80]}: {error}") from None

    def _parse_table(self, path: KeyPath, table: Any, parsers: Mapping[str, Parser], *required: str) -> JsonObject:
        with self._locate_errors(*path):
            _require_type(dict, table)
        values = {}
        for key, value in table.items():
            with self._locate_errors(*path, key):
                if key not in parsers:
                    raise InvalidInputError(f"Unknown key. The keys here are {', '.join(parsers)}.")
                values[key] = parsers[key](value)
        with self._locate_errors(*path):
            if missing := [key for key in required if key not in values]:
                raise InvalidInputError(f"It needs the key {missing[0]}.")
        return values

    def _parse_currency(self, value: Any) -> str:
        code = parse_currency(_parse_string(value))
        if code not in SYMBOLS and code not in self._declared_currencies:
            raise InvalidInputError(
                f'Unknown currency {code}. If it is correct, start the file with currencies = ["{code}"].'
            )
        return code

    def _parse_money(self, value: Any) -> Money:
        if type(value) is not str or len(value.split()) != 2:
            raise InvalidInputError('It must be an amount and its currency in quotes, such as "20 USD".')
        amount, currency = value.split()
        return Money(parse_amount(amount), self._parse_currency(currency))

    def _parse_amounts(self, value: Any) -> tuple[Money, ...]:
        amounts = tuple(map(self._parse_money, _require_type(list, value)))
        if len({money.currency for money in amounts}) < len(amounts):
            raise InvalidInputError("It has two amounts in one currency.")
        return amounts

    def _parse_rates(self, value: Any) -> tuple[Money, ...]:
        rates = _require_type(dict, value).items()
        return tuple(Money(parse_amount(rate, "The rate"), self._parse_currency(code)) for code, rate in rates)

    def parse_document(self, data: JsonObject) -> PolicyDocument:
        def require_tables(value: Any) -> Any:
            if type(value) is not list:
                raise InvalidInputError("Write its heading in double brackets, as in [[budget]].")
            return value

        sections: dict[str, Parser] = {
            "currencies": lambda codes: self._declared_currencies.update(map(parse_currency, _parse_names(codes))),
            **dict.fromkeys(("settings", "limits"), lambda table: table),
            **dict.fromkeys(("budget", "pattern", "recurring_approval"), require_tables),
        }
        self._parse_table((), data, sections)
        setting_parsers = {name: self._build_setting_parser(name) for name in LEDGER_SETTINGS}
        return PolicyDocument(
            self._parse_table(("settings",), data.get("settings", {}), setting_parsers),
            self._parse_limits(data.get("limits", {})),
            self._parse_array(data, "budget", self._parse_budget, lambda budget: budget.id),
            self._parse_array(data, "pattern", self._parse_pattern, lambda pattern: pattern.tool_name_pattern),
            self._parse_array(data, "recurring_approval", self._parse_approval, repr),
        )

    @staticmethod
    def _build_setting_parser(name: str) -> Parser:
        return lambda value: validate_settings({name: value}, "Invalid value") and value

    def _parse_array[T](
        self, data: JsonObject, name: str, parse_item: Callable[[KeyPath, Any], T], get_id: Callable[[T], str]
    ) -> list[T]:
        items: dict[str, T] = {}
        for index, table in enumerate(data.get(name, ())):
            item = parse_item((name, index), table)
            with self._locate_errors(name, index):
                if get_id(item) in items:
                    raise InvalidInputError(f"It repeats an earlier {name}: {get_id(item)[:200]}.")
                if name == "pattern" and index == MAX_PATTERNS:
                    raise InvalidInputError(f"The limit is {MAX_PATTERNS} patterns. Join some with |.")
            items[get_id(item)] = item
        return list(items.values())

    def _parse_limits(self, table: Any) -> Limits:
        parsers: dict[str, Parser] = {
            "ask_above": self._parse_amounts,
            "ask_new_payee": _parse_boolean,
            "allowed_payees": _parse_names,
            "refused_payees": _parse_names,
            "per_minute": lambda value: validate_limits(Limits(per_minute=_require_type(int, value))).per_minute,
        }
        return Limits(**self._parse_table(("limits",), table, parsers))

    def _parse_budget(self, path: KeyPath, table: Any) -> Budget:
        parsers: dict[str, Parser] = {
            "limit": self._parse_money,
            "per": lambda value: parse_period(_parse_string(value)),
            **dict.fromkeys(SCOPE_NAMES, _parse_string),
            "rates": self._parse_rates,
            "assume": parse_amount,
            "swaps": _parse_boolean,
            "stablecoins": _parse_boolean,
        }
        values = self._parse_table(path, table, parsers, "limit", "per")
        with self._locate_errors(*path):
            return validate_budget(Budget(**values))

    def _parse_pattern(self, path: KeyPath, table: Any) -> Pattern:
        parsers: dict[str, Parser] = dict.fromkeys(PATTERN_KEYS, _parse_string)
        parsers["currency"] = lambda value: value if "." in _parse_string(value) else self._parse_currency(value)
        values = self._parse_table(path, table, parsers, "tool_name_pattern")
        with self._locate_errors(*path):
            return validate_pattern_fields(Pattern(**values))

    def _parse_approval(self, path: KeyPath, table: Any) -> JsonObject:
        parsers: dict[str, Parser] = {
            "description": _parse_string,
            "key": _parse_approval_key,
            "token": _parse_string,
            "every": lambda value: parse_duration(_parse_string(value)),
            "max_amounts": self._parse_amounts,
            "unbounded": _parse_boolean,
        }
        values = self._parse_table(path, table, parsers, "key", "every")
        return {
            "token": values.get("token", ""),
            "key": values["key"],
            "every_seconds": values["every"],
            "max_amounts": {money.currency: format_decimal(money.value) for money in values.get("max_amounts", ())},
            "unbounded": values.get("unbounded", False),
            "description": values.get("description", ""),
        }


def _drop_empty_values(table: JsonObject) -> JsonObject:
    return {key: value for key, value in table.items() if value}


def _encode_budget(budget: Budget) -> JsonObject:
    values = {"limit": str(budget.limit), "per": budget.per, **budget.scope_names}
    values |= {key: budget.to_json()[key] for key in ("rates", "assume")}
    flags = {"swaps": budget.swaps, "stablecoins": budget.stablecoins or budget.limit.currency != "USD"}
    return _drop_empty_values(values) | {key: False for key, is_set in flags.items() if not is_set}


def _encode_approval(approval: JsonObject) -> JsonObject:
    seconds = approval["every_seconds"]
    units = (("d", DAY), ("h", HOUR), ("m", MINUTE), ("s", 1))
    values = {key: approval[key] for key in ("description", "key", "token", "unbounded")}
    values["every"] = next(f"{seconds // size}{unit}" for unit, size in units if seconds % size == 0)
    values["max_amounts"] = [f"{value} {currency}" for currency, value in approval["max_amounts"].items()]
    return _drop_empty_values(values)


def _encode_sections(document: PolicyDocument) -> JsonObject:
    limits = document.limits.to_json() | {"ask_above": list(map(str, document.limits.ask_above))}
    return {
        "settings": document.settings,
        "limits": _drop_empty_values(limits),
        "budget": list(map(_encode_budget, document.budgets)),
        "pattern": [_drop_empty_values(dict(zip(PATTERN_KEYS, item, strict=False))) for item in document.patterns],
        "recurring_approval": list(map(_encode_approval, document.recurring_approvals)),
    }


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(_format_pairs(value)) + " }"
    return str(tomlkit.item(list(value) if isinstance(value, tuple) else value).as_string())


def _format_pairs(table: JsonObject) -> list[str]:
    return [f"{tomlkit.key(key).as_string()} = {_format_value(value)}" for key, value in table.items()]


def format_policy(document: PolicyDocument) -> str:
    currencies = {money.currency for budget in document.budgets for money in (budget.limit, *budget.rates)}
    currencies.update(money.currency for money in document.limits.ask_above)
    currencies.update(item.currency for item in document.patterns if item.currency and "." not in item.currency)
    currencies.update(code for approval in document.recurring_approvals for code in approval["max_amounts"])
    blocks = [_format_pairs(_drop_empty_values({"currencies": sorted(currencies.difference(SYMBOLS))}))]
    for name, section in _encode_sections(document).items():
        if isinstance(section, dict):
            blocks.append([f"[{name}]", *_format_pairs(section)])
        else:
            blocks += [[f"[[{name}]]", *_format_pairs(table)] for table in section]
    return "\n\n".join("\n".join(lines) for lines in blocks if lines) + "\n"


def _list_rules(document: PolicyDocument) -> Iterator[tuple[str, str]]:
    """Yield each rule's section and a one-line description. Each item of a list is a rule of its own."""
    for name, section in _encode_sections(document).items():
        if isinstance(section, list):
            yield from ((name, f"{name}: {', '.join(_format_pairs(table))}") for table in section)
            continue
        for key, value in section.items():
            items = value if isinstance(value, list | tuple) else [value]
            yield from ((name, f"{name}.{key}: {_format_value(item)}") for item in items)


def diff_policies(old: PolicyDocument, new: PolicyDocument) -> list[str]:
    """Return the removed (`-`) and added (`+`) rules, section by section."""
    old_rules, new_rules = dict.fromkeys(_list_rules(old)), dict.fromkeys(_list_rules(new))
    changes = [(section, f"- {rule}") for section, rule in old_rules if (section, rule) not in new_rules]
    changes += [(section, f"+ {rule}") for section, rule in new_rules if (section, rule) not in old_rules]
    # The first matching pattern wins, so their order is part of the policy.
    old_order, new_order = ([item.tool_name_pattern for item in document.patterns] for document in (old, new))
    if [name for name in old_order if name in new_order] != [name for name in new_order if name in old_order]:
        changes.append(("pattern", "~ pattern: the order changes"))
    return [line for _, line in sorted(changes, key=lambda change: change[0])]
