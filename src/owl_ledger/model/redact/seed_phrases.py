"""Find BIP 39 phrases by their word lists: English in any layout, other languages separated by white space."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from itertools import islice
from typing import Final
lazy from unicodedata import normalize

from owl_ledger.model.redact.prefilter import MIN_PHRASE_WORDS, SecretSpan
from owl_ledger.model.redact.sensitive_keys import mask_with_digest

_LATIN_LANGUAGES: Final = ("czech", "french", "italian", "portuguese", "spanish")
_OTHER_LANGUAGES: Final = ("chinese_simplified", "chinese_traditional", "japanese", "korean")
_MAX_SAMPLES: Final = 40
_ASCII_WORD: Final = r"(?:(?<!\\)|(?![nrt]))[A-Za-z]+"  # The words of `split_ascii_words`.
_SEPARATORS: Final = bytes(byte for byte in range(33, 127) if not chr(byte).isalpha())
_SEPARATORS_TO_SPACES: Final = bytes.maketrans(_SEPARATORS, b" " * len(_SEPARATORS))


@cache
def _read_word_lists(*languages: str) -> bytes:
    """Read lists from the package `mnemonic` without importing it, which would slow a hook."""
    spec = PathFinder.find_spec("mnemonic")
    assert spec and spec.submodule_search_locations
    lines = b"\n"
    for language in languages:
        with open(f"{spec.submodule_search_locations[0]}/wordlist/{language}.txt", "rb") as file:
            lines += file.read()
    return lines


@cache
def _load_word_list(*languages: str) -> frozenset[bytes]:
    return frozenset(_read_word_lists(*languages).split())


@lru_cache(maxsize=4096)
def _is_latin_word(word: bytes) -> bool:
    return b"\n%s\n" % word in _read_word_lists(*_LATIN_LANGUAGES)


def scan_seed_phrases(text: str, ascii_words: list[bytes]) -> Iterator[SecretSpan]:
    """`ascii_words` is the result of `split_ascii_words` for `text`."""
    if runs := _find_runs(ascii_words, _load_word_list("english").__contains__):
        yield from _mask_runs(text, runs, re.finditer(_ASCII_WORD, text))


def scan_translated_phrases(text: str, ascii_words: list[bytes]) -> Iterator[SecretSpan]:
    # Every phrase includes one of these samples, and searching for a few is faster than building the set.
    samples = ascii_words[MIN_PHRASE_WORDS - 1 :: MIN_PHRASE_WORDS]
    is_sampled = text.isascii() and len(samples) <= _MAX_SAMPLES
    if is_sampled and not any(map(_is_latin_word, samples)):
        return
    word_list = _load_word_list(*_LATIN_LANGUAGES, *(() if text.isascii() else _OTHER_LANGUAGES))
    letters = text.encode(errors="surrogatepass").translate(_SEPARATORS_TO_SPACES).decode(errors="surrogatepass")
    runs = _find_runs(
        letters.split(), lambda word: normalize("NFKD", word.lower()).encode(errors="replace") in word_list
    )
    if runs:
        yield from _mask_runs(text, runs, re.finditer(r"\S+", letters))


def _find_runs[Word](words: Sequence[Word], is_listed: Callable[[Word], bool]) -> list[range]:
    """Return the indexes of each run of twelve or more listed words. Most text needs a lookup of every twelfth word."""
    runs, end = [], 0
    for sample in range(MIN_PHRASE_WORDS - 1, len(words), MIN_PHRASE_WORDS):
        if sample >= end and is_listed(words[sample]):
            start, end = sample, sample + 1
            while start > 0 and is_listed(words[start - 1]):
                start -= 1
            while end < len(words) and is_listed(words[end]):
                end += 1
            if end - start >= MIN_PHRASE_WORDS:
                runs.append(range(start, end))
    return runs


def _mask_runs(text: str, runs: list[range], words: Iterator[re.Match[str]]) -> Iterator[SecretSpan]:
    next_index = 0
    for run in runs:
        run_words = list(islice(words, run.start - next_index, run.stop - next_index))
        start, end, next_index = run_words[0].start(), run_words[-1].end(), run.stop
        yield start, end, mask_with_digest(text[start:end], 3)
