"""Payments as a Beancount journal and as an OFX bank statement."""

import html
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Final

from owl_ledger.detect.registry.assets import USD_STABLECOINS
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import sum_payments
from owl_ledger.log import get_logger
from owl_ledger.model.money import EXACT, FIAT_DECIMALS, ZERO, format_amount, format_decimal
from owl_ledger.model.query import PaymentQuery, Sum
from owl_ledger.model.record import get_service_name
from owl_ledger.reports.conversion import RateTable, round_amount
from owl_ledger.reports.export_rows import ExportRow, iterate_export_rows
from owl_ledger.reports.spending import compute_totals, format_amounts

_FUNDING_ACCOUNT: Final = "Assets:AgentFunds"
_ACCOUNTS: Final = {
    "spent": "Expenses:AgentPayments",
    "refund": "Expenses:AgentPayments",
    "collected": "Income:Collected",
    "unknown": "Assets:Unconfirmed",
    "unverified": "Assets:Unconfirmed",
}
_STATEMENT_BUCKETS: Final = ("spent", "refund", "collected")
_OFX_HEADER: Final = (
    "OFXHEADER:100\nDATA:OFXSGML\nVERSION:102\nSECURITY:NONE\nENCODING:USASCII\nCHARSET:1252\nCOMPRESSION:NONE\n"
    "OLDFILEUID:NONE\nNEWFILEUID:NONE\n\n"
)
_OFX_STATUS: Final = "<STATUS>\n<CODE>0\n<SEVERITY>INFO\n</STATUS>\n"


def _to_single_line(text: str) -> str:
    return text if text.isprintable() else "".join(character if character.isprintable() else " " for character in text)


def _quote_string(text: str) -> str:
    return '"' + _to_single_line(text).replace("\\", "\\\\").replace('"', '\\"') + '"'


def _format_commodity(currency: str) -> str:
    """Return a valid Beancount commodity: 1INCH becomes X1INCH."""
    name = re.sub(r"[^A-Z0-9._-]", "X", currency)[:22]
    name = name if re.match("[A-Z].", name) and name not in ("TRUE", "FALSE", "NULL") else f"X{name}"
    return name if name[-1].isalnum() else f"{name}X"


def iterate_beancount(context: LedgerContext, query: PaymentQuery, rates: RateTable | None) -> Iterator[str]:
    """Yield a balanced transaction for each payment. One that moved nothing, or has no amount or date, is a comment."""
    yield 'option "title" "Owl Ledger"\n\n'
    for account in dict.fromkeys([_FUNDING_ACCOUNT, *_ACCOUNTS.values()]):
        yield f"1970-01-01 open {account}\n"
    for row in iterate_export_rows(context, query, rates):
        payee, record_id = _quote_string(get_service_name(row.record)), _quote_string(row.get_text("id"))
        if row.amount is None or row.day is None or row.day.year < 1970 or row.bucket not in _ACCOUNTS:
            amount_text = _to_single_line(f"{'?' if row.amount is None else row.amount} {row.currency}")
            yield f"\n; {row.day} {record_id} {payee} {amount_text} is not posted (counted as {row.bucket})\n"
            continue
        metadata = {
            "payee-id": row.get_text("payee"),
            "reference": row.get_text("tx_hash") or row.get_text("confirmation_id"),
            "agent": row.get_context_text("agent"),
            "labels": row.format_tags(),
        }
        if rates and row.rate and row.converted_amount is not None and row.currency != rates.target:
            metadata["converted"] = f"{format_decimal(row.converted_amount)} {rates.target}"
            metadata["rate"] = f"{format_decimal(row.rate.value)} ({row.rate.source}, {row.rate_date})"
        amount, commodity = (
            row.amount.copy_negate() if row.bucket == "collected" else row.amount,
            _format_commodity(row.currency),
        )
        flag = "*" if row.bucket in _STATEMENT_BUCKETS else "!"
        narration = _quote_string(row.get_text("memo") or row.get_context_text("user_request"))
        yield (
            f"\n{row.day} {flag} {payee} {narration}\n  owl-id: {record_id}\n"
            + "".join(f"  {key}: {_quote_string(value)}\n" for key, value in metadata.items() if value)
            + f"  {_ACCOUNTS[row.bucket]}  {format_amount(amount, row.currency)} {commodity}\n"
            + f"  {_FUNDING_ACCOUNT}  {format_amount(EXACT.minus(amount), row.currency)} {commodity}\n"
        )


