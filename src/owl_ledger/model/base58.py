"""Base58, as Bitcoin and Solana use it."""

from typing import Final

BASE58_ALPHABET: Final = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"


def decode_base58(text: str) -> bytes:
    """Raise ValueError for a character outside BASE58_ALPHABET. The time is quadratic in the length of `text`."""
    number = 0
    for character in text:
        number = number * 58 + BASE58_ALPHABET.index(character)
    return bytes(len(text) - len(text.lstrip("1"))) + number.to_bytes((number.bit_length() + 7) // 8)
