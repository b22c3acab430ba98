"""Wrap a Python function in `before` and `after`."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from decimal import Decimal
from functools import wraps
from types import CoroutineType
from typing import Any, Final

from owl_ledger.client.guarded_call import GuardedCall, SessionSource, assign_session
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.model.call import Call
lazy from owl_ledger.client.declaration import Declaration, evaluate_declaration

type ArgumentBinder[T] = Callable[[tuple[Any, ...], dict[str, Any]], T]
type LegSummaries = list[tuple[str | None, Decimal | None]]

_PAYEE_ATTRIBUTES: Final = ("to", "payee", "recipient")
_PAYMENT_ATTRIBUTES: Final = (*_PAYEE_ATTRIBUTES, "id", "number", "reference", "amount", "total", "currency")

_enclosing_call: ContextVar[_DecoratedCall | None] = ContextVar("enclosing_call", default=None)


class _DecoratedCall:
    """One invocation. A nested call for the same payment takes over its reservation, and records the outcome."""

    def __init__(self, guarded_call: GuardedCall, legs: LegSummaries) -> None:
        self._guarded_call: GuardedCall | None = guarded_call
        self._legs = legs

    def transfer_reservation(self, legs: LegSummaries) -> GuardedCall | None:
        if legs != self._legs:
            return None
        guarded_call, self._guarded_call = self._guarded_call, None
        return guarded_call

    def __enter__(self) -> None:
        self._reset_token = _enclosing_call.set(self) if self._legs else None

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._reset_token:
            _enclosing_call.reset(self._reset_token)
        if error is not None and (guarded_call := self.transfer_reservation(self._legs)):
            guarded_call.record_error(error)  # A cancelled call may also have paid.

    def record_result(self, value: object) -> None:
        if guarded_call := self.transfer_reservation(self._legs):
            guarded_call.record_result(value)


def wrap_function(
    client: LedgerClient, function: Callable[..., Any], template: Call, session: SessionSource, pays: Declaration | None
) -> Callable[..., Any]:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{template.tool} is a generator, which has no single result to record. Guard what it calls.")
    signature = inspect.signature(function)
    bind_arguments, bind_all_arguments = _create_argument_binder(signature), _create_complete_binder(signature)
    template = assign_session(template._replace(pays=pays), "" if callable(session) else session)
    other_fields: tuple[Any, ...] = template[2:]  # Construction is three times as fast as `_replace`.

    def start_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _DecoratedCall:
        call = Call(template.tool, bind_arguments(args, kwargs), *other_fields)
        if callable(pays):
            call = call._replace(pays=evaluate_declaration(pays, *bind_all_arguments(args, kwargs)))
        call, analysis = client.analyze_call(assign_session(call, session) if callable(session) else call)
        if analysis.intent is None:
            return _DecoratedCall(GuardedCall(client, call, analysis), [])
        legs: LegSummaries = [(leg.payee, leg.amount) for leg in analysis.intent.expected if leg.amount]
        enclosing_call = _enclosing_call.get() if legs else None
        transferred_call = enclosing_call and enclosing_call.transfer_reservation(legs)
        return _DecoratedCall(transferred_call or GuardedCall(client, call, analysis), legs)

    async def await_result(call: _DecoratedCall, create_awaitable: Callable[[], Any]) -> Any:
        with call:
            value = await create_awaitable()
        call.record_result(value)
        return value

    @wraps(function)
    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await await_result(start_call(args, kwargs), lambda: function(*args, **kwargs))

    @wraps(function)
    def call_sync(*args: Any, **kwargs: Any) -> Any:
        call = start_call(args, kwargs)
        with call:
            value = function(*args, **kwargs)
        if type(value) is CoroutineType:  # An async function under another decorator's sync wrapper.
            return await_result(call, lambda: value)
        call.record_result(value)
        return value

    return call_async if inspect.iscoroutinefunction(function) else call_sync


def _list_positional_names(signature: inspect.Signature) -> tuple[list[str], str | None]:
    """Return the names of the positional parameters, and the name of `*args`."""
    parameters = signature.parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names, next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)


def _create_complete_binder(signature: inspect.Signature) -> ArgumentBinder[tuple[dict[str, Any], tuple[Any, ...]]]:
    """Bind the arguments of a valid call with all their defaults, by name and by position."""
    positional_names, variadic_name = _list_positional_names(signature)
    defaults = {p.name: p.default for p in signature.parameters.values() if p.default is not p.empty}

    def bind_all_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], tuple[Any, ...]]:
        named, extra_args = (
            defaults | kwargs | dict(zip(positional_names, args, strict=False)),
            args[len(positional_names) :],
        )
        if variadic_name:
            named[variadic_name] = extra_args
        return named, (*map(named.get, positional_names), *extra_args)

    return bind_all_arguments


def _create_argument_binder(signature: inspect.Signature) -> ArgumentBinder[dict[str, Any]]:
    """Bind arguments and defaults by name, so that `pay(a, 5)` and `pay(to=a, amount=5)` have one fingerprint."""
    parameters = list(signature.parameters.values())
    positional_names, variadic_name = _list_positional_names(signature)
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty and p.default is not None}
    receiver_name = positional_names[0] if positional_names[:1] in (["self"], ["cls"]) else None
    required = {p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    accepted = None if any(p.kind is p.VAR_KEYWORD for p in parameters) else set(signature.parameters)

    def bind_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        bound = dict(zip(positional_names, args, strict=False), **kwargs)
        if len(bound) != len(args) + len(kwargs) or not required <= bound.keys() <= (accepted or bound.keys()):
            signature.bind(*args, **kwargs)  # Raises TypeError before an invalid call is reserved.
            if variadic_name:
                bound[variadic_name] = args[len(positional_names) :]
        if receiver_name:  # The instance is mutable, so only its payment attributes enter the fingerprint.
            receiver = bound.pop(receiver_name)
            attribute_names = _PAYEE_ATTRIBUTES if bound else _PAYMENT_ATTRIBUTES
            bound = {name: getattr(receiver, name, None) for name in attribute_names} | bound
        return {**defaults, **{name: value for name, value in bound.items() if value is not None}}

    return bind_arguments
