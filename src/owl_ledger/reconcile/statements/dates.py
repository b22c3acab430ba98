"""Date columns. The order of day and month is determined once for the whole column."""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Final, NamedTuple

from owl_ledger.reconcile.model import ParseOptions
from owl_ledger.reconcile.statements.table import Column
from owl_ledger.reconcile.statements.vocabulary import MONTHS, normalize_label

_ORDERS: Final = ("dmy", "mdy", "ymd")
_TIME_OF_DAY: Final = re.compile(
    r"(?:t|[,.]?\s+(?:at |um |- )?)(\d\d?):(\d\d)(?::(\d\d)(?:[.,:]\d+)?)?\s*([ap]m)?"
    r"\s*(z|utc|gmt)?\s*(?:([+-]\d\d):?(\d\d)?)?\s*(?:[a-z]{2,4})?$"
)
_WEEKDAY: Final = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+")
_COMPACT_DATE: Final = re.compile(r"(\d{4})(\d\d)(\d\d)(?:\d{6}(?:\.\d+)?(?:\[.*\])?)?")
_DATE_FIELDS: Final = re.compile(
    r"(\d+|[^\W\d]+)(?:st|nd|rd|th)?\W+(?:de )?(\d+|[^\W\d]+)(?:st|nd|rd|th)?\W+(?:de )?(\d+)\.?"
)
_SPREADSHEET_EPOCH: Final = date(1899, 12, 30)


class RowDate(NamedTuple):
    day: date  # As written, or in the ledger's time zone if the cell gives an instant.
    instant: datetime | None = None


class _DateCandidates(NamedTuple):
    by_order: dict[str, date]
    utc_time: timedelta | None = None  # From midnight UTC of the written date, if the cell has a time zone.
    is_dotted: bool = False


def parse_dates(column: Column, options: ParseOptions, *, is_utc: bool = False) -> list[RowDate]:
    """With `is_utc`, or "UTC" in the column's name, a time without an offset is in UTC."""
    is_utc = is_utc or "utc" in column.name.lower()
    candidates: dict[str, _DateCandidates] = {}
    orders = [options.date_order] if options.date_order else ["dmy", "mdy"]
    for index, cell in enumerate(column.cells):
        if cell in candidates:
            continue
        candidate = candidates[cell] = _parse_cell(cell, is_utc)
        if not candidate.by_order:
            raise column.build_error(index, "which is not a date such as 2026-03-14")
        orders = [order for order in orders if order in candidate.by_order]
        if not orders:
            expected = f"--date-order {options.date_order}" if options.date_order else "the date order of earlier lines"
            raise column.build_error(index, f"which does not fit {expected}")
    dates = {}
    for cell, (by_order, utc_time, is_dotted) in candidates.items():
        day = by_order[orders[0]]
        if day != by_order[orders[-1]] and not is_dotted:  # Dotted dates put the day first in every locale.
            raise column.build_error(
                column.cells.index(cell),
                "and no date in the file distinguishes day from month. Give --date-order dmy or --date-order mdy",
            )
        instant = None if utc_time is None else datetime.combine(day, time.min, UTC) + utc_time
        dates[cell] = RowDate(instant.astimezone(options.zone).date() if instant else day, instant)
    return [dates[cell] for cell in column.cells]


def is_date(cell: str) -> bool:
    """Return whether `cell` is written as a date. A serial number or a Unix time could be any number."""
    is_number = re.fullmatch(r"\d{10}(\d{3})?|\d{5}([.,]\d+)?", cell)
    return len(cell) < 60 and not is_number and bool(_parse_cell(cell, False).by_order)


def _parse_cell(cell: str, is_utc: bool) -> _DateCandidates:
    text = unicodedata.normalize("NFKC", cell[:100]).lower().partition(" as of ")[0]
    try:
        if re.fullmatch(r"\d{10}(\d{3})?", text):
            day_count, seconds = divmod(int(text[:10]), 24 * 3600)
            return _DateCandidates(
                dict.fromkeys(_ORDERS, date(1970, 1, 1) + timedelta(day_count)), timedelta(0, seconds)
            )
        if re.fullmatch(r"[3-6]\d{4}([.,]\d+)?", text):
            return _DateCandidates(dict.fromkeys(_ORDERS, _SPREADSHEET_EPOCH + timedelta(int(text[:5]))))
        clock = _TIME_OF_DAY.search(text)
        text = text[: clock.start()] if clock else text
        return _DateCandidates(_parse_date_fields(text), _parse_utc_time(clock, is_utc) if clock else None, "." in text)
    except ValueError, KeyError:
        return _DateCandidates({})


def _parse_utc_time(clock: re.Match[str], is_utc: bool) -> timedelta | None:
    hour, minute, second, meridiem, utc_marker, offset_hours, offset_minutes = clock.groups("")
    hours = int(hour) % 12 + 12 * (meridiem == "pm") if meridiem else int(hour)
    if hours > 24 or int(minute) > 59:
        raise ValueError(clock[0])
    local_time = timedelta(hours=hours, minutes=int(minute), seconds=int(second or 0))
    if not local_time or not (is_utc or utc_marker or offset_hours):  # Exports pad a plain date with midnight.
        return None
    return local_time - timedelta(hours=int(offset_hours or 0), minutes=int(offset_hours[:1] + (offset_minutes or "0")))


def _parse_date_fields(text: str) -> dict[str, date]:
    if text[:1].isalpha() and (weekday := _WEEKDAY.match(text)):
        text = text[weekday.end() :]
    fields = (
        _COMPACT_DATE.fullmatch(text) or _DATE_FIELDS.fullmatch(text) or re.fullmatch(r"(\d\d)([a-z]{3})(\d+)", text)
    )
    if not fields:
        raise ValueError(text)
    first, second, third = fields.groups()
    if first.isalpha():
        return dict.fromkeys(_ORDERS, _build_date(third, first, second))
    if len(first) == 4:
        return dict.fromkeys(_ORDERS, _build_date(first, second, third))
    if second.isalpha():
        return dict.fromkeys(_ORDERS, _build_date(third, second, first))
    by_order = {}
    for order, parts in zip(_ORDERS, ((third, second, first), (third, first, second), fields.groups()), strict=True):
        with suppress(ValueError):
            by_order[order] = _build_date(*parts)
    return by_order


def _build_date(year: str, month: str, day: str) -> date:
    full_year = int(year) + (len(year) == 2) * (2000 if int(year) < 70 else 1900)
    if not 1970 <= full_year < 3000 or max(len(day), len(month) * month.isdigit()) > 2:
        raise ValueError(year)
    return date(full_year, MONTHS[normalize_label(month)] if month.isalpha() else int(month), int(day))
