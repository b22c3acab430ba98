"""Edit JSON or JSON5 text, preserving comments, key order and whitespace."""

import json
import re
from typing import Final, NamedTuple

import json5

from owl_ledger.model.json_codec import Json

_STRING: Final = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_COMMENT: Final = r"//[^\r\n]*|/\*.*?\*/"
_TRIVIA: Final = re.compile(rf"(?:[\s\ufeff]+|{_COMMENT})*", re.DOTALL)
_TOKEN: Final = re.compile(rf"{_STRING}|{_COMMENT}|[\[\]{{}},:]|[^\s\[\]{{}},:/]+", re.DOTALL)


class _Item(NamedTuple):
    """A member of an object or an element of an array. Its text is the concatenation of its fields."""

    leading_trivia: str  # Space and comments before it.
    label: str  # `"key": `, or nothing in an array.
    value: str
    trailing_trivia: str = ""  # Space and comments before its comma.


def strip_comments(text: str) -> str:
    def replace_comment(token: re.Match[str]) -> str:
        return re.sub(r"[^\n]", " ", token[0]) if token[0].startswith("/") else token[0]

    return _TOKEN.sub(replace_comment, text)


def patch_json(text: str, old: Json, new: Json) -> str:
    """Return `text`, which parses as `old`, edited to parse as `new`."""
    start = _skip_trivia(text, 0)
    end = _find_value_end(text, start)
    indentation = re.search(r"^[ \t]+(?=\S)", text, re.MULTILINE)
    layout = _Layout("\r\n" if "\r\n" in text else "\n", indentation[0] if indentation else "  ")
    return text[:start] + layout.patch_value(text[start:end], old, new, "") + text[end:]


class _Layout(NamedTuple):
    newline: str
    indent_unit: str

    def format_value(self, value: Json, indent: str) -> str:
        return json.dumps(value, indent=self.indent_unit, ensure_ascii=False).replace("\n", self.newline + indent)

    def patch_value(self, text: str, old: Json, new: Json, indent: str) -> str:
        if old is new or (old == new and type(old) is type(new)):
            return text
        if type(old) is not type(new) or not isinstance(old, dict | list):
            return self.format_value(new, indent)
        items, comma, tail = _split_items(text)
        inner_indent = indent + self.indent_unit
        pairs, added = _pair_members(items, old, new) if isinstance(old, dict) else _pair_elements(old, new)
        retained, comments = [], ""
        for item, pair in zip(items, pairs, strict=True):
            leading = self.join_trivia(comments, item.leading_trivia)
            comments = "" if pair else leading.rstrip()
            if pair:
                retained.append(
                    item._replace(leading_trivia=leading, value=self.patch_value(item.value, *pair, inner_indent))
                )
        tail = self.join_trivia(comments, tail)
        for label, value in added:
            comments = tail.rstrip()
            retained.append(
                _Item(comments + self.newline + inner_indent, label, self.format_value(value, inner_indent))
            )
            tail = tail[len(comments) :] if items else self.newline + indent
        if not retained:
            comma, tail = "", tail if tail.strip() else ""
        return text[0] + ",".join(map("".join, retained)) + comma + tail + text[-1]

    def join_trivia(self, comments: str, trivia: str) -> str:
        """Keep a removed member's `comments`. A line comment must still end with a newline."""
        return comments + (self.newline if comments and not trivia.startswith(("\n", "\r")) else "") + trivia


# The old and new value of each existing item (None if it is removed), and the items to append.
type _Pairing = tuple[list[tuple[Json, Json] | None], list[tuple[str, Json]]]


def _pair_members(items: list[_Item], old: Json, new: Json) -> _Pairing:
    keys = [next(iter(json5.loads("{" + item.label + "0}"))) for item in items]
    last = {key: index for index, key in enumerate(keys)}  # The last duplicate key wins.
    pairs = [
        None if key not in new else (old[key], new[key]) if last[key] == index else (None, None)
        for index, key in enumerate(keys)
    ]
    return pairs, [(json.dumps(key) + ": ", value) for key, value in new.items() if key not in old]


def _pair_elements(old: Json, new: Json) -> _Pairing:
    if len(old) == len(new):
        return list(zip(old, new, strict=True)), []
    remaining = list(new)
    pairs = [(value, remaining.pop(0)) if remaining and remaining[0] == value else None for value in old]
    return pairs, [("", value) for value in remaining]


def _split_items(text: str) -> tuple[list[_Item], str, str]:
    """Return the items of an object or array, its trailing comma, and the trivia before its closing bracket."""
    items: list[_Item] = []
    position = 1
    while (start := _skip_trivia(text, position)) < len(text) - 1:
        value = _skip_trivia(text, _skip_trivia(text, _find_value_end(text, start)) + 1) if text[0] == "{" else start
        end = _find_value_end(text, value)
        item, comma = _Item(text[position:start], text[start:value], text[value:end]), _skip_trivia(text, end)
        if text[comma] != ",":
            return [*items, item], "", text[end:-1]
        items.append(item._replace(trailing_trivia=text[end:comma]))
        position = comma + 1
    return items, "," if items else "", text[position:-1]


def _skip_trivia(text: str, position: int) -> int:
    trivia = _TRIVIA.match(text, position)
    return trivia.end() if trivia else position


def _find_value_end(text: str, start: int) -> int:
    depth = 0
    for token in _TOKEN.finditer(text, start):
        depth += (token[0] in ("{", "[")) - (token[0] in ("}", "]"))
        if not depth:
            return token.end()
    return len(text)
