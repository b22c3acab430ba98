from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Final

from owl_ledger.model.json_codec import MAX_DEPTH, Json

_MAX_INT_BITS: Final = 4096
_DATA_TYPES: Final = (str, int, float, Decimal, list, tuple, dict)
_PASSTHROUGH_TYPES: Final = frozenset((str, bool, type(None)))


def normalize_json(value: object) -> Json:
    """Convert any Python value to JSON values of at most MAX_DEPTH levels."""
    return _normalize_value(value, set())


def _normalize_value(value: object, parents: set[int]) -> Json:
    if type(value) in _PASSTHROUGH_TYPES or (type(value) is int and value.bit_length() <= _MAX_INT_BITS):
        return value
    if id(value) in parents:
        return "[circular]"
    members = value if type(value) is dict or type(value) is list else _extract_members(value)
    if members is None:
        return _normalize_scalar(value)
    if len(parents) >= MAX_DEPTH:
        return _flatten_container(members)
    parents.add(id(value))
    if isinstance(members, dict):
        normalized: Json = {
            str(key): item if type(item) in _PASSTHROUGH_TYPES else _normalize_value(item, parents)
            for key, item in members.items()
        }
    else:
        normalized = [item if type(item) in _PASSTHROUGH_TYPES else _normalize_value(item, parents) for item in members]
    parents.discard(id(value))
    return normalized


def _extract_members(value: Any) -> dict[Any, Any] | list[Any] | None:
    """Return the members of a container, an SDK response object or a dataclass, or None for a scalar."""
    if isinstance(value, str | bytes | int | float | Decimal | type):
        return None
    if isinstance(value, Mapping):
        return dict(value)
    for method in ("model_dump", "to_dict", "_asdict"):
        try:
            fields = getattr(value, method)()
        except Exception:  # The method is missing or raises: the call must still be logged.
            continue
        if isinstance(fields, dict):
            return fields
    if hasattr(value, "__dataclass_fields__"):
        return {name: getattr(value, name, None) for name in value.__dataclass_fields__}
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if _has_default_repr(type(value)):
        # The default repr is the address, which differs between equal objects and is reused by others.
        attributes = getattr(value, "__dict__", None) or {
            n: getattr(value, n, None) for n in getattr(value, "__slots__", ())
        }
        data = {name: item for name, item in attributes.items() if name[:1] != "_" and isinstance(item, _DATA_TYPES)}
        return {"class": type(value).__name__, **data}
    return list(value) if isinstance(value, list | tuple) else None


def _has_default_repr(kind: Any) -> bool:
    return kind.__repr__ is object.__repr__ and kind.__str__ is object.__str__


def _normalize_scalar(value: object) -> Json:
    if isinstance(value, int | float | Decimal):
        number = Decimal(float.__repr__(value) if isinstance(value, float) else value)
        return number if number.is_finite() else str(number)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, bytes | bytearray):
        # web3 returns a transaction hash as 32 raw bytes.
        is_hash = len(value) == 32 and not value.isascii()
        return "0x" + bytes(value).hex() if is_hash else value.decode(errors="replace")
    try:
        return str(value)
    except Exception:
        return f"<{type(value).__name__}>"


def _flatten_container(root: dict[Any, Any] | list[Any]) -> list[Json]:
    """Flatten everything below `root` to one level. Keys stay with their values, for detection and redaction."""
    flattened: list[Json] = []
    stack, seen = [root], {id(root)}
    while stack:
        container = stack.pop()
        scalars = {}
        for key, item in container.items() if isinstance(container, dict) else enumerate(container):
            if not isinstance(item, dict | list):
                scalars[str(key)] = item if item is None or isinstance(item, bool) else _normalize_scalar(item)
            elif id(item) not in seen:
                seen.add(id(item))
                stack.append(item)
        if scalars:
            flattened.append(scalars)
    return flattened
