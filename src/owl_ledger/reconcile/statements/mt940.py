"""SWIFT MT940 statements."""

import io
import logging
import re
from datetime import date
from typing import Final

import mt940

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.reconcile.model import ParsedRows, ParseOptions, StatementRow
from owl_ledger.reconcile.statements.directions import classify_row
from owl_ledger.reconcile.statements.table import decode_text

_TEXT_FIELDS: Final = ("applicant_name", "purpose", "additional_purpose", "transaction_details", "extra_details")
_MEANINGS: Final = {"CHG": "fee", "COM": "fee", "FEX": "transfer", "SEC": "transfer", "RTI": "refund"}
# Some banks exceed the 16 characters of the customer reference, and the library then rejects a second line.
_LONG_REFERENCE: Final = re.compile(r"^(:61:[^\n/]{1,40}?[NFS][A-Z0-9 ]{3}[^\n/]{16})[^\n/]+(?=\n[^:])", re.MULTILINE)

logging.getLogger("mt940").setLevel(logging.CRITICAL)  # It logs each error that it also raises.


def parse_mt940(data: bytes, options: ParseOptions) -> ParsedRows:
    text = decode_text(data, options.encoding).replace("\r\n", "\n").replace("\r", "\n")
    if text.rfind(":61:") > max(text.rfind(":62"), text.rfind(":90")) and ":60" in text:
        raise InvalidInputError("The MT940 file is truncated: it has no closing balance (:62F:). Download it again.")
    try:
        # A string argument could be taken for a file name.
        statements = mt940.parse_statements(io.StringIO(_LONG_REFERENCE.sub(r"\1", text)), options=mt940.Options.all())
    except (RuntimeError, ValueError, ArithmeticError, LookupError) as error:
        detail = re.sub(r"<mt940[^>]*>", "a field", str(error.args[0] if error.args else error))
        raise InvalidInputError(f"The MT940 file is invalid: {detail[:200]}") from None
    rows: list[StatementRow] = []
    for statement, fields in ((parent, item.data) for parent in statements for item in parent):
        if "amount" not in fields:
            continue
        currency = fields["amount"].currency or options.currency
        if not currency:
            raise InvalidInputError(f"Transaction {len(rows) + 1} names no currency. Give it, as in --currency EUR.")
        mark = fields["status"].upper()
        # Lines of :86: wrap at 65 characters, also inside a word.
        details = " ".join(str(fields.get(name) or "") for name in _TEXT_FIELDS)
        details = re.sub(r"(?<=[^\n]{65})\n", "", details)
        references = (str(fields.get(name) or "").strip() for name in ("bank_reference", "customer_reference"))
        row = StatementRow(
            len(rows) + 1,
            date.fromordinal(fields["date"].toordinal()),
            " ".join(details.split()) or str(fields.get("customer_reference") or ""),
            fields["amount"].amount.copy_abs(),
            currency.upper(),
            references=tuple(text for text in references if len(text) > 5 and text != "NONREF"),
            counterparty=fields.get("applicant_name") or "",
            exclusion_reason="the reversal of a credit" if mark == "RC" else "",
            account=statement.data.get("account_identification") or "",
            counter_account=fields.get("applicant_iban") or "",
        )
        meaning = "refund" if mark == "RD" else _MEANINGS.get(str(fields.get("id"))[1:])
        rows.append(classify_row(row, "debit" if mark in ("D", "RC") else "credit", meaning))
    if len(rows) != (expected_count := len(re.findall(r"^\s*:61:", text, re.MULTILINE))):
        raise InvalidInputError(f"The MT940 file has {expected_count} :61: fields, of which {len(rows)} can be parsed.")
    return ParsedRows(rows, [], [])
