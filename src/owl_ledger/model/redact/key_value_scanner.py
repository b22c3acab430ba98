"""Find secrets that follow their key in text: escaped JSON, YAML, reprs, shell, headers, forms and sentences."""

import re
from collections.abc import Iterator
from typing import Final

from owl_ledger.model.redact.matching import TriggeredSearch, compile_pattern
from owl_ledger.model.redact.prefilter import KEY_MARKERS, SecretSpan
from owl_ledger.model.redact.sensitive_keys import (
    ALWAYS_SECRET_KINDS,
    REDACTED,
    SecretKind,
    classify_key,
    classify_next_argument,
    mask_value,
)

_KEY_CHARACTERS: Final = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-[]%"
_MAX_QUOTED_LENGTH: Final = 16 * 1024
_MAX_AMBIGUOUS_LENGTH: Final = 300  # Bounds the rescanning of a value that is not a secret.
_AMBIGUOUS_KINDS: Final = ("token", "key", "signature")
# From a marker to the end of its key, then the separator before the value.
_KEY_TAIL: Final = (
    r"[\w\[\]%-]{0,40}+(?: (?:number|phrase|words|code)\b)?(?P<end>)(?: \([a-z0-9]{3,8}\))?(?:\*\*|`)?"
    r"(?P<quote>\\{0,15}+[\"'])?"
    r"(?P<separator>[ \t]{0,40}+(?:=>|:=|[:=](?![:=]))(?:\*\* )?|>|\(|,| (?:is|was)\b:?|[ \t](?=[^\n]))[ \t]{0,40}+"
)
_KEY_MARKER: Final = "|".join(KEY_MARKERS)
_KEY_PAIR: Final = f"(?:{_KEY_MARKER}){_KEY_TAIL}"
_NEXT_LINE: Final = (
    r"(?:[|>][-+]?)?(?:\r?\n|\\++n){1,2}[ \t]{0,40}+"
    r"(?=[^\s:\\]{1,300}+(?: [a-z]++){0,24}+(?:[\r\n\"]|\\|$))"
)
_OPENING_QUOTE: Final = r"(?:[bfr]|\$)?(\\{0,15}+)([\"'`])(?:\1\2\1\2)?"
_MASK: Final = r"\[REDACTED[-\w]{0,17}\]"
_WORD: Final = rf"(?:{_MASK}|[^\s\"'`\\&;,<)\]}}])"
_PASSWORD: Final = r"(?:[^\s\"'`\\&;,<]|\\[ !$&;]|[&,](?![\s&]|[\w\[\]%.-]{1,60}[=:]))"
_LINE: Final = r"[^\r\n\"'`\\]"
_PHRASE: Final = (
    r"(?:(?:\d{1,2}[.):] ?)?[a-zA-Z]{3,8}\b(?:,?(?:\s|\\++n){1,8}+|,)?){11,24}(?:\d{1,2}[.):] ?)?[a-zA-Z]{3,8}\b"
)
_SCHEME: Final = r"(?i:bearer|basic|token|payment|l402|lsat|apikey|bot) "
_OTHER_SCHEME: Final = rf"(?<=: )(?!{_SCHEME})[A-Za-z][\w-]{{1,20}}+ (?=[^\s\"'-]{{8}})"
_KEY_CONSTRUCTORS: Final = ("fromkey", "privatekeytoaccount", "fromprivatekey", "fromsecretkey", "frommnemonic")


def scan_key_value_pairs(text: str) -> Iterator[SecretSpan]:
    lower = text.encode("ascii", "replace").lower().decode()  # Unlike str.lower, this keeps every position.
    search = TriggeredSearch(_KEY_PAIR, _KEY_MARKER, lower)
    position = 0
    while pair := search.find_next(position):
        position = pair.end("end")
        kind, name = _classify_pair(text, pair)
        span = _find_value_span(text, pair, kind, name) if kind else None
        if span:
            position = span[1]
            if span[2] != text[span[0] : span[1]]:
                yield span


def _classify_pair(text: str, pair: re.Match[str]) -> tuple[SecretKind | None, str]:
    """Return the kind of the value after `pair`, or None if no value follows, and the key."""
    before = text[max(0, pair.start() - 40) : pair.start()]
    preceding_text = before.rstrip(_KEY_CHARACTERS)
    name = before[len(preceding_text) :] + text[pair.start() : pair.end("end")]
    if preceding_text.endswith("\\") and name[0] in "nrt":
        name = name[1:]
    if name.lower() == "token-2022" or (name == "token" and preceding_text.endswith("checkoutnow?")):
        return None, name  # Solana's token program; PayPal's id of an order.
    name = name.replace("%5B", "[").replace("%5D", "]")
    separator = pair["separator"].strip()
    if separator == "(":
        return ("secret" if name.replace("_", "").lower().endswith(_KEY_CONSTRUCTORS) else None), name
    if separator == ">" and not preceding_text.endswith("<"):
        return None, name
    if separator in ("", ","):
        kind = classify_next_argument(name, is_pair=False)
        if kind or separator or pair["quote"]:
            return (kind if separator == "" or pair["quote"] else None), name
    if preceding_text.endswith(" ") and name.lower() in (
        "key",
        "token",
        "code",
        "phrase",
        "signature",
    ):  # "Private key: ..."
        name = preceding_text[len(preceding_text[:-1].rstrip(_KEY_CHARACTERS)) :] + name
    if name.lower() == "pass" and separator not in (":", "="):  # A test that passed.
        return None, name
    kind = classify_key(name)
    if kind == "key" and name == "key" and preceding_text.endswith(("?", "&")):
        return "code", name
    return (None if kind in ("public", "endpoint") else kind), name


