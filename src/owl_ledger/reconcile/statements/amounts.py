"""Amount and currency columns. The decimal mark is determined once for all amount columns."""

import re
import unicodedata
from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.detect.registry.assets import is_currency, resolve_asset
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import FIAT_DECIMALS, to_decimal
from owl_ledger.reconcile.statements.table import Column
from owl_ledger.reconcile.statements.vocabulary import CURRENCY_SYMBOLS

_UNIT: Final = "|".join([*map(re.escape, sorted(CURRENCY_SYMBOLS, key=len, reverse=True)), "[A-Za-z]{3,6}"])
_AMOUNT: Final = re.compile(
    rf"(?P<lead>[-+(]?) *(?P<before>{_UNIT})? *(?P<sign>[-+(]?) *"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?)(?P<exponent>[eE][-+]?\d{1,2})?"
    rf" ?(?P<trail>[-+)]?) ?(?P<after>{_UNIT})? ?(?P<close>[-)]?) ?(?P<side>(?i:[CD]R|DB)|[CDSH])?",
    re.ASCII,
)
_ASCII_PUNCTUATION: Final = str.maketrans({"−": "-", "–": "-", "’": "'", "\u200e": "", "\u200f": ""})
_DIGITS_BY_DECIMAL_MARK: Final = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}([{other}' ]\d{{2,3}})*[{other}' ]\d{{3}})([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}
_NOT_AN_AMOUNT: Final = "which is not an amount such as -12.50"


class SignedAmount(NamedTuple):
    value: Decimal
    currency: str | None = None  # If the cell names one.
    side: str = ""  # "debit" or "credit", if the cell or its column states it.
    has_plus_sign: bool = False


def parse_amounts(
    *columns: Column, mark: str | None, default_mark: str | None = None, is_integral: bool = False
) -> list[list[SignedAmount | None]]:
    """Return each column's amounts, with None for an empty cell. `default_mark` applies if the cells are ambiguous."""
    mark = mark or _detect_decimal_mark(columns, default_mark, is_integral)
    parsed_columns = []
    for column in columns:
        amounts: dict[str, SignedAmount | None] = {}
        for index, cell in enumerate(column.cells):
            if cell not in amounts:
                amounts[cell] = None if cell in ("", "-", "--") else _parse_amount(column, index, mark)
        parsed_columns.append([amounts[cell] for cell in column.cells])
    return parsed_columns


def has_only_integral_currencies(currencies: Column, default: str | None) -> bool:
    """Return whether no currency has decimals, in which case 1,500 and 1.500 are both thousands."""
    return all(FIAT_DECIMALS.get(cell.upper() or default or "") == 0 for cell in set(currencies.cells))


def match_amount(cell: str) -> re.Match[str] | None:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_ASCII_PUNCTUATION)
    match = (
        _AMOUNT.fullmatch(cell.removeprefix("'")) if len(cell) < 200 and cell.count("(") == cell.count(")") else None
    )
    if match is None or "".join(match.group("lead", "sign", "trail", "close")) not in ("", "+", "-", "()", "(-)"):
        return None
    unit = match["before"] or match["after"]
    return match if not unit or unit in CURRENCY_SYMBOLS or is_currency(unit) or unit.isupper() else None


def _detect_decimal_mark(columns: tuple[Column, ...], default_mark: str | None, is_integral: bool) -> str:
    """Return the mark of the first cell that has only one reading."""
    ambiguous_cell = None
    for column in columns:
        for index, cell in enumerate(column.cells):
            match = match_amount(cell) if "." in cell or "," in cell else None
            if match is None:
                continue
            marks = [mark for mark, digits in _DIGITS_BY_DECIMAL_MARK.items() if digits.fullmatch(match["digits"])]
            if len(marks) == 1:
                return marks[0]
            if marks and {".", ","} & set(match["digits"]):
                ambiguous_cell = ambiguous_cell or (column, index)
    if ambiguous_cell and is_integral:
        return "." if "," in ambiguous_cell[0].cells[ambiguous_cell[1]] else ","
    if ambiguous_cell and not default_mark:
        reason = "and no amount in the file distinguishes thousands from decimals. Give --decimal-mark '.' or ','"
        raise ambiguous_cell[0].build_error(ambiguous_cell[1], reason)
    return default_mark or "."


def _parse_amount(column: Column, index: int, mark: str) -> SignedAmount:
    match = match_amount(column.cells[index])
    if match is None:
        raise column.build_error(index, _NOT_AN_AMOUNT)
    if not _DIGITS_BY_DECIMAL_MARK[mark].fullmatch(match["digits"]):
        raise column.build_error(index, f"which is not an amount with the decimal mark {mark!r} (see --decimal-mark)")
    integer, _, fraction = match["digits"].partition(mark)
    value = to_decimal(f"{''.join(filter(str.isdigit, integer))}.{fraction}{match['exponent'] or ''}")
    if value is None:
        raise column.build_error(index, _NOT_AN_AMOUNT)
    unit = match["before"] or match["after"] or "$"
    currency = CURRENCY_SYMBOLS[unit] if unit in CURRENCY_SYMBOLS else resolve_asset(unit, None).symbol
    sign = "".join(match.group("lead", "sign", "trail", "close"))
    side = "" if not match["side"] else "debit" if match["side"][0] in "DdS" else "credit"
    return SignedAmount(value if sign in ("", "+") else value.copy_negate(), currency or None, side, sign == "+")


def parse_currency_label(label: str) -> str | None:
    """Return the code of a known currency's code or symbol, "" for an ambiguous symbol, and None for other text."""
    return CURRENCY_SYMBOLS.get(label, label.upper() if label.upper() in FIAT_DECIMALS else None)


def parse_currencies(column: Column, amounts: list[SignedAmount], default: str | None) -> list[str]:
    """Return each row's currency: from `column`, else from its amount cell, else `default`."""
    currencies = []
    for index, (cell, amount) in enumerate(zip(column.cells, amounts, strict=True)):
        code = CURRENCY_SYMBOLS.get(cell, unicodedata.normalize("NFKC", cell).upper())
        code = "GBX" if cell == "GBp" else code  # Both mean pence.
        if code and not re.fullmatch("[0-9]?[A-Z][A-Z0-9]{1,9}", code):
            raise column.build_error(index, "which is not a currency code such as USD")
        if code and amount.currency not in (None, code):
            raise column.build_error(index, f"but the amount is in {amount.currency}")
        currency = code or amount.currency or default
        if not currency:
            raise InvalidInputError(
                f"Line {column.lines[index]} names no currency. Give it, as in --currency USD, "
                "or name its column with --column currency=NAME."
            )
        currencies.append(currency)
    return currencies


def require_amounts(column: Column, amounts: list[SignedAmount | None]) -> list[SignedAmount]:
    if None in amounts:
        raise column.build_error(amounts.index(None), "and a row needs an amount")
    return [amount for amount in amounts if amount]
