"""Find private keys that only their format identifies. Most such formats are also those of hashes and signatures.

A value is masked unless it is a payment's reference or its label says that it is public.
"""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from hashlib import sha256
from typing import Final
lazy from base64 import b32decode
lazy from binascii import crc_hqx

from owl_ledger.model.redact.matching import compile_pattern, find_matches
from owl_ledger.model.redact.prefilter import SecretSpan
from owl_ledger.model.redact.sensitive_keys import mask_with_digest, split_key
lazy from owl_ledger.model.base58 import decode_base58

# A token also starts after an escaped line break or a percent-encoded character.
_TOKEN: Final = r"(?:(?<![A-Za-z0-9\\%])|(?<=\\[nrt])|(?<=%[0-9A-F]{2}))[A-Za-z0-9]{50,200}+(?![A-Za-z0-9])"
_PREFIXED_HEX: Final = r"0x[0-9a-fA-F]{64}(?![0-9a-fA-F])"
_WRAPPED_HEX: Final = r"(?<![0-9a-f])[0-9a-f]{60}(?:\n|\\n)[0-9a-f]{4}(?![0-9A-Za-z])"  # 32 bytes from `xxd -p`.
_BASE64: Final = r"(?:(?<![\w+/\\])|(?<=\\n))(?:[A-Za-z0-9+/]{43}=|[A-Za-z0-9+/]{86}==)(?![\w=])"
_BYTE_ARRAY: Final = r"\[(?:(?:\s|\\n){0,20}+\d{1,3}+,){31}(?:\s|\\n){0,20}+\d{1,3}+(?:\s|\\n){0,20}+\]"
_KEY_TRIGGER: Final = r"[A-Za-z0-9]{50}|[A-Za-z0-9+/]{43}=|[A-Za-z0-9+/]{86}==|\[[\0- ?\\n\d,]{63}"
# 32 or 64 bytes in hex; with Stacks' suffix; in DER; 64 bytes in base58; Tezos; age; WIF; Stellar.
_KEY_FORMAT: Final = (
    r"(?:0[xX])?(?!0{24})(?:[0-9a-fA-F]{64}(?:01|[0-9a-fA-F]{64})?|(?i:302e|3030)020100[0-9a-fA-F]{86,90})"
    r"|[1-9A-HJ-NP-Za-km-z]{86,88}|(?:edsk|spsk|p2sk)\w+|1[02-9AC-HJ-NP-Z]{58}"
    r"|(?P<wif>[59KLc][1-9A-HJ-NP-Za-km-z]{50,51})|(?P<stellar>S[A-Z2-7]{55})"
)
_TRAILING_KEY_LABEL: Final = r"(?i)[ `'\"]{0,3}(?:is |\()(?:[\w']+ ){0,3}(?:private|secret|signing) key"
_LABEL_START: Final = r"""[\n;{&?]|,\s*(?=\\*["']|\w+$)|\s(?=--?\w)"""
_LABEL_LENGTH: Final = 80
_PUBLIC_LABELS: Final = frozenset(
    ("hash", "hashes", "txhash", "txid", "txids", "tx", "txn", "transaction", "digest", "checksum", "sha256", "sha512",
     "signature", "signatures", "sig", "address", "addresses", "pubkey", "commit", "receipt", "confirm", "topics")
)  # fmt: skip
# These also occur in sentences about a key, so they count only as the name of a field or flag.
_PUBLIC_FIELDS: Final = frozenset(
    ("to", "payee", "recipient", "destination", "id", "ref", "reference", "root", "nonce", "salt")
)
_PUBLIC_KEY_QUALIFIERS: Final = ("public", "pub", "idempotency")
_SECRET_WORDS: Final = frozenset(
    ("key", "keys", "private", "priv", "privkey", "privatekey", "secret", "seed", "pk", "sk", "password", "preimage")
)


def scan_private_keys(text: str, references: Collection[str]) -> Iterator[SecretSpan]:
    """`references` are the hashes, ids and payees of the call's payments, in lower case and without `0x`."""
    patterns = (
        [_WRAPPED_HEX, _TOKEN, _PREFIXED_HEX] + [_BASE64] * ("=" in text) + [_BYTE_ARRAY] * (text.count(",") > 30)
    )
    previous_end, is_previous_public = 0, False
    for match in find_matches("|".join(patterns), _KEY_TRIGGER, text):
        start, value = match.start(), match[0]
        if value.isalnum() and (glued := compile_pattern(_PREFIXED_HEX + "$").search(value)):  # As in `-k0x...`.
            start, value = start + glued.start(), glued[0]
        key_format = compile_pattern(_KEY_FORMAT).fullmatch(value)
        label = text[max(previous_end, start - _LABEL_LENGTH) : start]
        # The items of an array share its label.
        is_next_item = previous_end > 0 and "," in label and not label.replace("\\n", "").strip(" \n\\\"',")
        is_public = is_previous_public if is_next_item else is_public_label(label)
        is_public = is_public and not re.match(_TRAILING_KEY_LABEL, text[match.end() : match.end() + _LABEL_LENGTH])
        previous_end, is_previous_public = match.end(), is_public
        if key_format and _has_valid_checksum(key_format):
            is_public = False
        elif value.lower().removeprefix("0x") in references:
            is_public = True
        if not is_public and (key_format or not value.isalnum()) and len(set(value)) > 3:
            yield start, match.end(), mask_with_digest(value, 8)


def is_public_label(label: str) -> bool:
    """Return whether the text before a value names it as a hash, a signature or an address."""
    label = label.replace("\\n", "\n").replace("\\t", " ")
    name = label.rstrip(" \t\r\n\\\"'`*[(:=/#")
    separator = label[len(name) :]
    if not name[-1:].isalnum() and not name.endswith(("sha256-", "sha512-")):
        return False
    if "\n" in separator and ":" not in separator:
        return False
    return _is_public_name(compile_pattern(_LABEL_START).split(name)[-1], separator)


@lru_cache(maxsize=256)
def _is_public_name(name: str, separator: str) -> bool:
    words = split_key(name)
    words = words[:-1] if words[-1:] == ["is"] else words
    if words[-1:] == ["key"] and len(words) > 1:
        return words[-2] in _PUBLIC_KEY_QUALIFIERS
    if not words or not _SECRET_WORDS.isdisjoint(words):
        return False
    is_field = (":" in separator or "=" in separator or name.startswith("--")) and " " not in name.strip(" -*")
    return words[-1] in _PUBLIC_LABELS or (is_field and words[-1] in _PUBLIC_FIELDS)


def _has_valid_checksum(key_format: re.Match[str]) -> bool:
    """A checksum proves that the value is a key, whatever its label says."""
    if key_format["wif"]:
        data = decode_base58(key_format[0])
        return sha256(sha256(data[:-4]).digest()).digest()[:4] == data[-4:]
    if key_format["stellar"]:
        data = b32decode(key_format[0])
        return crc_hqx(data[:-2], 0).to_bytes(2, "little") == data[-2:]
    return False
