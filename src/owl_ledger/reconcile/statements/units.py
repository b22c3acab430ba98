"""Convert a table's amounts to the currency codes and major units of the ledger."""

from decimal import Decimal
from typing import Final

from owl_ledger.detect.parsing.identifiers import split_identifier
from owl_ledger.detect.registry.assets import resolve_asset
from owl_ledger.ledger.manual_entry import parse_typed_currency
from owl_ledger.model.errors import UsageError
from owl_ledger.model.money import FIAT_DECIMALS, Money, to_major_units
from owl_ledger.reconcile.statements.table import Column

# The currency and decimals of each code that names a subunit.
_SUBUNITS: Final = {
    **dict.fromkeys(("SAT", "SATS", "SATOSHI", "SATOSHIS"), ("BTC", 8)),
    **dict.fromkeys(("MSAT", "MSATS"), ("BTC", 11)),
    "GBX": ("GBP", 2),
    "ZAC": ("ZAR", 2),
}
_MINOR_UNIT_WORDS: Final = frozenset(("CENTS", "PENCE", "MINOR"))
_MAJOR_UNIT_WORDS: Final = frozenset(("DOLLARS", "POUNDS", "EUROS"))  # "Dollars and cents" are major units.


class UnitConverter:
    """Converts the values of one column, whose label may say that they are in minor units."""

    def __init__(self, column: Column) -> None:
        self._column = column
        words = [word.upper() for word in split_identifier(column.name)]
        self._is_minor = not _MINOR_UNIT_WORDS.isdisjoint(words) and _MAJOR_UNIT_WORDS.isdisjoint(words)
        self._label_subunit = next(filter(None, map(_SUBUNITS.get, words)), None)
        self._units: dict[str, tuple[str, int]] = {}

    def convert_amount(self, index: int, value: Decimal, code: str) -> Money:
        if code not in self._units:
            self._units[code] = _SUBUNITS.get(code) or self._resolve_unit(index, code)
        currency, decimals = self._units[code]
        return Money(to_major_units(value, decimals) if decimals else value, currency)

    def _resolve_unit(self, index: int, code: str) -> tuple[str, int]:
        try:
            currency = parse_typed_currency(resolve_asset(code, None).symbol or code)
        except UsageError:
            raise self._column.build_error(index, f"in {code!r}, which is not a currency code such as USD") from None
        if self._label_subunit:
            if self._label_subunit[0] != currency:
                raise self._column.build_error(index, f"but the column's unit is not a unit of {currency}")
            return self._label_subunit
        if self._is_minor and currency not in FIAT_DECIMALS:
            raise self._column.build_error(index, f"in minor units, whose size is not known for {currency}")
        return currency, FIAT_DECIMALS[currency] if self._is_minor else 0
