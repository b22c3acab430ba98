"""Statement terms and layouts, loaded from vocabulary.toml and layouts.toml."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.resources import files
from typing import Final, NamedTuple

from owl_ledger.reconcile.model import ParseOptions

_VOCABULARY: Final = tomllib.loads(files(__package__).joinpath("vocabulary.toml").read_text(encoding="utf-8"))
COLUMN_LABELS: Final[dict[str, str]] = _VOCABULARY["columns"]
MEANINGS: Final[dict[str, str]] = _VOCABULARY["meanings"]
CURRENCY_SYMBOLS: Final[dict[str, str]] = _VOCABULARY["currency_symbols"]
PATTERNS: Final = {name: re.compile(pattern, re.IGNORECASE) for name, pattern in _VOCABULARY["patterns"].items()}


class StatementLayout(NamedTuple):
    name: str = "bank or card statement"
    header: Sequence[str] = ()
    parser: str = "bank"
    columns: dict[str, str] | None = None
    meanings: dict[str, str] | None = None
    spent: str | None = None
    date_order: str | None = None
    has_blank_amounts: bool = False  # Rows without an amount are annotations.


@lru_cache(maxsize=8192)
def normalize_label(label: str) -> str:
    """Return `label` without case, accents, spaces and punctuation. A label without letters or digits is unchanged."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", label).casefold())) or label


@cache
def _split_alternatives(alternatives: str) -> tuple[str, ...]:
    return tuple("*".join(map(normalize_label, name.strip().split("*"))) for name in alternatives.split("|"))


def find_labels(keys: Sequence[str], alternatives: str) -> list[int]:
    """Return the indexes of the normalized `keys` that match `alternatives`, in the order of the alternatives."""
    return list(
        dict.fromkeys(
            index
            for pattern in _split_alternatives(alternatives)
            if "*" in pattern or pattern in keys
            for index, key in enumerate(keys)
            if key == pattern or ("*" in pattern and fnmatchcase(key, pattern))
        )
    )


MONTHS: Final = {
    name: int(number) for number, names in _VOCABULARY["months"].items() for name in _split_alternatives(names)
}
_LAYOUTS: Final = [
    StatementLayout(**fields)
    for fields in tomllib.loads(files(__package__).joinpath("layouts.toml").read_text(encoding="utf-8"))["layouts"]
]


def detect_layout(header: Sequence[str], options: ParseOptions) -> StatementLayout:
    """Return the first matching layout, or the general one. `options.columns` disables the providers' parsers."""
    keys = [normalize_label(label) for label in header]
    for layout in _LAYOUTS:
        if (layout.parser == "bank" or not options.columns) and all(find_labels(keys, name) for name in layout.header):
            return layout
    return StatementLayout()


class MeaningTable:
    """Cell values to meanings. Precedence: the owner's definitions, the layout's, the defaults."""

    def __init__(self, options: ParseOptions, layout: StatementLayout) -> None:
        self._overrides = {normalize_label(value): meaning for value, meaning in options.meanings}
        self._definitions = [*(layout.meanings or {}).items(), *MEANINGS.items()]
        self.find_meaning = lru_cache(maxsize=8192)(self._find_meaning)

    def _find_meaning(self, value: str) -> str | None:
        key = normalize_label(value)
        matches = (meaning for meaning, alternatives in self._definitions if find_labels([key], alternatives))
        return self._overrides.get(key) or next(matches, None)

    def find_meanings(self, values: Iterable[str]) -> list[str | None]:
        return [self.find_meaning(value) if value else None for value in values]
