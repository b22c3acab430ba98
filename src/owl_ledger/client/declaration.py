"""Payments that the owner's code declares, in place of detection."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from types import FunctionType
from typing import Any, Final, NamedTuple
lazy import inspect

from owl_ledger.detect.action import HEURISTIC_RULE_ID
from owl_ledger.model.call import Call, ExpectedPayment
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import parse_amount, parse_currency
from owl_ledger.model.payment import DECLARED_RULE_ID, Intent, Payment
from owl_ledger.model.redact import redact_text_prefix
from owl_ledger.store.payments import MAX_LEGS

type Declaration = bool | ExpectedPayment | Callable[..., ExpectedPayment | list[ExpectedPayment] | None]

_MAX_TEXT_CHARACTERS: Final = 200


class _Parameters(NamedTuple):
    names: set[str]
    required: set[str]
    has_var_positional: bool
    has_var_keyword: bool


def _inspect_parameters(declaration: Callable[..., object]) -> _Parameters:
    parameters = inspect.signature(declaration).parameters.values()
    return _Parameters(
        {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)},
        {p.name for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD},
        any(p.kind is p.VAR_POSITIONAL for p in parameters),
        any(p.kind is p.VAR_KEYWORD for p in parameters),
    )


# Only for plain functions: another callable may be unhashable.
_inspect_function_parameters: Final = lru_cache(maxsize=256)(_inspect_parameters)


def evaluate_declaration(
    declaration: Declaration, arguments: Mapping[str, Any], positional: tuple[Any, ...] = ()
) -> Any:
    """Return the value for `Call.pays`. A function receives the `arguments` that it names, or else `positional`."""
    if not callable(declaration):
        return declaration
    inspect_parameters = _inspect_function_parameters if type(declaration) is FunctionType else _inspect_parameters
    names, required, has_var_positional, has_var_keyword = inspect_parameters(declaration)
    if positional and not required <= names & arguments.keys():
        count = len(positional) if has_var_positional else len(required)
        payments = declaration(*positional[:count])
    elif has_var_keyword:
        payments = declaration(**arguments)
    else:
        payments = declaration(**{name: arguments[name] for name in names & arguments.keys()})
    return False if payments is None else payments


def parse_declaration(call: Call) -> Intent | None:
    """Return the payments that `call.pays` lists. Raise InvalidInputError if it is not a declaration."""
    if isinstance(call.pays, bool) or call.pays == []:
        return None
    declared = call.pays if type(call.pays) in (list, tuple) else [call.pays]
    if not 0 < len(declared) <= MAX_LEGS:
        raise InvalidInputError(f"pays must have between 1 and {MAX_LEGS:,} payments.")
    return Intent(DECLARED_RULE_ID, tuple(_parse_payment(payment, call.tool) for payment in declared))


def build_unpriced_intent(call: Call, detected: Intent | None) -> Intent:
    """A provider's rule still gives the price. A heuristic only adds caution: its payee, and no default price."""
    if detected is None:
        return Intent(DECLARED_RULE_ID, (Payment(service=call.tool[:100]),))
    if detected.rule != HEURISTIC_RULE_ID and detected.intent_type in ("transfer", "request"):
        return detected
    legs = (
        Payment(
            payee=leg.payee,
            service=leg.service or call.tool[:100],
            reference=leg.reference,
            other_references=leg.other_references,
            is_amount_ambiguous=leg.is_amount_ambiguous or leg.amount is not None,
        )
        for leg in detected.expected
    )
    return Intent(DECLARED_RULE_ID, tuple(legs))


def _parse_payment(value: object, tool: str) -> Payment:
    if isinstance(value, dict) and value.keys() <= set(ExpectedPayment._fields):
        value = ExpectedPayment(**value)
    if not isinstance(value, ExpectedPayment):
        raise InvalidInputError(
            f"pays of {tool!r} must be true, false, or an ExpectedPayment with only the fields "
            f"{', '.join(ExpectedPayment._fields)}."
        )
    currency, payee, reference = (_parse_text(value, name) for name in ("currency", "payee", "reference"))
    if value.amount is not None and currency is None:
        raise InvalidInputError(f"pays of {tool!r} has an amount but no currency.")
    return Payment(
        amount=None if value.amount is None else parse_amount(value.amount, "pays.amount"),
        currency=currency and parse_currency(currency),
        payee=payee,
        service=payee or tool[:100],
        reference=reference,
    )


def _parse_text(payment: ExpectedPayment, field_name: str) -> str | None:
    value = getattr(payment, field_name)
    if isinstance(value, bool | dict | list):
        raise InvalidInputError(f"pays.{field_name} must be a string.")
    return None if value is None else redact_text_prefix(str(value).strip(), _MAX_TEXT_CHARACTERS) or None
