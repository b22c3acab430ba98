"""Exports as byte streams, in constant memory. No CSV cell is a formula."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import batched, chain
from typing import Final

import msgspec

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import iterate_activity, iterate_payments
from owl_ledger.model.errors import UsageError
from owl_ledger.model.json_codec import Json, JsonObject, encode_json
from owl_ledger.model.money import format_decimal
from owl_ledger.model.query import ActivityQuery, PaymentQuery
from owl_ledger.model.record import PaymentRecord, get_bucket, get_section
lazy from owl_ledger.reports.conversion import load_rate_table
lazy from owl_ledger.reports.export_rows import ExportRow, iterate_export_rows
lazy from owl_ledger.reports.journals import iterate_beancount, iterate_ofx
lazy from owl_ledger.reports.workbook import export_workbook

# Media types and file extensions.
EXPORT_FORMATS: Final = {
    "csv": ("text/csv", "csv"),
    "json": ("application/json", "json"),
    "xlsx": ("application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", "xlsx"),
    "beancount": ("text/plain", "beancount"),
    "ofx": ("application/x-ofx", "ofx"),
}
_CONVERSION_COLUMNS: Final = ",converted_amount,converted_currency,rate,rate_date,rate_source"
_BATCH_SIZE: Final = 500
_NEGATIVE_NUMBER: Final = re.compile(r"-[0-9]+(\.[0-9]+)?")
_NEEDS_QUOTES: Final = re.compile(r'[",;\t\r\n]')
_ACTIVITY_COLUMNS: Final = ("timestamp", "tool", "wallet", "chain", "status", "args", "result")
_PAYMENT_COLUMNS: Final = (
    "id,timestamp,service_name,service_url,amount,currency,chain,tx_hash,receipt_url,confirmation_id,skill,tool,"
    "execution_time_ms,failure_type,status,source,kind,counted_as,payee,idempotency_key,agent,session,user_request"
)


def export_payments(
    context: LedgerContext, query: PaymentQuery, format_name: str, currency: str | None = None
) -> Iterator[bytes]:
    """Encode the matching payments in one of EXPORT_FORMATS. With `currency`, add each amount converted to it."""
    rates = load_rate_table(context, currency)
    match format_name:
        case "json" if rates:
            rows = iterate_export_rows(context, query, rates)
            return encode_json_array({**row.record, "converted": _build_conversion(row, rates.target)} for row in rows)
        case "json":
            return export_payments_json(context, query)
        case "csv":
            header = f"{_PAYMENT_COLUMNS},date,tags,note{_CONVERSION_COLUMNS if rates else ''}"
            format_line = partial(_format_export_line, currency=rates.target if rates else None)
            return chain(_encode_csv(header, iterate_export_rows(context, query, rates), format_line), [b"\n"])
        case "xlsx":
            return export_workbook(context, query, rates)
        case "beancount":
            return _encode_text(iterate_beancount(context, query, rates), "utf-8")
        case "ofx":
            return _encode_text(iterate_ofx(context, query, rates), "windows-1252")
    raise UsageError(f"The format is {format_name[:60]!r}: it must be one of {', '.join(EXPORT_FORMATS)}.")


def export_payments_csv(context: LedgerContext, query: PaymentQuery) -> Iterator[bytes]:
    """Encode stored values in recording order, for Spend Ledger's route."""
    return _encode_csv(
        _PAYMENT_COLUMNS, iterate_payments(context, query), lambda record: _join_cells(_list_payment_values(record))
    )


def export_payments_json(context: LedgerContext, query: PaymentQuery) -> Iterator[bytes]:
    return encode_json_array(iterate_payments(context, query))


def export_activity_csv(context: LedgerContext, query: ActivityQuery, limit: int | None = None) -> Iterator[bytes]:
    return encode_activity_csv(iterate_activity(context, query, limit=limit))


def encode_activity_csv(rows: Iterable[JsonObject]) -> Iterator[bytes]:
    return _encode_csv(",".join(_ACTIVITY_COLUMNS), rows, _format_activity_line)


def export_activity_json(context: LedgerContext, query: ActivityQuery, limit: int | None = None) -> Iterator[bytes]:
    return encode_json_array(iterate_activity(context, query, limit=limit))


def _encode_text(parts: Iterable[str], encoding: str) -> Iterator[bytes]:
    return ("".join(batch).encode(encoding, errors="replace") for batch in batched(parts, _BATCH_SIZE, strict=False))


def encode_json_array(rows: Iterable[Json]) -> Iterator[bytes]:
    """Encode with an indent of 2 and a final newline."""
    opening = b"["
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        try:
            text = msgspec.json.format(encode_json(list(batch)).encode())
        except msgspec.DecodeError:  # msgspec rejects an escaped lone surrogate.
            text = encode_json(list(batch), indent=True).encode()
        yield opening + text[1:-2]
        opening = b","
    yield b"[]\n" if opening == b"[" else b"\n]\n"


def _encode_csv[T](header: str, rows: Iterable[T], format_line: Callable[[T], str]) -> Iterator[bytes]:
    yield header.encode()
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        yield "".join(f"\n{format_line(row)}" for row in batch).encode(errors="backslashreplace")


def _escape_cell(value: Json) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    text = value if type(value) is str else "" if value is None else encode_json(value).strip('"')
    if text.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")) and not _NEGATIVE_NUMBER.fullmatch(text):
        text = f"'{text}"
    return text if text.isprintable() else text.replace("\0", "\\0").replace("\x1b", "\\x1b")


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _join_cells(values: Iterable[Json]) -> str:
    return ",".join(['""' if value is None else _quote_cell(_escape_cell(value)) for value in values])


def _build_conversion(row: ExportRow, currency: str) -> JsonObject | None:
    if row.rate is None or row.converted_amount is None:
        return None
    amount, rate = format_decimal(row.converted_amount), format_decimal(row.rate.value)
    return {"value": amount, "currency": currency, "rate": rate, "rate_date": row.rate_date, "source": row.rate.source}


def _format_export_line(row: ExportRow, currency: str | None) -> str:
    signed_amount = f"{row.amount:f}" if row.amount and row.bucket == "refund" else None
    values = [
        *_list_payment_values(row.record, signed_amount),
        str(row.day or ""),
        row.format_tags(),
        row.get_text("memo"),
    ]
    if currency:
        conversion = _build_conversion(row, currency)
        values += conversion.values() if conversion else [None] * _CONVERSION_COLUMNS.count(",")
    return _join_cells(values)


def _list_payment_values(record: PaymentRecord, signed_amount: str | None = None) -> tuple[Json, ...]:
    get, service, amount, context = (
        record.get,
        *(get_section(record, name) for name in ("service", "amount", "context")),
    )
    return (
        *(get("id"), get("timestamp"), service.get("name"), service.get("url")),
        *(signed_amount or amount.get("value"), amount.get("currency"), amount.get("chain")),
        *(get("tx_hash"), get("receipt_url"), get("confirmation_id"), context.get("skill"), context.get("tool_name")),
        *(get("execution_time_ms"), get("failure_type"), get("status"), get("source")),
        *(get("kind") or "payment", get_bucket(record), get("payee"), get("idempotency_key")),
        *(context.get("agent"), context.get("session_key"), context.get("user_request")),
    )


def _format_activity_line(row: JsonObject) -> str:
    *names, args, result = (_escape_cell(row[name]) for name in _ACTIVITY_COLUMNS)
    return ",".join(
        [
            *(_quote_cell(name) if _NEEDS_QUOTES.search(name) else name for name in names),
            *map(_quote_cell, (args, result)),
        ]
    )