def iterate_ofx(context: LedgerContext, query: PaymentQuery, rates: RateTable | None) -> Iterator[str]:
    """Yield OFX 1.0.2, with a statement for each currency. With `rates`, all that has a rate is in one statement."""
    sums = sum_payments(context, query, by_day=True)
    accounts: dict[str, list[Sum]] = {}
    omitted = []
    for total in sums:
        is_convertible = rates and rates.find_rate(total.currency, total.day)
        account = rates.target if rates and is_convertible else total.currency
        if total.bucket in _STATEMENT_BUCKETS and total.day and _get_ofx_currency(account):
            accounts.setdefault(account, []).append(total)
        elif total.bucket not in ("none", "test"):
            omitted.append(total._replace(bucket="spent"))
    _warn_about_ofx_limits(
        omitted, sum(total.unpriced for totals in accounts.values() for total in totals), len(accounts)
    )
    now = re.sub(r"\D", "", context.get_timestamp())[:14]
    yield f"{_OFX_HEADER}<OFX>\n<SIGNONMSGSRSV1>\n<SONRS>\n{_OFX_STATUS}"
    yield f"<DTSERVER>{now}\n<LANGUAGE>ENG\n</SONRS>\n</SIGNONMSGSRSV1>\n"
    yield "<BANKMSGSRSV1>\n" if accounts else ""
    for account, totals in accounts.items():
        is_converted = rates is not None and account == rates.target
        rows = iterate_export_rows(context, query if is_converted else query._replace(currency=account), rates)
        rows = (row for row in rows if row.bucket in _STATEMENT_BUCKETS and bool(row.rate) == is_converted)
        yield from _iterate_ofx_statement(account, sorted(total.day.replace("-", "") for total in totals), rows)
    yield "</BANKMSGSRSV1>\n</OFX>\n" if accounts else "</OFX>\n"


def _get_ofx_currency(currency: str) -> str | None:
    """OFX allows only ISO 4217 codes."""
    return "USD" if currency in USD_STABLECOINS else currency if currency in FIAT_DECIMALS else None


def _warn_about_ofx_limits(omitted: list[Sum], unpriced_count: int, account_count: int) -> None:
    totals = compute_totals(omitted)
    if count := totals["count"] + unpriced_count:
        get_logger(__name__).warning(
            f"The OFX file omits {count} of the payments ({format_amounts(totals['totals']) or 'no amount'}): "
            "it holds only confirmed amounts in ISO currencies. --in converts tokens that have a rate."
        )
    if account_count > 1:
        get_logger(__name__).warning(
            f"The OFX file has {account_count} accounts. "
            "QuickBooks and Xero import one at a time: give --currency or --in."
        )


def _iterate_ofx_statement(account: str, days: list[str], rows: Iterable[ExportRow]) -> Iterator[str]:
    currency = _get_ofx_currency(account) or account
    yield (
        f"<STMTTRNRS>\n<TRNUID>{account}\n{_OFX_STATUS}<STMTRS>\n<CURDEF>{currency}\n"
        f"<BANKACCTFROM>\n<BANKID>000000000\n<ACCTID>OWL{account}\n<ACCTTYPE>CHECKING\n</BANKACCTFROM>\n"
        f"<BANKTRANLIST>\n<DTSTART>{days[0]}\n<DTEND>{days[-1]}235959\n"
    )
    balance = ZERO
    for row in rows:
        if row.amount is None or row.day is None:
            continue
        amount: Decimal = row.amount
        memo = row.get_text("memo") or row.get_context_text("user_request")
        if row.rate and row.currency != account:
            converted = EXACT.multiply(amount, row.rate.value)
            amount = converted if row.rate.value == 1 else round_amount(converted, currency)
            price = f"{format_amount(row.amount, row.currency)} {row.currency}"
            memo = f"{price} at {row.rate.value:f} ({row.rate_date}) {memo}"
        amount = amount if row.bucket == "collected" else EXACT.minus(amount)
        balance = EXACT.add(balance, amount)
        yield (
            f"<STMTTRN>\n<TRNTYPE>{'DEBIT' if row.bucket == 'spent' else 'CREDIT'}\n<DTPOSTED>{row.day:%Y%m%d}120000\n"
            f"<TRNAMT>{format_amount(amount, currency)}\n"
            + _format_ofx_element("FITID", row.get_text("id"), 255)
            + _format_ofx_element("NAME", get_service_name(row.record), 32)
            + _format_ofx_element("MEMO", f"Refund {memo}" if row.bucket == "refund" else memo, 255)
            + "</STMTTRN>\n"
        )
    yield (
        f"</BANKTRANLIST>\n<LEDGERBAL>\n<BALAMT>{format_amount(balance, currency)}\n<DTASOF>{days[-1]}235959\n"
        "</LEDGERBAL>\n</STMTRS>\n</STMTTRNRS>\n"
    )


def _format_ofx_element(tag: str, text: str, max_length: int) -> str:
    value = html.escape(_to_single_line(text).strip()[:max_length].strip(), quote=False)
    return f"<{tag}>{value}\n" if value else ""
