"""Tokenize identifiers: `sendUSDC`, `send-usdc` and `SEND_USDC` give the same tokens."""

from functools import lru_cache
from typing import Final

_MAX_NAME_LENGTH: Final = 200
_SEPARATOR_TABLE: Final = bytes(
    ord(chr(byte).lower()) if byte < 128 and chr(byte).isalnum() else 32 for byte in range(256)
)


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def split_alphanumeric(text: str) -> list[str]:
    """Return the lower-case alphanumeric runs of `text`. Camel case is not split."""
    return text.encode("ascii", "replace").translate(_SEPARATOR_TABLE).decode().split()


def split_identifier(name: str) -> tuple[str, ...]:
    return _split_identifier(name[:_MAX_NAME_LENGTH])


@lru_cache(maxsize=4096)
def _split_identifier(name: str) -> tuple[str, ...]:
    letters = []
    for index, letter in enumerate(name):
        before, after = name[index - 1 : index], name[index + 1 : index + 2]
        if letter.isupper() and (before.islower() or (before.isalnum() and after.islower())):
            letters.append(" ")
        letters.append(letter)
    return tuple(split_alphanumeric("".join(letters)))


def to_snake_case(name: str) -> str:
    return _to_snake_case(name) if len(name) <= _MAX_NAME_LENGTH else name


@lru_cache(maxsize=4096)
def _to_snake_case(name: str) -> str:
    is_address = len(name) >= 32 and name.isalnum() and not name.isalpha()
    if is_address or "@" in name[1:]:  # A payee may be a key.
        return name
    return "_".join(_split_identifier(name)) or name


def split_tool_name(tool: str) -> tuple[str, str]:
    """Return the MCP server, or "", and the tool name."""
    if "__" in tool.strip("_"):
        server, _, name = tool.rpartition("__")
        return server.removeprefix("mcp__"), name
    if tool.startswith("mcp_") and "_" in tool[4:]:
        # If the server name contains "_", its remainder stays as a prefix of the tool name.
        server, _, name = tool[4:].partition("_")
        return server, name
    return "", tool.removeprefix("MCP:")


def contains_any(text: str, phrases: tuple[str, ...]) -> bool:
    return any(map(text.__contains__, phrases))
