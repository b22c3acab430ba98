"""Match user and community patterns against a tool name."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Final

lazy import re2

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.payment import Pattern

MAX_PATTERN_LENGTH: Final = 1000
_PREFILTER_THRESHOLD: Final = 20
_MAX_JOINED_BYTES: Final = 16 << 20
_METACHARACTERS: Final = frozenset(r"\.+*?()|[]{}^$")


def validate_pattern(text: str) -> None:
    """Raise InvalidInputError unless `text` is a valid RE2 pattern of permitted length."""
    if not text.strip() or len(text) > MAX_PATTERN_LENGTH:
        raise InvalidInputError(f"A pattern must have between 1 and {MAX_PATTERN_LENGTH} characters.")
    _compile_pattern(text)


def _compile_pattern(text: str, max_bytes: int = 1 << 20) -> Any:
    options = re2.Options()
    options.case_sensitive, options.log_errors, options.max_mem = False, False, max_bytes
    try:
        return re2.compile(text, options)
    except (re2.error, UnicodeError) as error:
        cause = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise InvalidInputError(f"{text[:80]!r} is not an RE2 pattern: {cause}.") from None


@lru_cache(maxsize=4096)
def _build_matcher(text: str) -> Callable[[str], object]:
    lower = text.lower()
    if text and _METACHARACTERS.isdisjoint(text):
        return lambda name: lower in name.lower()
    try:
        validate_pattern(text)
    except InvalidInputError:
        return lambda name: name.lower() == lower
    search: Callable[[str], object] = _compile_pattern(text).search
    return search


@lru_cache(maxsize=8)
def _build_union_matcher(texts: tuple[str, ...]) -> Callable[[str], object]:
    """Compile all `texts` into one prefilter, because most names match none."""
    try:
        search: Callable[[str], object] = _compile_pattern(
            "|".join(f"(?:{text})" for text in texts), _MAX_JOINED_BYTES
        ).search
    except InvalidInputError:
        return lambda name: True
    return search


def find_pattern(tool: str, patterns: Sequence[Pattern]) -> Pattern | None:
    """Return the first matching user pattern, else the first matching community pattern."""
    name, patterns = tool.encode(errors="replace").decode(), [item for item in patterns if not item.provider_rules]
    if len(patterns) > _PREFILTER_THRESHOLD and not _build_union_matcher(
        tuple(pattern.tool_name_pattern for pattern in patterns)
    )(name):
        return None
    matching = [pattern for pattern in patterns if _build_matcher(pattern.tool_name_pattern)(name)]
    return min(matching, key=lambda pattern: pattern.community, default=None)
