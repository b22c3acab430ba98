"""Protocol constants and value encoding. A NamedTuple is an array, and a Decimal is a string or an exact number."""

from decimal import Decimal
from functools import cache
from hashlib import sha256
from types import NoneType, UnionType
from typing import Any, Final, Union, get_args, get_origin, get_type_hints

from owl_ledger.model.call import Call
from owl_ledger.model.json_codec import Json

OPERATIONS_PATH: Final = "/v1/operations/"
REQUEST_ID_HEADER: Final = "Idempotency-Key"
PATTERNS_VERSION_HEADER: Final = "Owl-Patterns"
MAX_BODY_BYTES: Final = 8 * 1024 * 1024
BODY_TOO_LARGE_MESSAGE: Final = f"The request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB."

get_cached_type_hints: Final = cache(get_type_hints)


def hash_token(token: str) -> str:
    """Return the digest under which `token` is stored. Its 256 random bits need no slow hash."""
    return sha256(token.encode(errors="replace")).hexdigest()


def decode_value(expected_type: Any, value: Json) -> Any:
    """Convert `value` to `expected_type`. Importing msgspec for this would add a quarter to a hook's time."""
    if value is None:
        return None
    if expected_type is Decimal:
        return Decimal(value)
    if expected_type is float:
        return float(value)
    if hasattr(expected_type, "_fields"):
        return expected_type(*map(decode_value, get_cached_type_hints(expected_type).values(), value, strict=False))
    origin, type_arguments = get_origin(expected_type), get_args(expected_type)
    if origin in (Union, UnionType):
        choices = [argument for argument in type_arguments if argument is not NoneType]
        return decode_value(choices[0], value) if len(choices) == 1 else value
    if origin is tuple and type_arguments[-1] is not ...:
        return tuple(map(decode_value, type_arguments, value, strict=False))
    if origin in (tuple, list):
        return origin(decode_value(type_arguments[0], item) for item in value)
    if origin is dict and type_arguments[1] is not Any:
        return {key: decode_value(type_arguments[1], item) for key, item in value.items()}
    return value


def encode_value(value: Any) -> Any:
    """Convert each Decimal to a string. A dict is stored JSON, and is left unchanged."""
    if isinstance(value, tuple | list) and not isinstance(value, Call):
        return [encode_value(item) for item in value]
    return str(value) if isinstance(value, Decimal) else value
