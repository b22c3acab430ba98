"""Parse a request body into an operation's arguments, and enforce the limits of each type.

Text in a reported call is truncated and never rejected for its length, because the money has already moved.
"""

import inspect
import re
from collections.abc import Callable
from decimal import Decimal
from functools import cache
from typing import Any, Final

import msgspec

from owl_ledger.ledger.events import MAX_RESULT_CHARACTERS, AdmissionRequest, CallReport, normalize_call
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, decode_call_json
from owl_ledger.model.json_normalize import normalize_json
from owl_ledger.model.money import parse_amount
from owl_ledger.model.payment import DuplicateKeys
from owl_ledger.model.timestamps import parse_timestamp
from owl_ledger.rpc.codec import get_cached_type_hints
from owl_ledger.store.payments import MAX_LEGS

MAX_TEXT_CHARACTERS: Final = 4000
_MAX_INTEGER: Final = 2**53
_FINGERPRINT: Final = re.compile("[0-9a-f]{64}")


@cache
def build_argument_struct(name: str, function: Callable[..., Any]) -> type[msgspec.Struct]:
    hints, parameters = get_cached_type_hints(function), list(inspect.signature(function).parameters.values())[1:]
    fields = [(p.name, hints[p.name], msgspec.NODEFAULT if p.default is p.empty else p.default) for p in parameters]
    return msgspec.defstruct(f"{name}_arguments", fields, kw_only=True, forbid_unknown_fields=True)


def parse_json_object(body: bytes) -> JsonObject:
    # msgspec's parser rejects a lone surrogate, which a tool's output may contain.
    value = decode_call_json(body.decode(errors="replace").removeprefix("\ufeff"))
    if not isinstance(value, dict):
        raise InvalidInputError("The request body must be a JSON object.")
    return value


def parse_arguments(name: str, function: Callable[..., Any], body: bytes, token_name: str) -> JsonObject:
    try:
        arguments = msgspec.convert(parse_json_object(body), build_argument_struct(name, function))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInputError(f"Invalid arguments for {name}: {str(error)[:300]}.") from None
    fields = msgspec.structs.asdict(arguments)
    return {field: _validate_value(value, field, token_name, False) for field, value in fields.items()}


def _validate_value(value: Any, name: str, token_name: str, is_reported: bool) -> Any:
    value_type = type(value)
    if value is None or value_type is bool:
        return value
    if value_type is str:
        return value[:MAX_TEXT_CHARACTERS] if is_reported else _validate_text(value, name)
    if value_type is int and abs(value) > _MAX_INTEGER:
        raise InvalidInputError(f"{name} is larger than the limit of {_MAX_INTEGER}.")
    if value_type is Decimal:
        return parse_amount(value, name)
    if value_type is Call:
        return sanitize_call(normalize_call(value), token_name)
    if value_type is tuple or value_type is list:
        if len(value) > MAX_LEGS:
            raise InvalidInputError(f"{name} has more than the limit of {MAX_LEGS:,} items.")
        return value_type([_validate_value(item, name, token_name, is_reported) for item in value])
    if isinstance(value, tuple):
        return _validate_fields(value, token_name, is_reported)
    return normalize_json(value)


def _validate_text(value: str, name: str) -> str:
    """Escape NUL and lone surrogates in a name or filter, as the indexes do."""
    if len(value) > MAX_TEXT_CHARACTERS:
        raise InvalidInputError(f"{name} is longer than the limit of {MAX_TEXT_CHARACTERS:,} characters.")
    return value.replace("\0", "\\0").encode(errors="backslashreplace").decode()


def _validate_fields(fields: Any, token_name: str, is_reported: bool) -> Any:
    fields_type = type(fields)
    if fields_type is Result:
        if not isinstance(fields.value, str):
            raise InvalidInputError("A report's result must be a string.")
        fields = fields._replace(value=fields.value[:MAX_RESULT_CHARACTERS])
    elif fields_type in (AdmissionRequest, CallReport):
        if not _FINGERPRINT.fullmatch(fields.fingerprint):
            raise InvalidInputError("fingerprint must be 64 hexadecimal digits.")
        is_reported = True
    if getattr(fields, "timestamp", ""):
        fields = fields._replace(timestamp=parse_timestamp(fields.timestamp, "timestamp"))
    is_reported &= fields_type is not DuplicateKeys  # These are index keys.
    values = [  # Most fields need no change, and a payment has about a hundred.
        value
        if value is None
        or type(value) is bool
        or (is_reported and type(value) is str and len(value) <= MAX_TEXT_CHARACTERS)
        else _validate_value(value, name, token_name, is_reported)
        for name, value in zip(fields._fields, fields, strict=True)
    ]
    return tuple.__new__(fields_type, values)


def sanitize_call(call: Call, token_name: str) -> Call:
    """Truncate the text fields. The agent is the token's name, so a caller cannot avoid a budget by renaming itself."""
    text_fields: JsonObject = {
        name: text[:MAX_TEXT_CHARACTERS]
        for name in ("tool", "session", "call_id", "skill")
        if len(text := getattr(call, name)) > MAX_TEXT_CHARACTERS
    }
    if call.proxy_run:
        text_fields["proxy_run"] = _validate_text(call.proxy_run[:MAX_TEXT_CHARACTERS], "proxy_run")
    return call._replace(**text_fields, agent=token_name, pays=None, tool_info=None)
