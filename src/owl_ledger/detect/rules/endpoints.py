"""Name endpoints as an SDK does: `POST /ach_transfers` is `create_ach_transfer` or `ach-transfers create`."""

import re
from collections.abc import Iterable, Iterator, Set
from typing import Final

from owl_ledger.detect.parsing.identifiers import make_word_set, split_identifier
from owl_ledger.detect.rules.schema import Conditions, Rule

_MAX_PATHS: Final = 200
# Words that an SDK adds to the name of an endpoint, or omits from it.
_GENERIC_WORDS: Final = make_word_set(
    "api v1 v2 v3 v4 v5 create post new place submit make initiate issue client tool mcp cli async"
)


def normalize_words(words: Iterable[str]) -> frozenset[str]:
    return frozenset(word.removesuffix("s") for word in words if word not in _GENERIC_WORDS and word.isalnum())


def list_endpoints(request_pattern: str) -> tuple[tuple[str, str], ...]:
    """Return the words of the last literal segment, and those of the whole path, for each POST of the pattern."""
    pattern = re.sub(r"\(\?(?:P<\w+>|:)", "(", request_pattern)
    pattern = re.sub(r"v?(?:\[[^]]*\]|\\[dwS]|(?<!\\)\.)[+*]?", "*", pattern)
    endpoints = set()
    for request in _expand_alternatives(f"({pattern})", [_MAX_PATHS]):
        segments = (normalize_words(split_identifier(segment)) for segment in re.split("[/:]", request)[1:])
        if request.startswith("POST ") and (named := list(filter(None, segments))):
            endpoints.add((" ".join(sorted(named[-1])), " ".join(sorted(frozenset().union(*named)))))
    return tuple(sorted(endpoints))


def _expand_alternatives(pattern: str, remaining: list[int]) -> Iterator[str]:
    """Expand the groups of `pattern`, innermost first. `remaining` holds the number of paths still allowed."""
    group = re.search(r"\(([^()]*)\)(\??)", pattern)
    if group is None:
        remaining[0] -= 1
        yield pattern.replace("?", "")
        return
    for alternative in (*group[1].split("|"), *[""] * len(group[2])):
        if remaining[0] > 0:
            yield from _expand_alternatives(pattern[: group.start()] + alternative + pattern[group.end() :], remaining)


def is_endpoint_name(words: Set[str], endpoints: Iterable[tuple[str, str]]) -> bool:
    """`words` are normalized. They must have the whole last segment of one endpoint, and nothing outside its path."""
    return any(set(last.split()) <= words <= set(path.split()) for last, path in endpoints)


def list_signatures(rule: Rule) -> Conditions:
    """Return the conditions that identify the provider without its name: an id prefix or an enumeration value."""
    conditions = () if isinstance(rule.any_host, bool) else rule.any_host
    return tuple((selector, pattern) for selector, pattern in conditions if "_" in pattern)
