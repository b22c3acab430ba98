"""Normalized argument and result trees, and path lookup."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Final

from owl_ledger.detect.parsing.identifiers import to_snake_case
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json

MAX_DEPTH: Final = 200
KeyPath = tuple[str, ...]
JsonNodes = list[tuple[KeyPath, JsonObject]]


def normalize_keys(value: Json, depth: int = 0) -> Json:
    """Convert keys to snake case and decode JSON embedded in strings."""
    if type(value) is str:
        if value[:1] not in "{[" or value.rstrip()[-1:] not in "}]" or len(value) < 2:
            return value
        decoded = try_parse_json(value)
        return value if decoded is None else normalize_keys(decoded, depth + 1)
    if depth > MAX_DEPTH:
        return None
    if isinstance(value, dict):
        return {to_snake_case(key): normalize_keys(item, depth + 1) for key, item in value.items()}
    return [normalize_keys(item, depth + 1) for item in value] if isinstance(value, list) else value


def try_parse_json(text: str | bytes) -> Json:
    with suppress(InvalidInputError):
        return decode_call_json(text)
    return None


def select_values(tree: Json, path: str) -> Iterator[Json]:
    """Yield the values at a dotted `path`. Lists are flattened, and a leading `**` matches any depth.

    `totals[type=total]` selects the items with that field value.
    """
    keys = path.split(".")
    matches = [node for _, node in walk_objects([tree])] if keys[0] == "**" else [tree]
    for key in keys[keys[0] == "**" :]:
        name, _, condition = key.rstrip("]").partition("[")
        matches = [item[name] for item in _flatten_lists(matches) if isinstance(item, dict) and name in item]
        if condition:
            field, _, expected = condition.partition("=")
            matches = [
                item for item in _flatten_lists(matches) if isinstance(item, dict) and item.get(field) == expected
            ]
    return (value for value in matches if value is not None and value != "")


def _flatten_lists(values: list[Json]) -> Iterator[Json]:
    for value in values:
        yield from value if isinstance(value, list) else (value,)


def walk_objects(trees: Iterable[Json]) -> JsonNodes:
    """Return every object in breadth-first order, with the last six keys of its path."""
    nodes: JsonNodes = []
    queue: list[tuple[KeyPath, Json]] = [((), tree) for tree in trees]
    for path, value in queue:
        if isinstance(value, dict):
            nodes.append((path, value))
            queue += [((*path[-5:], key), item) for key, item in value.items() if isinstance(item, dict | list)]
        elif isinstance(value, list):
            queue += [(path, item) for item in value if isinstance(item, dict | list)]
    return nodes


def format_scalar(value: Json) -> str | None:
    """Format a scalar for rule matching: `true`, `402`, `succeeded`."""
    if value is None or isinstance(value, dict | list):
        return None
    return str(value).lower() if isinstance(value, bool) else str(value)


def is_true(value: Json) -> bool:
    return value is True or value in ("true", "True")


def find_scalar(nodes: JsonNodes, keys: tuple[str, ...]) -> str | None:
    """Return the first non-empty string or number under one of `keys`."""
    for _, node in nodes:
        for key in keys:
            if key in node and not isinstance(node[key], bool) and (text := format_scalar(node[key])):
                return text
    return None


def set_form_field(tree: JsonObject, name: str, value: Json) -> None:
    """Set a form field, whose `name` may be a path such as `amount[value]`. A repeated field becomes a list."""
    *parents, last = [to_snake_case(key) for key in name.replace("]", "").split("[")[:20] if key] or [name]
    for key in parents:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    value, existing = normalize_keys(value), tree.get(last)
    if isinstance(existing, list):
        existing.append(value)
    else:
        tree[last] = value if existing is None or existing == value else [existing, value]
