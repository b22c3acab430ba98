"""Match regular expressions in long text at the speed of RE2.

The scanners' patterns need lookarounds, so `re` matches them, at 20 to 400 ns a character. Each also has a trigger: an
RE2 pattern that matches wherever the pattern does. RE2 finds the triggers at 2 ns a character, and `re` runs there.
A trigger reads ASCII in which "?" replaces every other character, so it needs "?" wherever the pattern accepts those.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any, Final

lazy import re2

MIN_LONG_TEXT_LENGTH: Final = 300
# `re` scans this many characters in about the time that importing RE2 takes, so a short-lived process never imports it.
_IMPORT_COST_CHARACTERS: Final = 200_000
_TRIGGER_COST_CHARACTERS: Final = 100  # `re` scans this many in the time of one RE2 search.

_scanned_length = 0


@cache
def compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


@cache
def _compile_trigger(trigger: str) -> Any:
    return re2.compile(trigger.encode())


def _should_use_re2(text: str) -> bool:
    global _scanned_length
    if len(text) < MIN_LONG_TEXT_LENGTH:
        return False
    _scanned_length += len(text)
    return _scanned_length > _IMPORT_COST_CHARACTERS


class TriggeredSearch:
    """Searches one text from increasing positions, with the results of `re.Pattern.search`."""

    def __init__(self, pattern: str, trigger: str, text: str) -> None:
        self._pattern, self._trigger, self._text = pattern, trigger, text
        self._data = text.encode("ascii", "replace") if _should_use_re2(text) else b""
        # Where triggers are denser than this, `re` alone is faster.
        self._remaining_triggers = len(self._data) // _TRIGGER_COST_CHARACTERS

    def find_next(self, position: int) -> re.Match[str] | None:
        while self._remaining_triggers:
            self._remaining_triggers -= 1
            candidate = _compile_trigger(self._trigger).search(self._data, position)
            if candidate is None:
                return None
            if match := compile_pattern(self._pattern).match(self._text, candidate.start()):
                return match
            position = candidate.start() + 1
        return compile_pattern(self._pattern).search(self._text, position)


def find_matches(pattern: str, trigger: str, text: str) -> Iterator[re.Match[str]]:
    """Return the matches of `re.finditer`. `pattern` must not match the empty string."""
    if len(text) < MIN_LONG_TEXT_LENGTH:
        return compile_pattern(pattern).finditer(text)
    return _iterate_matches(TriggeredSearch(pattern, trigger, text))


def _iterate_matches(search: TriggeredSearch) -> Iterator[re.Match[str]]:
    position = 0
    while match := search.find_next(position):
        yield match
        position = match.end()


def contains_any(text: str, markers: tuple[str, ...]) -> bool:
    """Return whether `text` contains one of `markers`, which are ASCII without "?"."""
    if len(text) >= MIN_LONG_TEXT_LENGTH and _should_use_re2(text):
        return _compile_markers(markers).search(text.encode("ascii", "replace")) is not None
    for marker in markers:  # noqa: SIM110 (`any` takes twice as long)
        if marker in text:
            return True
    return False


@cache
def _compile_markers(markers: tuple[str, ...]) -> Any:
    return _compile_trigger("|".join(map(re2.escape, markers)))
