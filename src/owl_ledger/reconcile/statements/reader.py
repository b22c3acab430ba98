"""Detect a statement's format from its content, and parse it."""

import re
from collections.abc import Callable
from datetime import date
from functools import partial
from pathlib import Path
from typing import Final

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.reconcile.model import ParsedRows, ParseOptions, Rail, Statement, skip_row
from owl_ledger.reconcile.statements import providers
from owl_ledger.reconcile.statements.bank import parse_bank_table
from owl_ledger.reconcile.statements.columns import score_header
from owl_ledger.reconcile.statements.explorers import parse_explorer_table
from owl_ledger.reconcile.statements.own_transfers import mark_own_transfers
from owl_ledger.reconcile.statements.table import Table, read_csv_tables, read_workbook_tables
from owl_ledger.reconcile.statements.vocabulary import StatementLayout, detect_layout
lazy from owl_ledger.reconcile.statements.camt import parse_camt
lazy from owl_ledger.reconcile.statements.mt940 import parse_mt940
lazy from owl_ledger.reconcile.statements.ofx import parse_ofx

MAX_FILE_BYTES: Final = 64 * 1024 * 1024
_RAILS: Final[dict[str, Rail]] = {
    "stripe_balance": "stripe",
    "stripe_payments": "stripe",
    "paypal": "paypal",
    "explorer": "chain",
}
_UNSUPPORTED_FORMATS: Final = {
    "a PDF": rb"%PDF",
    "QIF": rb"(\xef\xbb\xbf)?\s*!(Type|Account|Option)",
    "JSON": rb'(\xef\xbb\xbf)?\s*(\[\s*\{|\{\s*")',
    "HTML or an unknown XML format": rb"(\xef\xbb\xbf)?\s*<[?!a-zA-Z][^,;\n]*>",
}


def read_statement(path: Path, options: ParseOptions, is_recorded: Callable[[str], bool]) -> Statement:
    """`is_recorded` returns whether the ledger has a transaction hash."""
    try:
        layout, parsed = _parse_file(_read_bytes(path), options, is_recorded)
    except InvalidInputError as error:
        raise type(error)(f"{path}: {error}") from None
    if layout.parser == "bank":
        parsed = parsed._replace(rows=mark_own_transfers(parsed.rows, options))
    days = [row.day for row in parsed.rows] + [row.day for row in parsed.skipped if row.day]
    return Statement(
        layout.name,
        _RAILS.get(layout.parser, "bank"),
        [row for row in parsed.rows if row.amount != 0],
        parsed.skipped + [skip_row(row, "its amount is zero") for row in parsed.rows if row.amount == 0],
        min(days, default=date.max),
        max(days, default=date.min),
        next((row.chain for row in parsed.rows), options.chain),
        lists_refunds=layout.parser not in ("stripe_payments", "explorer"),
        is_sign_ambiguous=parsed.is_sign_ambiguous,
        is_sign_disputed=parsed.is_sign_disputed,
        fees=parsed.fees,
    )


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInputError(f"The file can't be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInputError(f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB: export a shorter period.")
    return data


def _parse_file(
    data: bytes, options: ParseOptions, is_recorded: Callable[[str], bool]
) -> tuple[StatementLayout, ParsedRows]:
    head, scorer = data[:4096], partial(score_header, options=options)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        tables = read_workbook_tables(data, options.sheet, scorer)
    elif re.search(rb"(?im)(^|>)\W*(OFXHEADER:|<OFX[>\s])", head):
        return StatementLayout("OFX statement"), parse_ofx(data, options)
    elif re.search(rb"<(\w+:)?BkToCstmr(Stmt|AcctRpt|DbtCdtNtfctn)", head):
        return StatementLayout("CAMT statement"), parse_camt(data, options)
    elif re.search(rb"[\r\n]:(25|60[FM]|61):", head):
        return StatementLayout("MT940 statement"), parse_mt940(data, options)
    else:
        for name, signature in _UNSUPPORTED_FORMATS.items():
            if re.match(signature, head):
                raise InvalidInputError(f"The file is {name}. Download it as CSV, xlsx, OFX, CAMT.053 or MT940.")
        tables = read_csv_tables(data, options.encoding, scorer)
    layouts = [detect_layout(table.header, options) for table in tables]
    if len({layout.parser for layout in layouts}) > 1:
        raise InvalidInputError("The file has exports of several providers. Reconcile each one separately.")
    sections = [
        _parse_table(table, layout, options, is_recorded) for table, layout in zip(tables, layouts, strict=True)
    ]
    return layouts[0], ParsedRows(
        [row for section in sections for row in section.rows],
        [row for section in sections for row in section.skipped],
        [row for section in sections for row in section.fees],
        any(section.is_sign_ambiguous for section in sections),
        any(section.is_sign_disputed for section in sections),
    )


def _parse_table(
    table: Table, layout: StatementLayout, options: ParseOptions, is_recorded: Callable[[str], bool]
) -> ParsedRows:
    match layout.parser:
        case "stripe_balance":
            return providers.parse_stripe_balance(table, options)
        case "stripe_payments":
            return providers.parse_stripe_payments(table, options)
        case "paypal":
            return providers.parse_paypal_activity(table, options)
        case "explorer":
            return parse_explorer_table(table, options, is_recorded)
    return parse_bank_table(table, layout, options)
