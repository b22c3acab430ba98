"""Remove secrets from values that are stored, hashed or displayed.

A secret is recognized by its key or by its format. `prefilter` selects the scanners, so most text loads none.
Fingerprints are computed from the output of `redact_json`, so it keeps whatever distinguishes two payments,
including values that may be hashes or private keys. `mask_key_material` and the prefix functions remove those too.
"""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import Final

from owl_ledger.model.json_codec import Json, JsonObject, encode_json
from owl_ledger.model.redact.matching import contains_any
from owl_ledger.model.redact.prefilter import (
    MIN_PHRASE_WORDS,
    MIN_SECRET_TEXT_LENGTH,
    SecretSpan,
    can_hold_password_argument,
    can_hold_private_key,
    can_hold_seed_phrase,
    can_hold_translated_phrase,
    select_scanners,
    split_ascii_words,
)
from owl_ledger.model.redact.sensitive_keys import (
    ALWAYS_SECRET_KINDS,
    MAX_KEY_LENGTH,
    REDACTED,
    SecretKind,
    classify_input_label,
    classify_key,
    classify_next_argument,
    mask_value,
)
lazy from owl_ledger.model.redact.key_material import is_public_label, scan_private_keys
lazy from owl_ledger.model.redact.password_arguments import mask_password_arguments
lazy from owl_ledger.model.redact.secret_patterns import SCANNERS
lazy from owl_ledger.model.redact.seed_phrases import scan_seed_phrases, scan_translated_phrases

# Characters scanned past a truncation point: enough to recognize a secret that starts before it.
_LOOKAHEAD_LENGTH: Final = 512
_MAX_SCAN_LENGTH: Final = 128 * 1024
# A header, a variable or a form field, as {"name": ..., "value": ...}.
_LABELLED_KEYS: Final = frozenset(("value", "Value", "text"))
_LABEL_KEYS: Final = ("name", "key", "Name", "field", "label", "selector", "element", "placeholder", "type")
_MIN_KEY_LENGTH: Final = 23  # Twelve Chinese words.
_MIN_LATIN_KEY_LENGTH: Final = 44  # 32 bytes in base64.
_MAX_PASSES: Final = 4
_MAX_CACHE_SIZE: Final = 4096
_MAX_CACHED_TEXT_LENGTH: Final = 200
_KEY_EXPORT_COMMANDS: Final = (
    "wallet export", "account export", "wallet-cli export", "wallet private-key", "wallet decrypt-keystore",
    "dumpprivkey", "auth token", "print-access-token", "pass show ", "op read ", "-generic-password", "vault kv get",
    "get-secret-value", "secrets versions access",
)  # fmt: skip

# Keys and short values recur: in a call's result, in its payment's record and in the next call.
_plain_key_kinds: dict[str, SecretKind | None] = {}  # Keys that hold no secret and whose kind no other member changes.
_texts_without_secrets: set[str] = set()


def redact_json(value: Json) -> Json:
    """Return a copy of normalized JSON with its secrets masked."""
    kind = type(value)
    if kind is str:
        return redact_text(value)
    if kind is dict:
        return _redact_object(value)
    return _redact_list(value) if kind is list else value


def redact_text(text: str) -> str:
    if len(text) < MIN_SECRET_TEXT_LENGTH or text in _texts_without_secrets:
        return text
    # A mask changes how adjacent text is parsed, so repeat until the text is stable.
    for _ in range(_MAX_PASSES):
        scanners = select_scanners(text)
        spans = _find_spans(text, scanners) if scanners else None
        if not spans:
            _cache_text_without_secrets(text)
            break
        previous_text, text = text, _replace_spans(text, spans, len(text))
        if text == previous_text:
            break
    return text


def _cache_text_without_secrets(text: str) -> None:
    if len(text) <= _MAX_CACHED_TEXT_LENGTH:
        if len(_texts_without_secrets) >= _MAX_CACHE_SIZE:
            _texts_without_secrets.clear()
        _texts_without_secrets.add(text)


def mask_key_material(value: Json, references: Collection[str] = (), label: str = "") -> Json:
    """Return redacted JSON without the private keys and seed phrases that only their format identifies.

    `references` are values known to be public, in lower case and without `0x`. `label` is the key of `value`.
    """
    if type(value) is str:
        return _mask_keys_in_text(value, references, label) if len(value) >= _MIN_KEY_LENGTH else value
    if type(value) is not dict and type(value) is not list:
        return value
    if len(value) >= MIN_PHRASE_WORDS and _is_key_container(value, label):
        return REDACTED
    if type(value) is dict:
        return _mask_keys_in_object(value, references)
    items, item_label = [], label
    for item in value:
        items.append(mask_key_material(item, references, item_label))
        item_label = item if type(item) is str and item[:2] == "--" else label
    return items


def _mask_keys_in_object(value: JsonObject, references: Collection[str]) -> JsonObject:
    members = {}
    for key, item in value.items():
        if type(item) is str:
            if len(item) >= _MIN_KEY_LENGTH:
                item = _mask_keys_in_text(item, references, key)
        elif item:
            item = mask_key_material(item, references, key)
        members[key if len(key) < _MIN_KEY_LENGTH else _mask_keys_in_text(key, references, "")] = item
    return members


def _mask_keys_in_text(value: str, references: Collection[str], label: str) -> str:
    if (len(value) < _MIN_LATIN_KEY_LENGTH and value.isascii()) or _is_labelled_hash(value, label):
        return value
    text = f"{label[-MAX_KEY_LENGTH:]}: {value}"
    if not (spans := _find_key_spans(text, references)):
        return value
    offset = len(text) - len(value)
    spans = [(max(start - offset, 0), end - offset, mask) for start, end, mask in spans if end > offset]
    return _replace_spans(value, spans, len(value))


def mask_key_in_payee(payee: str) -> str:
    """Mask a key that was given in place of a payee. Of the key formats, only 32 bytes in hex is also an address."""
    is_address = len(payee) in (64, 66) and payee.isalnum()
    return payee if is_address else str(mask_key_material(payee))


def _is_labelled_hash(value: str, label: str) -> bool:
    """A fast path for the hashes that every record has."""
    digits = value.removeprefix("0x").removeprefix("sha256:")
    return len(digits) == 64 and digits.isalnum() and _is_public_key_name(label[-MAX_KEY_LENGTH:])


@lru_cache(maxsize=256)
def _is_public_key_name(name: str) -> bool:
    return is_public_label(f"{name}:")


def _is_key_container(container: JsonObject | list[Json], label: str) -> bool:
    if len(container) == 32 and _is_byte_array(container):
        return not is_public_label(f"{label}:")
    items = container.values() if isinstance(container, dict) else container
    words = [item for item in items if type(item) is str and len(item) < 16]
    if len(words) < MIN_PHRASE_WORDS:
        return False
    text = " ".join(words)
    return any(scan_seed_phrases(text, split_ascii_words(text)))


def _find_key_spans(text: str, references: Collection[str]) -> list[SecretSpan]:
    if len(text) < _MIN_LATIN_KEY_LENGTH and text.isascii():
        return []
    if "\x1b" in text or ("\\" in text and "\\u001b" in text):  # A color code would join the token that follows it.
        text = re.sub(r"(?:\x1b|\\+u001b)\[[\d;]{0,20}m", lambda match: " " * len(match[0]), text)
    spans = list(scan_private_keys(text, references)) if can_hold_private_key(text) else []
    words = split_ascii_words(text)
    if can_hold_seed_phrase(words):
        spans += scan_seed_phrases(text, words)
    if can_hold_translated_phrase(text):
        spans += scan_translated_phrases(text, words)
    return spans


def redact_text_prefix(text: str, length: int, references: Collection[str] = ()) -> str:
    """Return the first `length` characters of the redacted `text`, scanning little more than those."""
    scan_length = length
    while True:
        window = text[: scan_length + _LOOKAHEAD_LENGTH]
        scanners = None if window in _texts_without_secrets else select_scanners(window)
        spans = (_find_spans(window, scanners) if scanners else []) + _find_key_spans(window, references)
        start = _replace_spans(window, spans, scan_length) if spans else window[:scan_length]
        if len(start) >= length or scan_length >= min(len(text), _MAX_SCAN_LENGTH):
            return start[:length]
        scan_length *= 2


def redact_json_prefix(value: Json, length: int, references: Collection[str] = ()) -> str:
    """Return the first `length` characters of the redacted `value` as JSON, without scanning long strings in full."""
    if length >= _MIN_LATIN_KEY_LENGTH and _is_too_small_for_keys(value):  # Nor does it need truncation.
        return encode_json(redact_json(value))[:length]
    return encode_json(mask_key_material(redact_json(_truncate_json(value, length, references)), references))[:length]


def _is_too_small_for_keys(value: Json) -> bool:
    if type(value) is not dict and type(value) is not list:
        return type(value) is not str or (len(value) < _MIN_LATIN_KEY_LENGTH and value.isascii())
    if len(value) >= MIN_PHRASE_WORDS:
        return False
    for item in (*value, *value.values()) if type(value) is dict else value:
        if type(item) is str:
            if len(item) >= _MIN_LATIN_KEY_LENGTH or not item.isascii():
                return False
        elif item and not _is_too_small_for_keys(item):
            return False
    return True


def sanitize_url(url: str) -> str:
    """Return `url` without credentials, query, fragment or an API key in its path."""
    scheme, separator, rest = url.strip().partition("://")
    if not separator or not scheme.replace("+", "").isalnum():
        scheme, separator, rest = "", "", url.strip()
    authority = rest.partition("/")[0].partition("?")[0].partition("#")[0]
    _, colon, port = authority.rpartition("]")[2].partition(":")
    if "@" in authority:
        rest = rest[authority.rindex("@") + 1 :]
    elif colon and not port.isdigit():  # A password with a raw "/", "?" or "#" in it.
        rest = rest.partition("@")[2] or rest
    for end in '?#" \n\t':
        rest = rest.partition(end)[0]
    return scheme + separator + redact_text("://" + rest)[3:]


def is_key_export_command(command: str) -> bool:
    """Return whether `command`, or a tool of that name, prints an unlabelled secret."""
    return contains_any(command.replace("_", " "), _KEY_EXPORT_COMMANDS)


def _truncate_json(value: Json, length: int, references: Collection[str]) -> Json:
    if type(value) is str:
        return redact_text_prefix(value, length, references) if len(value) > length else value
    if type(value) is dict:
        return {key: _truncate_json(item, length, references) for key, item in value.items()}
    # Each item takes at least two characters, and a key pair is recognized by its 64 items.
    return (
        [_truncate_json(item, length, references) for item in value[: length // 2 + 65]]
        if type(value) is list
        else value
    )


def _redact_object(members: JsonObject) -> JsonObject:
    redacted: JsonObject = {}
    for key, item in members.items():
        try:
            kind = _plain_key_kinds[key]
        except KeyError:
            key, kind = _classify_member(key, members, redacted)
        if item is None:
            redacted[key] = None
        elif kind is not None:
            redacted[key] = _redact_by_kind(kind, item)
        elif type(item) is str:
            redacted[key] = item if item in _texts_without_secrets else redact_text(item)
        else:
            redacted[key] = redact_json(item)
    return redacted


def _classify_member(key: str, members: JsonObject, redacted: JsonObject) -> tuple[str, SecretKind | None]:
    """Return the key under which `redacted` stores a member of `members`, and the kind of its value."""
    if key in _LABELLED_KEYS:
        if members.keys().isdisjoint(_LABEL_KEYS):
            return key, classify_key(key)
        labels = (label for label in map(members.get, _LABEL_KEYS) if type(label) is str)
        return key, next(filter(None, map(classify_input_label, labels)), None) or classify_key(key)
    redacted_key = redact_text(key)
    kind = classify_key(redacted_key)
    if redacted_key != key:
        is_taken = redacted_key in redacted or redacted_key in members
        return f"{redacted_key} {len(redacted)}" if is_taken else redacted_key, kind
    if len(key) <= MAX_KEY_LENGTH:
        if len(_plain_key_kinds) >= _MAX_CACHE_SIZE:
            _plain_key_kinds.clear()
        _plain_key_kinds[key] = kind
    return key, kind


def _redact_by_kind(kind: SecretKind, item: Json) -> Json:
    if kind == "public" and type(item) is str:
        return item if item.isdigit() else redact_text(item)
    if item is None or item is True or item is False:
        return item
    if type(item) is dict or type(item) is list:
        if item and (kind in ALWAYS_SECRET_KINDS or (kind == "signature" and _is_byte_array(item))):
            return REDACTED
        if type(item) is list and kind != "public" and not _is_byte_array(item):
            return [_redact_by_kind(kind, member) for member in item]
        return redact_json(item)
    if kind == "endpoint":
        return redact_text(f"rpc {item}")[4:] if type(item) is str else item
    if kind == "public":
        return item
    if type(item) is not str and kind in ("token", "key"):
        return item
    return mask_value(kind, str(item)) or redact_json(item)


def _redact_list(items: list[Json]) -> Json:
    if len(items) == 64 and _is_byte_array(items):  # A Solana key pair.
        return REDACTED
    if len(items) in (12, 15, 18, 21, 24) and all(type(item) is str and item.isalpha() for item in items):
        phrase = " ".join(items)
        if (redacted_phrase := redact_text(phrase)) != phrase:
            return redacted_phrase
    if len(items) > 1 and _is_command_with_password(items):
        items = mask_password_arguments(items)
    redacted = []
    kind = None
    for item in items:
        redacted.append(redact_json(item) if kind is None else _redact_by_kind(kind, item))
        kind = classify_next_argument(item, is_pair=len(items) == 2) if type(item) is str else None
    return redacted


def _is_command_with_password(items: list[Json]) -> bool:
    """Return whether `items` may be the words of a command line that has a password."""
    if type(items[0]) is not str or " " in items[0] or not all(type(item) is str for item in items):
        return False
    line = " ".join(items)
    return can_hold_password_argument(line, line.lower())


def _is_byte_array(container: JsonObject | list[Json]) -> bool:
    """Return whether `container` is a JSON encoding of random bytes."""
    values = container.values() if isinstance(container, dict) else container
    return all(type(value) is int and 0 <= value < 256 for value in values) and len(set(values)) > 16


def _find_spans(text: str, scanners: list[str]) -> list[SecretSpan]:
    return [span for scanner in scanners for span in SCANNERS[scanner](text)]


def _replace_spans(text: str, spans: list[SecretSpan], end: int) -> str:
    """Return `text[:end]` with each span replaced by its mask. Overlapping spans merge under the first mask."""
    pieces, position = [], 0
    for start, stop, mask in sorted(spans, key=lambda span: (span[0], -span[1], len(span[2]))):
        if start >= end:
            break
        if start >= position:
            pieces += [text[position:start], mask]
        position = max(position, stop)
    return "".join(pieces) + text[position:end]
