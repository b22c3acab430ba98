"""Parse amount literals: `5`, `"$1,250.00"`, `"0.01ether"`, `"2500 sats"`."""

import re
from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.detect.registry.assets import is_currency, resolve_asset
from owl_ledger.model.json_codec import Json
from owl_ledger.model.money import to_decimal, to_major_units

# Subunits, with their asset and exponent. "native" is the native asset of the EVM chain.
UNITS: Final = {
    "wei": ("native", 18), "gwei": ("native", 9), "ether": ("native", 0), "lamports": ("SOL", 9),
    "sat": ("BTC", 8), "sats": ("BTC", 8), "satoshi": ("BTC", 8), "satoshis": ("BTC", 8),
    "msat": ("BTC", 11), "msats": ("BTC", 11), "millisats": ("BTC", 11), "millisatoshis": ("BTC", 11),
    "drops": ("XRP", 6), "stroops": ("XLM", 7), "lovelace": ("ADA", 6), "tinybars": ("HBAR", 8), "mist": ("SUI", 9),
    "octas": ("APT", 8), "microalgos": ("ALGO", 6), "uatom": ("ATOM", 6), "uusdc": ("USDC", 6),
    "uosmo": ("OSMO", 6), "ujuno": ("JUNO", 6), "utia": ("TIA", 6), "nanoton": ("TON", 9), "yoctonear": ("NEAR", 24),
    "mbtc": ("BTC", 3), "paise": ("INR", 2), "kobo": ("NGN", 2), "pence": ("GBP", 2),
}  # fmt: skip
_CURRENCY_SIGNS: Final = {
    "$": "USD", "US$": "USD", "€": "EUR", "£": "GBP", "₹": "INR", "₦": "NGN", "₿": "BTC", "R$": "BRL", "A$": "AUD",
    "C$": "CAD", "CA$": "CAD", "AU$": "AUD", "HK$": "HKD", "NZ$": "NZD", "MX$": "MXN", "S$": "SGD", "¥": None,
}  # fmt: skip
CURRENCY_SIGN_PATTERN: Final = r"(?:US|CA|AU|HK|NZ|MX|[RACS])?\$|[€£₹₦₿¥]"
NUMBER_PATTERN: Final = r"\d(?:[\d,.']{0,90}\d)?"
SCALE_WORDS: Final = ("k", "m", "thousand", "million", "billion", "cents", "units", "micro", "base", "raw", "atomic")
_DATA_SIZES: Final = ("bytes", "kb", "mb", "gb", "tb", "pb", "kib", "mib", "gib", "tib", "pib")
_AMOUNT_PATTERN: Final = (
    rf"({CURRENCY_SIGN_PATTERN}|[A-Z]{{3,5}} )?\s?({NUMBER_PATTERN}(?:e-?\d+)?|\.\d+)"
    r"\s?([A-Za-z][\w.]{1,13}|[€£])?(?: \((.*)\))?\.?"
)


class ParsedAmount(NamedTuple):
    value: Decimal
    currency: str | None = None  # If the literal names one, `value` is in major units.
    is_integer: bool = False  # An integer without a currency, which may be in minor units.


def parse_amount_literal(value: Json) -> ParsedAmount | None:
    """Return None unless all of `value` is one amount."""
    number = to_decimal(value)
    if number is not None:
        return ParsedAmount(number, None, "." not in str(value) and number == number.to_integral_value())
    if not isinstance(value, str) or len(value) > 200 or " gas" in value:
        return None
    if value[:2] == "0x" and re.fullmatch(r"0x[0-9a-fA-F]{1,32}", value):
        return ParsedAmount(Decimal(int(value, 16)), None, True)
    match = re.fullmatch(_AMOUNT_PATTERN, value.strip())
    number = match and _parse_grouped_number(match[2])
    if not match or number is None:
        return None
    prefix, suffix = (match[1] or "").strip(), (match[3] or "").rstrip(".")
    if suffix.lower() in UNITS:
        symbol, exponent = UNITS[suffix.lower()]
        return ParsedAmount(to_major_units(number, exponent), symbol)
    is_denom = suffix.islower() and match.start(3) == match.end(2) and not is_currency(suffix)  # `5000uakt`
    if is_denom or suffix.lower() in SCALE_WORDS or suffix.lower() in _DATA_SIZES:
        return None
    if match[4] and not prefix and not suffix:  # `500000 (0.5 USDC)`
        annotation = parse_amount_literal(match[4])
        return (
            annotation
            if annotation and get_significant_digits(annotation.value) == get_significant_digits(number)
            else parse_amount_literal(match[2])
        )
    name = _CURRENCY_SIGNS.get(suffix, suffix) or _CURRENCY_SIGNS.get(prefix, prefix)
    currency = resolve_asset(name, None).symbol if name and name.lower() not in ("token", "total", "each") else None
    currency = currency or _CURRENCY_SIGNS.get(prefix)
    if currency in ("EUR", "BRL") and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", match[2]):
        return None  # In these locales, a point may be a thousands separator.
    return ParsedAmount(number, currency)


def get_significant_digits(value: Decimal) -> str:
    """Return the digits of `value` that a change of unit preserves."""
    return "".join(map(str, value.as_tuple().digits)).strip("0")


def _parse_grouped_number(text: str) -> Decimal | None:
    text = text.replace("'", ",")
    if "," not in text:
        return to_decimal(text)
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d+)?", text):
        return to_decimal(text.replace(",", ""))
    if re.fullmatch(r"\d+,\d\d?|[1-9]\d{0,2}(\.\d{3})+,\d\d?", text):
        return to_decimal(text.replace(".", "").replace(",", "."))
    return None


def convert_to_major_units(units: Decimal, decimals: int | None) -> Decimal | None:
    """Return None if `decimals` is unknown or `units` is fractional."""
    if decimals is None or not 0 <= decimals <= 36 or units != units.to_integral_value():
        return None
    return to_major_units(units, decimals)
