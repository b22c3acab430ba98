"""ISO 20022 cash management reports: camt.053 statements, and the same entries in camt.052 and camt.054."""

import io
from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from typing import Final
from xml.etree.ElementTree import Element, ParseError, iterparse

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import to_decimal
from owl_ledger.reconcile.model import ParsedRows, ParseOptions, RowOutcome, StatementRow
from owl_ledger.reconcile.statements.directions import classify_row

_OUTCOMES: Final[dict[str, RowOutcome]] = {"BOOK": "settled", "PDNG": "pending", "FUTR": "pending"}
_SIDES: Final = {"DBIT": "debit", "CRDT": "credit"}
# Bank transaction codes, by family or subfamily.
_MEANINGS: Final = {"CHRG": "fee", "FEES": "fee", "COMM": "fee", "FORX": "transfer", "SECU": "transfer"}
_REFERENCE_PATHS: Final = ("Refs/AcctSvcrRef", "Refs/EndToEndId", "Refs/TxId", "RmtInf/Strd/CdtrRefInf/Ref")


def parse_camt(data: bytes, options: ParseOptions) -> ParsedRows:
    if b"<!DOCTYPE" in data:
        raise InvalidInputError("A CAMT file has no DOCTYPE declaration.")
    rows: list[StatementRow] = []
    account = ""
    try:
        for _, element in iterparse(io.BytesIO(data.lstrip())):
            element.tag = element.tag.rpartition("}")[2]
            if element.tag == "Acct":
                account = _find_text(element, "Id/IBAN", "Id/Othr/Id")
            elif element.tag == "Ntry":
                rows += _parse_entry(element, len(rows) + 1, account)
                element.clear()
    except (ParseError, LookupError, ValueError) as error:
        raise InvalidInputError(f"The CAMT file is not valid XML: {error}.") from None
    return ParsedRows(rows, [], [])


def _find_text(element: Element, *paths: str) -> str:
    return next((text for path in paths if (text := (element.findtext(path) or "").strip())), "")


def _parse_entry(entry: Element, number: int, account: str) -> Iterator[StatementRow]:
    """Yield a row for each transaction of a batch whose amounts add up to the entry's, and otherwise one row."""
    amount_element, side = entry.find("Amt"), _SIDES.get(_find_text(entry, "CdtDbtInd"))
    amount = to_decimal(_find_text(entry, "Amt"))
    currency = "" if amount_element is None else amount_element.get("Ccy", "").upper()
    if amount is None or not currency or side is None:
        raise InvalidInputError(f"Entry {number} lacks a valid <Amt>, Ccy attribute or <CdtDbtInd>.")
    try:
        day = date.fromisoformat(_find_text(entry, "BookgDt/Dt", "BookgDt/DtTm", "ValDt/Dt", "ValDt/DtTm")[:10])
    except ValueError:
        raise InvalidInputError(f"Entry {number} lacks a valid <BookgDt> or <ValDt>.") from None
    status = _find_text(entry, "Sts/Cd", "Sts/Prtry", "Sts")
    is_reversal = _find_text(entry, "RvslInd") in ("true", "1") or entry.find(".//RtrInf") is not None
    codes = (_find_text(entry, f"BkTxCd/Domn/{path}") for path in ("Cd", "Fmly/SubFmlyCd"))
    meaning = "refund" if is_reversal else next((_MEANINGS[code] for code in codes if code in _MEANINGS), None)
    details = entry.findall("NtryDtls/TxDtls")
    amounts = [_find_detail_amount(detail, currency, side) for detail in details]
    parts = [([detail], part) for detail, part in zip(details, amounts, strict=True) if part]
    if len(parts) < max(len(details), 2) or sum(part for _, part in parts) != amount:
        parts = [(details, amount)]
    party = "Cdtr" if (side == "debit") != is_reversal else "Dbtr"
    account_paths = (f"RltdPties/{party}Acct/Id/IBAN", f"RltdPties/{party}Acct/Id/Othr/Id")
    for offset, (part_details, part_amount) in enumerate(parts):
        names = [_find_text(detail, f"RltdPties/{party}/Nm", f"RltdPties/{party}/Pty/Nm") for detail in part_details]
        remarks = [
            element.text or ""
            for detail in part_details
            for path in ("RmtInf/Ustrd", "AddtlTxInf")
            for element in detail.findall(path)
        ]
        references = [_find_text(detail, path) for detail in part_details[:1] for path in _REFERENCE_PATHS]
        row = StatementRow(
            number + offset,
            day,
            " ".join(" ".join(dict.fromkeys([*names, *remarks, _find_text(entry, "AddtlNtryInf")])).split()),
            part_amount,
            currency,
            outcome=_OUTCOMES.get(status, "pending"),
            references=tuple(
                text for text in (*references, _find_text(entry, "AcctSvcrRef")) if text not in ("", "NOTPROVIDED")
            ),
            counterparty=names[0] if len(names) == 1 else "",
            exclusion_reason="the reversal of a credit" if is_reversal and side == "debit" else "",
            question="" if status in _OUTCOMES else f"its status {status[:20]!r} does not say that money moved",
            account=account,
            counter_account=_find_text(part_details[0], *account_paths) if len(part_details) == 1 else "",
        )
        yield classify_row(row, side, meaning)


def _find_detail_amount(detail: Element, currency: str, side: str) -> Decimal | None:
    if _SIDES.get(_find_text(detail, "CdtDbtInd"), side) != side:
        return None
    elements = (detail.find(path) for path in ("Amt", "AmtDtls/TxAmt/Amt", "AmtDtls/InstdAmt/Amt"))
    texts = (element.text or "" for element in elements if element is not None and element.get("Ccy") == currency)
    return to_decimal(next(texts, "").strip())