def _find_value_span(text: str, pair: re.Match[str], kind: SecretKind, name: str) -> SecretSpan | None:
    start, separator = pair.end(), pair["separator"].strip()
    if separator.startswith((":", "is")) and (line := compile_pattern(_NEXT_LINE).match(text, start)):
        start = line.end()
    is_free_text = separator[:2] in ("is", "wa") or (not separator and not classify_next_argument(name, is_pair=False))
    if opening := compile_pattern(_OPENING_QUOTE).match(text, start):
        start = opening.end()
        end = _find_closing_quote(text, start, opening[2], len(opening[1]))
        value = text[start:end]
        if value[:1].isspace() or (is_free_text and not separator and not _is_secret_in_free_text(kind, value)):
            return None  # Most likely the quote that ends a prompt: "Password: ".
        return _build_span(kind, value, start)
    if separator in ("(", ","):
        return None
    if text.startswith(("[", "{"), start) and not text.startswith(REDACTED[:-1], start):
        if kind not in ALWAYS_SECRET_KINDS or is_free_text or text.startswith(("[]", "{}"), start):
            return None
        span: SecretSpan | None = start, _find_closing_bracket(text, start), REDACTED
    else:
        value = _read_unquoted_value(text, pair, start, kind)
        if (is_free_text and not _is_secret_in_free_text(kind, value)) or (value[:2] == "--" and not separator):
            return None
        span = _build_span(kind, value, start)
    if span and pair["quote"] and separator == ":":  # Keep embedded JSON valid.
        return span[0], span[1], pair["quote"] + span[2] + pair["quote"]
    return span


def _build_span(kind: SecretKind, value: str, start: int) -> SecretSpan | None:
    mask = mask_value(kind, value)
    return (start, start + len(value), mask) if mask else None


def _read_unquoted_value(text: str, pair: re.Match[str], start: int, kind: SecretKind) -> str:
    """Return the unquoted value at `start`."""
    if text.startswith(("$(", "${"), start):
        return ""
    if kind == "phrase" and (phrase := compile_pattern(_PHRASE).match(text, start)):
        return phrase[0]
    if kind in ("card", "number"):
        pattern = r"\d(?:[ -]?\d){12,18}"
    elif kind in _AMBIGUOUS_KINDS:
        value = _match_text(f"{_WORD}{{1,{_MAX_AMBIGUOUS_LENGTH}}}+", text, start)
        return (
            _match_text(f"{_WORD}++", text, start)
            if len(value) >= _MAX_AMBIGUOUS_LENGTH and mask_value(kind, value)
            else value
        )
    elif kind == "header":
        is_list = ("cookie" in pair[0] and ":" in pair["separator"]) or _match_text(_OTHER_SCHEME, text, start)
        pattern = f"{_LINE}++" if is_list else f"(?:{_SCHEME})?{_WORD}++"
    elif pair["quote"] or kind == "code":
        pattern = f"{_WORD}++"
    elif pair["separator"] == ":" and "pass" in pair[0] and _is_at_line_start(text, pair):
        pattern = r"(?:[^\r\n\\\"]|(?<=\w)\"(?=\w)|\\++(?![rn\"]))++"  # A YAML value runs to the end of its line.
    else:
        pattern = f"{_PASSWORD}++"
    value = _match_text(pattern, text, start)
    return value.rstrip(",.)}") or value


def _is_at_line_start(text: str, pair: re.Match[str]) -> bool:
    before = text[max(0, pair.start() - 60) : pair.start()]
    preceding_text = before.replace("\\n", "\n").rstrip(_KEY_CHARACTERS).rstrip(" ")
    return not preceding_text or preceding_text.endswith("\n")


def _match_text(pattern: str, text: str, start: int) -> str:
    match = compile_pattern(pattern).match(text, start)
    return match[0] if match else ""


def _is_secret_in_free_text(kind: SecretKind, value: str) -> bool:
    """Return whether a word in a sentence is the secret: "the password is hunter2", but not "is wrong"."""
    if "=" in value.rstrip("="):  # The next pair.
        return False
    if kind == "phrase":
        return value.count(" ") >= 11
    if kind in ("token", "key", "signature", "header"):
        return len(value) >= 20 and " " not in value and not value.isalpha() and "/" not in value and "." not in value
    return len(value) >= 3 and "://" not in value and (len(value) >= 24 or any(map(str.isdigit, value)))


def _find_closing_quote(text: str, start: int, quote: str, escapes: int) -> int:
    """Return the end index of a string whose opening quote had `escapes` backslashes, or else the end of the line."""
    limit = start + _MAX_QUOTED_LENGTH
    position = text.find(quote, start, limit)
    while position >= 0:
        before = text[max(start, position - 64) : position]
        backslash_count = len(before) - len(before.rstrip("\\"))
        if backslash_count % (2 * escapes + 2) == escapes or backslash_count < escapes:
            return position - min(escapes, backslash_count)
        position = text.find(quote, position + 1, limit)
    return start + len(_match_text(rf"[^\r\n{quote}]*+", text, start))


def _find_closing_bracket(text: str, start: int) -> int:
    depth = 0
    for bracket in compile_pattern(r"[\[\]{}]").finditer(text, start):
        depth += 1 if bracket[0] in "[{" else -1
        if depth == 0:
            return bracket.end()
    return len(text)
