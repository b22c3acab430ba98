"""OFX and QFX. Version 1 is SGML, whose leaf elements have no end tags; version 2 is XML.

The maintained OFX library is under the GPL, so this module has its own tokenizer.
"""

import html
import re
from collections.abc import Iterator
from typing import Final

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.reconcile.model import ParsedRows, ParseOptions, SkippedRow, StatementRow
from owl_ledger.reconcile.statements.amounts import parse_amounts, parse_currencies, require_amounts
from owl_ledger.reconcile.statements.dates import parse_dates
from owl_ledger.reconcile.statements.directions import OWN_TRANSFER_REASON, classify_row
from owl_ledger.reconcile.statements.table import Column, decode_text

_TAG: Final = re.compile(r"<(/?)([\w.]+)\s*/?>\s*(?:<!\[CDATA\[(.{0,2000}?)\]\]>|([^<]*))", re.DOTALL)
_TRANSACTION_TAGS: Final = ("STMTTRN", "STMTTRNP")  # Posted and pending.
_DEBIT_TYPES: Final = frozenset({"DEBIT", "POS", "ATM", "CHECK", "DIRECTDEBIT", "FEE", "SRVCHG"})
_CREDIT_TYPES: Final = frozenset({"CREDIT", "DEP", "DIRECTDEP"})


def parse_ofx(data: bytes, options: ParseOptions) -> ParsedRows:
    # Many files declare a code page and contain UTF-8, so the declaration applies only to invalid UTF-8.
    declared = re.search(rb"CHARSET:\s*1252|(?i:8859-1|windows-1252)", data[:1000])
    is_legacy = declared and options.encoding == ParseOptions().encoding and "\ufffd" in data.decode(errors="replace")
    text = decode_text(data, "windows-1252" if is_legacy else options.encoding)
    if "</OFX>" not in text[-2000:].upper():
        raise InvalidInputError("The OFX file is truncated: it has no </OFX>. Download it again.")
    transactions = list(_iterate_transactions(text))
    numbers = list(range(1, len(transactions) + 1))

    def get_column(tag: str) -> Column:
        return Column(f"<{tag}>", [fields.get(tag, "") for fields in transactions], numbers)

    posted = get_column("DTPOSTED")
    dates = parse_dates(posted._replace(cells=[cell[:8] for cell in posted.cells]), options)
    amount_column = get_column("TRNAMT")
    # OFX has no thousands separator, and allows either decimal mark.
    default_mark = "," if any("," in cell for cell in amount_column.cells) else "."
    (parsed_amounts,) = parse_amounts(amount_column, mark=options.decimal_mark, default_mark=default_mark)
    amounts = require_amounts(amount_column, parsed_amounts)
    currencies = parse_currencies(get_column("CURDEF"), amounts, options.currency)
    types = [cell.upper() for cell in get_column("TRNTYPE").cells]
    debit_signs = {
        amount.value < 0 for amount, kind in zip(amounts, types, strict=True) if kind in _DEBIT_TYPES and amount.value
    }
    is_unsigned = debit_signs == {False}  # Against the specification, some banks give the direction only by type.
    rows = []
    for index, fields in enumerate(transactions):
        name, memo, kind = fields.get("NAME", ""), fields.get("MEMO", ""), types[index]
        side = "debit" if (amounts[index].value < 0) == (options.spent != "positive") else "credit"
        if is_unsigned and not options.spent:
            side = "debit" if kind in _DEBIT_TYPES else "credit" if kind in _CREDIT_TYPES else ""
        row = StatementRow(
            index + 1,
            dates[index].day,
            (memo if memo.startswith(name) else f"{name} {memo}").strip() or kind,
            amounts[index].value.copy_abs(),
            currencies[index],
            outcome="pending" if "STMTTRNP" in fields or kind == "HOLD" else "settled",
            references=tuple(fields[tag] for tag in ("FITID", "REFNUM") if len(fields.get(tag, "")) > 5),
            counterparty=name,
            question="it corrects an earlier transaction" if fields.get("CORRECTFITID") else "",
            account=fields["ACCTFROM"],
            counter_account=fields.get("ACCTID", ""),
        )
        rows.append(classify_row(row, side, "fee" if kind in ("FEE", "SRVCHG") else None))
    trade_count = len(re.findall("<INVTRAN>", text, re.IGNORECASE))
    return ParsedRows(rows, [SkippedRow(0, "an investment transaction", OWN_TRANSFER_REASON)] * trade_count, [])


def _iterate_transactions(text: str) -> Iterator[dict[str, str]]:
    """Yield each transaction's leaf elements by tag. CURDEF is the currency of its TRNAMT."""
    fields: dict[str, str] | None = None
    default_currency = account = ""
    for match in _TAG.finditer(text):
        is_end, tag, value = match[1], match[2].upper(), (match[3] or html.unescape(match[4] or "")).strip()
        if fields is not None and (tag in _TRANSACTION_TAGS or (is_end and tag in ("BANKTRANLIST", "OFX"))):
            # CURSYM is the currency of TRNAMT inside CURRENCY, and that of a foreign price inside ORIGCURRENCY.
            currency = fields.get("CURSYM") if "CURRENCY" in fields else None
            yield {"DTPOSTED": fields.get("DTTRAN", "")} | fields | {"CURDEF": currency or default_currency}
            fields = None
        if is_end:
            continue
        if tag in _TRANSACTION_TAGS:
            fields = {tag: "", "ACCTFROM": account}
        elif fields is not None:
            fields.setdefault(tag, value)
        elif tag == "ACCTID":
            account = value
        elif tag == "CURDEF":
            default_currency = value
        elif tag == "SEVERITY" and value.upper() == "ERROR":
            raise InvalidInputError("The OFX file is the bank's error response, not a statement. Download it again.")
