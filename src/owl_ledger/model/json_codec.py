"""Encode and decode JSON with exact numbers.

`decode_json` enforces size and depth limits. `decode_call_json` has none, because every tool call must be logged.
The C encoder and scanner are built once: `json` builds an encoder on each call, and imports `re` into every hook.
"""

from _json import encode_basestring, make_encoder, make_scanner
from collections.abc import Callable, Iterator
from decimal import Decimal, InvalidOperation
from types import SimpleNamespace
from typing import Any, Final, NoReturn
lazy import json
lazy import re

from owl_ledger.model.errors import CorruptDataError, InvalidInputError

# None, bool, int, Decimal, str, list or dict; a finite float where a Python caller passed one.
Json = Any
JsonObject = dict[str, Any]

MAX_BYTES: Final = 32 * 1024 * 1024
MAX_DEPTH: Final = 200
_WHITESPACE: Final = " \t\n\r"
_STRING_OR_BRACKET: Final = r'"[^"\\]*(?:\\.[^"\\]*)*"?|[\[\]{}]'


def _parse_decimal(text: str) -> Decimal | str:
    try:
        return Decimal(text)
    except InvalidOperation:  # An exponent past what Decimal holds.
        return text


def _parse_integer(text: str) -> int | Decimal:
    return int(text) if len(text) < 1000 else Decimal(text)


def _reject_constant(name: str) -> NoReturn:
    raise InvalidInputError(f"The JSON has {name}, which is not a number.")


def _encode_decimal(value: object) -> float | str:
    """Return a Decimal as a JSON number if that is lossless, and otherwise as a string."""
    if not isinstance(value, Decimal):
        raise TypeError(f"{type(value).__name__} is not JSON")
    approximation = float(value)
    return approximation if Decimal(repr(approximation)) == value else str(value)


def _create_scanner(*, strict: bool = True, **parsers: Callable[[str], object]) -> make_scanner:
    options: Any = SimpleNamespace(strict=strict, array_hook=None, object_hook=None, object_pairs_hook=None, **parsers)
    return make_scanner(options)


def create_encoder(encode_string: Callable[[str], str], *, sort_keys: bool) -> make_encoder:
    """Return a compact encoder. It takes a value and the indent level 0, and returns chunks of text."""
    return make_encoder(None, _encode_decimal, encode_string, None, ":", ",", sort_keys, False, True)


_STRICT: Final = _create_scanner(parse_float=_parse_decimal, parse_int=_parse_integer, parse_constant=_reject_constant)
_LENIENT: Final = _create_scanner(
    parse_float=_parse_decimal, parse_int=_parse_integer, parse_constant=str, strict=False
)
_STORED: Final = _create_scanner(parse_float=Decimal, parse_int=int, parse_constant=float)
_COMPACT: Final = create_encoder(encode_basestring, sort_keys=False)


def encode_json(value: Json, *, indent: bool = False) -> str:
    """Return compact or indented JSON that is valid UTF-8: a lone surrogate is escaped."""
    if indent:
        text = json.dumps(value, ensure_ascii=False, indent=2, default=_encode_decimal)
    else:
        text = "".join(_COMPACT(value, 0))
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def decode_stored_json(text: str) -> Json:
    """Decode the output of `encode_json`. Raise CorruptDataError for anything else."""
    try:
        return _scan_document(_STORED, text)
    except ValueError, TypeError:
        raise CorruptDataError("The ledger holds text that it did not write. Run `owl verify`.") from None


def decode_json(data: bytes | str) -> Json:
    """Decode JSON within MAX_BYTES and MAX_DEPTH. Raise InvalidInputError with the cause."""
    if len(data) > MAX_BYTES:
        raise InvalidInputError(f"The input is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        text = data if isinstance(data, str) else data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"The input is not UTF-8 text (byte {error.start}).") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and next(_find_deep_spans(text), None):
        raise InvalidInputError(f"The JSON is nested deeper than the limit of {MAX_DEPTH} levels.")
    return _run_decoder(_STRICT, text)


def decode_call_json(data: bytes | str) -> Json:
    """Decode JSON of any size or depth. Containers nested too deeply to parse become strings."""
    text = data if isinstance(data, str) else data.decode("utf-8-sig", errors="replace")
    try:
        return _run_decoder(_LENIENT, text)
    except RecursionError:
        pieces, position = [], 0
        for start, end in _find_deep_spans(text):
            pieces += [text[position:start], json.dumps(text[start:end])]
            position = end
        return _run_decoder(_LENIENT, "".join(pieces) + text[position:])


def _scan_document(scanner: make_scanner, text: str) -> Json:
    try:
        value, end = scanner(text, len(text) - len(str.lstrip(text, _WHITESPACE)))
    except StopIteration as error:
        raise json.JSONDecodeError("Expecting value", text, error.value) from None
    if end < len(text) and (extra := text[end:].lstrip(_WHITESPACE)):
        raise json.JSONDecodeError("Extra data", text, len(text) - len(extra))
    return value


def _run_decoder(scanner: make_scanner, text: str) -> Json:
    if not text or text.isspace():
        raise InvalidInputError("The input is empty: expected JSON.")
    try:
        return _scan_document(scanner, text)
    except json.JSONDecodeError as error:
        raise InvalidInputError(f"The input is not valid JSON: {error}.") from None


def _find_deep_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each array or object that opens at depth MAX_DEPTH + 1."""
    depth = start = 0
    for token in re.finditer(_STRING_OR_BRACKET, text, re.DOTALL):
        first = text[token.start()]
        if first in "[{":
            depth += 1
            if depth == MAX_DEPTH + 1:
                start = token.start()
        elif first != '"':
            depth -= 1
            if depth == MAX_DEPTH:
                yield start, token.end()
    if depth > MAX_DEPTH:
        yield start, len(text)


def get_string(container: Json, key: str) -> str:
    """A field that should be text; empty where a host sent anything else."""
    value = container.get(key) if isinstance(container, dict) else None
    return value if isinstance(value, str) else ""


def get_object(container: Json, key: str) -> JsonObject:
    value = container.get(key) if isinstance(container, dict) else None
    return value if isinstance(value, dict) else {}


def get_objects(container: Json, key: str) -> list[JsonObject]:
    items = container.get(key) if isinstance(container, dict) else None
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []
