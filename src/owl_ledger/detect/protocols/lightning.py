"""BOLT 11 invoices, which give a Lightning payment's amount and hash before it is made."""

import re
from decimal import Decimal
from hashlib import sha256
from typing import Final, NamedTuple

from owl_ledger.model.money import to_major_units

_BECH32_ALPHABET: Final = "qpzry9x8gf2tvdw0s3jn54khce6mua7l"
_INVOICE_PATTERN: Final = r"\bln(bcrt|bc|tbs|tb|sb)(?:(\d{1,20})([munp]?))?1([02-9ac-hj-np-z]{20,4000})\b"
_MULTIPLIER_EXPONENTS: Final = {"": 0, "m": 3, "u": 6, "n": 9, "p": 12}
_TIMESTAMP_LENGTH: Final = 7
_HASH_LENGTH: Final = 52  # Groups of five bits: 256, and 4 of padding.


class Invoice(NamedTuple):
    amount: Decimal | None  # In BTC.
    payment_hash: str | None
    test: bool


def find_invoice(text: str) -> Invoice | None:
    text = text.lower()
    match = re.search(_INVOICE_PATTERN, text) if "lnbc" in text or "lntb" in text or "lnsb" in text else None
    if not match:
        return None
    network, digits, multiplier, data = match.groups()
    amount = to_major_units(Decimal(digits), _MULTIPLIER_EXPONENTS[multiplier]) if digits else None
    return Invoice(amount, _decode_payment_hash(data), network != "bc")


def _decode_payment_hash(data: str) -> str | None:
    start = _TIMESTAMP_LENGTH
    while start + 3 + _HASH_LENGTH <= len(data):
        tag, length = data[start], _decode_bech32_integer(data[start + 1 : start + 3])
        if tag == "p" and length == _HASH_LENGTH:
            return f"{_decode_bech32_integer(data[start + 3 : start + 3 + length]) >> 4:064x}"
        start += 3 + length
    return None


def _decode_bech32_integer(groups: str) -> int:
    number = 0
    for character in groups:
        number = number << 5 | _BECH32_ALPHABET.index(character)
    return number


def compute_payment_hash(text: str) -> str | None:
    """Return the SHA-256 of a preimage in `text`. The preimage itself is a secret."""
    match = re.search(r"(?i)pre_?image\W{1,8}(?!0{64})([0-9a-f]{64})\b", text) if "mage" in text else None
    return sha256(bytes.fromhex(match[1])).hexdigest() if match else None
