"""Select rule files by keyword, and load only those.

`parsed.jsonl` is compiled from the TOML files, because importing a TOML parser would slow every paying hook. Its first
line is the keyword index, its second the catalog, and each further line one provider's rules.
"""

import json
import os
from collections.abc import Iterable, Sequence, Set
from functools import cache, lru_cache
from typing import Any, Final, NamedTuple

from owl_ledger.detect.parsing.identifiers import split_alphanumeric, split_identifier, split_tool_name
from owl_ledger.model.json_codec import Json
from owl_ledger.model.payment import Pattern
lazy from owl_ledger.detect.rules.schema import Rule

INDEX_PATH: Final = os.path.join(os.path.dirname(__file__), "parsed.jsonl")
MAX_KEYWORD_TEXT: Final = 1000


class ProviderUnits(NamedTuple):
    """What all the rules of one provider agree on."""

    name: str
    unit: str | None  # "minor" or "major".
    currency: str | None


@cache
def _read_index_line(line_index: int) -> dict[str, Any]:
    with open(INDEX_PATH, "rb") as file:
        for _ in range(line_index):
            file.readline()
        line: dict[str, Any] = json.loads(file.readline())
        return line


def find_providers_by_keywords(words: Set[str]) -> list[str]:
    """Return the providers that have a keyword phrase with every word in `words`, in order of priority."""
    index = _read_index_line(0)
    return _sort_providers(
        {provider for word in index.keys() & words for provider, *rest in index[word] if words >= set(rest)}
    )


def find_providers_by_path(words: Set[str]) -> list[str]:
    """Return the providers that have an `any_host` request rule with one of `words` in its path."""
    index = _read_index_line(1)["path_words"]
    return _sort_providers({provider for word in index.keys() & words for provider in index[word]})


def find_providers_by_endpoint(words: Set[str], origin: Iterable[str]) -> list[str]:
    """Return the providers named in `origin`, and those with an endpoint whose last segment has only `words`."""
    catalog = _read_index_line(1)
    index, names = catalog["endpoints"], catalog["names"]
    named = {names[word] for word in origin if word in names}
    return _sort_providers(
        named | {provider for word in index.keys() & words for provider, *rest in index[word] if words >= set(rest)}
    )


def find_provider_units(words: Iterable[str]) -> ProviderUnits | None:
    index = _read_index_line(1)["units"]
    return next((ProviderUnits(word, *index[word]) for word in words if word in index), None)


def find_providers_by_result(text: str) -> list[str]:
    markers = _read_index_line(1)["markers"]
    return [provider for provider in markers if any(marker in text for marker in markers[provider])]


def _sort_providers(providers: set[str]) -> list[str]:
    return sorted(providers, key=_read_index_line(1)["offsets"].get) if len(providers) > 1 else list(providers)


@cache
def load_rules(provider: str) -> tuple[Rule, ...]:
    with open(INDEX_PATH, "rb") as file:
        file.seek(len(file.readline()) + len(file.readline()) + _read_index_line(1)["offsets"][provider])
        return tuple(Rule(**fields) for fields in json.loads(file.readline())["rules"])


@lru_cache(maxsize=256)
def load_user_rules(rule_file: str) -> tuple[Rule, ...]:
    return tuple(Rule(**fields, is_user_rule=True) for fields in json.loads(rule_file)["rules"])


@lru_cache(maxsize=256)
def _load_user_keywords(rule_file: str) -> list[set[str]]:
    return [set(split_alphanumeric(phrase)) for phrase in json.loads(rule_file)["keywords"]]


def select_user_rule_files(tool: str, line: str | None, args: Json, patterns: Sequence[Pattern]) -> tuple[str, ...]:
    """Return the compiled rule files in `patterns` with a keyword in the tool name, command `line` or URL argument."""
    rule_files = [pattern.provider_rules for pattern in patterns if pattern.provider_rules]
    if not rule_files:
        return ()
    if line is None:
        url = (args.get("url") or args.get("endpoint") or args.get("uri")) if isinstance(args, dict) else None
        text = f"{tool} {url or ''}"[:MAX_KEYWORD_TEXT]
        words = {*split_identifier(split_tool_name(tool)[1]), *split_alphanumeric(text)}
    else:
        words = set(split_alphanumeric(line))
    return tuple(rule_file for rule_file in rule_files if any(map(words.issuperset, _load_user_keywords(rule_file))))
