"""Exact amounts. A value always has its currency, and is never a float."""

from decimal import Context, Decimal, Inexact, InvalidOperation
from typing import Final, NamedTuple

from owl_ledger.model.errors import UsageError

# A uint256 has 78 digits. The default context silently rounds to 28.
MAX_DIGITS: Final = 80
EXACT: Final = Context(prec=8 * MAX_DIGITS, traps=[Inexact, InvalidOperation])
ZERO: Final = Decimal(0)

_ISO_4217_CODES: Final = {
    0: "BIF CLP DJF GNF ISK JPY KMF KRW PYG RWF UGX VND VUV XAF XOF XPF",
    2: """AED AFN ALL AMD AOA ARS AUD AWG AZN BAM BBD BDT BMD BND BOB BRL BSD BTN BWP BYN BZD CAD CDF CHF CNY COP
        CRC CUP CVE CZK DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS GIP GMD GTQ GYD HKD HNL HTG HUF IDR ILS INR IRR
        JMD KES KGS KHR KPW KYD KZT LAK LBP LKR LRD LSL MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN NAD NGN
        NIO NOK NPR NZD PAB PEN PGK PHP PKR PLN QAR RON RSD RUB SAR SBD SCR SDG SEK SGD SHP SLE SOS SRD SSP STN SVC SYP
        SZL THB TJS TMT TOP TRY TTD TWD TZS UAH USD UYU UZS VES WST XCD XCG YER ZAR ZMW ZWG""",
    3: "BHD IQD JOD KWD LYD OMR TND",
}
FIAT_DECIMALS: Final = {code: decimals for decimals, codes in _ISO_4217_CODES.items() for code in codes.split()}


class Money(NamedTuple):
    value: Decimal  # Major units.
    currency: str  # An ISO 4217 code or a token's symbol, in upper case.

    def __str__(self) -> str:
        return f"{format_decimal(self.value)} {self.currency}"


def to_decimal(value: object) -> Decimal | None:
    """Return `value` as an amount, or None unless it is a plain, finite, non-negative number."""
    if type(value) is str and len(value) < MAX_DIGITS and value.isascii() and value.replace(".", "", 1).isdigit():
        return Decimal(value)  # Fast path.
    if isinstance(value, bool) or not isinstance(value, str | int | float | Decimal):
        return None
    if isinstance(value, str) and ("_" in value or not value.isascii()):
        return None
    try:
        number = Decimal(repr(value) if isinstance(value, float) else value)
    except InvalidOperation:
        return None
    if not number.is_finite() or number < 0 or number.adjusted() >= MAX_DIGITS:
        return None
    return number.copy_abs() if int(number.as_tuple().exponent) >= -MAX_DIGITS else None


def parse_amount(value: object, field_name: str = "amount") -> Decimal:
    number = to_decimal(value)
    if number is None:
        raise UsageError(
            f"{field_name} is {str(value)[:60]!r}: it must be a number such as 0.05, "
            f"not negative, with at most {MAX_DIGITS} digits on each side of the point."
        )
    return number


def parse_money(text: str) -> Money:
    """Parse text such as `5 USDC`."""
    words = text.split()
    if len(words) != 2:
        raise UsageError(f'{text!r} is not an amount with its currency, such as "5 USDC".')
    return Money(parse_amount(words[0]), parse_currency(words[1]))


def parse_currency(text: str) -> str:
    code = text.strip().upper()
    if len(code) > 20 or not code.replace(".", "").replace("-", "").isalnum() or not any(map(str.isalpha, code)):
        raise UsageError(f"{text[:60]!r} is not a currency: give a code such as USD or USDC.")
    return code


def format_decimal(value: Decimal) -> str:
    """Return the canonical text of `value`: no exponent and no trailing zeros."""
    text = f"{value:f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_amount(value: object, currency: str | None) -> str:
    """Pad `value` to the decimals of a fiat `currency`, as in 499.90. Never round. A non-number is returned as text."""
    text = str(value)
    number = to_decimal(text.removeprefix("-"))
    if number is None:
        return text
    integer, _, fraction = format_decimal(number).partition(".")
    fraction = fraction.ljust(FIAT_DECIMALS.get(currency or "", 0), "0")
    return f"{'-' * (text[0] == '-' and number != 0)}{integer}{'.' * bool(fraction)}{fraction}"


def to_major_units(units: Decimal, decimals: int) -> Decimal:
    return units.scaleb(-decimals, EXACT)
