"""Payments as an xlsx workbook: a summary sheet, then typed rows in date order."""

from collections.abc import Iterator, Sequence
from datetime import date
from decimal import Decimal
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import xlsxwriter  # type: ignore[import-untyped]

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import describe_time_zone
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import FIAT_DECIMALS, Money, format_decimal
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import SECONDARY_BUCKETS, get_service_name
from owl_ledger.reports.conversion import RateTable
from owl_ledger.reports.export_rows import ExportRow, iterate_export_rows
from owl_ledger.reports.spending import summarize_total

MAX_SHEET_ROWS: Final = 1_048_575  # Below the header.
_MAX_SIGNIFICANT_DIGITS: Final = 15
_CHUNK_BYTES: Final = 1024 * 1024
# Labels and widths.
_PAYMENT_COLUMNS: Final = {
    "Date": 11, "Service": 28, "Payee": 24, "Amount": 14, "Currency": 9, "Counted as": 11, "Status": 11, "Agent": 14,
    "Tags": 20, "Note": 24, "Request": 36, "Reference": 24, "ID": 22, "Exact amount": 14,
}  # fmt: skip
_CONVERSION_COLUMNS: Final = {
    "Converted amount": 17,
    "Converted currency": 18,
    "Rate": 13,
    "Rate date": 11,
    "Rate source": 20,
}

type Cell = str | int | Decimal | Money | date | None


class _WorkbookWriter:
    """Writes each value with its explicit type, so that text never becomes a formula, a link or a number."""

    def __init__(self, workbook: Any) -> None:
        self._workbook = workbook
        self._bold = workbook.add_format({"bold": True})
        self._get_format = cache(lambda pattern: workbook.add_format({"num_format": pattern}))

    def add_sheet(self, name: str, widths: Sequence[int]) -> Any:
        sheet = self._workbook.add_worksheet(name)
        for index, width in enumerate(widths):
            sheet.set_column(index, index, width)
        return sheet

    def write_row(self, sheet: Any, row_index: int, cells: Sequence[Cell], *, is_header: bool = False) -> None:
        for column_index, cell in enumerate(cells):
            if cell is None or cell == "":
                continue
            if isinstance(cell, str):
                text = cell if cell.isascii() else cell.encode(errors="backslashreplace").decode()
                # XlsxWriter writes "<r>…</r>" as raw XML.
                text = f" {text}" if text.startswith("<r>") else text
                sheet.write_string(row_index, column_index, text[:32767], self._bold if is_header else None)
            elif isinstance(cell, Money):
                decimals = FIAT_DECIMALS.get(cell.currency, 2)
                decimals = min(max(decimals, len(format_decimal(cell.value).partition(".")[2])), 18)
                pattern = "#,##0" + "." * bool(decimals) + "0" * decimals
                sheet.write_number(row_index, column_index, cell.value, self._get_format(pattern))
            elif isinstance(cell, date) and cell.year >= 1900:
                sheet.write_datetime(row_index, column_index, cell, self._get_format("yyyy-mm-dd"))
            elif isinstance(cell, date):
                sheet.write_string(row_index, column_index, str(cell))
            else:
                sheet.write_number(row_index, column_index, cell)


def export_workbook(context: LedgerContext, query: PaymentQuery, rates: RateTable | None) -> Iterator[bytes]:
    totals = summarize_total(context, query, rates.target if rates else None)
    columns = _PAYMENT_COLUMNS | (_CONVERSION_COLUMNS if rates else {})
    with TemporaryDirectory(prefix="owl-") as directory:
        path = Path(directory, "payments.xlsx")
        with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": directory}) as workbook:
            writer = _WorkbookWriter(workbook)
            summary = writer.add_sheet("Summary", (34, 16, 12, 14, 12, 14, 22))
            for row_index, (cells, is_header) in enumerate(_iterate_summary_rows(totals, describe_time_zone(context))):
                writer.write_row(summary, row_index, cells, is_header=is_header)

            def add_payments_sheet(number: int) -> Any:
                sheet = writer.add_sheet("Payments" if number == 1 else f"Payments {number}", list(columns.values()))
                writer.write_row(sheet, 0, list(columns), is_header=True)
                sheet.freeze_panes(1, 0)
                return sheet

            sheet = add_payments_sheet(1)
            for index, row in enumerate(iterate_export_rows(context, query, rates)):
                sheet_index, row_index = divmod(index, MAX_SHEET_ROWS)
                if sheet_index and not row_index:
                    sheet = add_payments_sheet(sheet_index + 1)
                writer.write_row(sheet, row_index + 1, _build_payment_cells(row, rates))
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk


def _iterate_summary_rows(totals: JsonObject, zone_name: str) -> Iterator[tuple[Sequence[Cell], bool]]:
    converted = totals.get("converted")
    yield ("Total", "Amount", "Currency"), True
    if converted:
        target = converted["currency"]
        yield ("Spent, converted", Money(Decimal(converted["total"]), target), target), False
        for currency, amount in converted["unconverted"].items():
            yield ("Not converted: no rate", Money(Decimal(amount), currency), currency), False
    for bucket in ("spent", *SECONDARY_BUCKETS):
        for currency, amount in totals.get("totals" if bucket == "spent" else bucket, {}).items():
            signed = Decimal(amount).copy_negate() if bucket == "refund" else Decimal(amount)
            yield (bucket.capitalize(), Money(signed, currency), currency), False
    yield (), False
    yield ("Payments", totals["count"]), False
    yield ("Payments of unknown amount", totals["unknown_amounts"]), False
    yield ("Time zone", zone_name), False
    if converted and converted["rates"]:
        yield (), False
        yield ("Day", "Spent", "Currency", f"Rate in {converted['currency']}", "Rate date", "Source"), True
        for rate in converted["rates"]:
            day, rate_date = (date.fromisoformat(rate[key]) if rate[key] else None for key in ("date", "rate_date"))
            spent = Money(Decimal(rate["amount"]), rate["currency"])
            yield (day, spent, rate["currency"], Decimal(rate["rate"]), rate_date, rate["source"]), False


def _build_payment_cells(row: ExportRow, rates: RateTable | None) -> list[Cell]:
    exact = "" if row.amount is None else format_decimal(row.amount)
    cells: list[Cell] = [
        row.day or row.get_text("timestamp"),
        get_service_name(row.record),
        row.get_text("payee"),
        None if row.amount is None else Money(row.amount, row.currency),
        row.currency,
        row.bucket,
        row.get_text("status") + " (adjustment)" * bool(row.get_text("adjustment")),
        row.get_context_text("agent"),
        row.format_tags(),
        row.get_text("memo"),
        row.get_context_text("user_request"),
        row.get_text("tx_hash") or row.get_text("confirmation_id"),
        row.get_text("id"),
        exact if len(exact.replace(".", "").strip("-0")) > _MAX_SIGNIFICANT_DIGITS else "",
    ]
    if rates and row.rate and row.converted_amount is not None:
        rate_date = date.fromisoformat(row.rate_date) if row.rate_date else None
        cells += [row.converted_amount, rates.target, row.rate.value, rate_date, row.rate.source]
    return cells
