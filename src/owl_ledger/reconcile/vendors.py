"""Whether a statement's description names a payment's vendor."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Final

type VendorKey = tuple[str, str]  # The first significant word, and the prefix of the second.

NO_VENDOR: Final[VendorKey] = ("", "")
_WORD: Final = re.compile(r"[^\W_]{26,}|[^\W\d_]+")  # An address, or letters.
_PREFIX_LENGTH: Final = 4
_MIN_COMPOUND_PREFIX_LENGTH: Final = 5
_STOP_WORDS: Final = frozenset(
    """the and www api app http https com net org dev pay payment payments purchase card debit credit pos sepa visa
    inc llc ltd limited corp gmbh sarl online cloud hosting service services subscription""".split()  # noqa: SIM905
)


def _split_words(text: str) -> list[str]:
    """Return the significant words of `text`, or all its words if none is significant."""
    if not text.isascii():
        text = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    words = _WORD.findall(text.casefold())
    return [word for word in words if len(word) > 2 and word not in _STOP_WORDS] or words or text.split()


def find_first_word(text: str) -> str:
    """Return the first significant word of `text`, which names its vendor."""
    return next(iter(_split_words(text)), "")


def _build_key(words: list[str]) -> VendorKey:
    return (words[0], words[1][:_PREFIX_LENGTH] if len(words) > 1 else "") if words else NO_VENDOR


class VendorIndex:
    """Maps descriptions to the vendors in `names`. Unless `is_strict`, the first word of a name suffices."""

    def __init__(self, names: Iterable[str], *, is_strict: bool) -> None:
        self._word_count = 2 if is_strict else 1
        self._keys_by_name = {name: _build_key(_split_words(name)[: self._word_count]) for name in set(names)}
        self._keys = set(self._keys_by_name.values()) - {NO_VENDOR}
        self._keys_by_first_word = {key[0]: key for key in sorted(self._keys, reverse=True)}

    def get_key(self, name: str) -> VendorKey:
        return self._keys_by_name[name]

    def find_key(self, counterparty: str, description: str) -> VendorKey:
        if not self._keys:
            return NO_VENDOR
        if counterparty and (key := _build_key(_split_words(counterparty)[: self._word_count])) in self._keys:
            return key
        words = _split_words(description)[:100]
        for index, word in enumerate(words):
            following = words[index + 1 :]
            # Descriptors join and split names: DIGITALOCEAN, OPEN AI.
            prefixes = (word[:length] for length in range(min(len(word), 25) - 1, _MIN_COMPOUND_PREFIX_LENGTH - 1, -1))
            for first in (word, *(word + suffix for suffix in following[:1]), *prefixes):
                if first not in self._keys_by_first_word:
                    continue
                seconds = (*following, word[len(first) :], "")
                keys = (key for second in seconds if (key := (first, second[:_PREFIX_LENGTH])) in self._keys)
                if match := next(keys, self._keys_by_first_word[first] if words == [first] else None):
                    return match
        return NO_VENDOR
