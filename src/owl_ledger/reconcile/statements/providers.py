"""Stripe's and PayPal's exports. Amounts are gross and in major units; fees are listed separately."""

import re
from typing import Final, cast

from owl_ledger.reconcile.model import ParsedRows, ParseOptions, RowOutcome, StatementRow, skip_row
from owl_ledger.reconcile.statements.amounts import (
    SignedAmount,
    has_only_integral_currencies,
    parse_amounts,
    parse_currencies,
    require_amounts,
)
from owl_ledger.reconcile.statements.bank import format_status_question
from owl_ledger.reconcile.statements.columns import OUTCOMES
from owl_ledger.reconcile.statements.dates import parse_dates
from owl_ledger.reconcile.statements.table import Table
from owl_ledger.reconcile.statements.vocabulary import MeaningTable, StatementLayout, normalize_label

_STRIPE_DATES: Final = "Created date (UTC)|Created (UTC)|Created"
# Normalized values of `reporting_category` in a report, and of `Type` in the balance history.
_STRIPE_CHARGES: Final = ("charge", "payment")
_STRIPE_REFUNDS: Final = ("refund", "paymentrefund", "refundfailure")
_STRIPE_TRANSFER_REVERSALS: Final = ("transferrefund", "transferreversal")
_STRIPE_FEES: Final = ("fee", "stripefee", "stripefxfee", "networkcost", "taxfee")
_STRIPE_FAILURES: Final = ("refundfailure", "payoutfailure", "payoutcancel", "payoutreversal")
_STRIPE_STATUSES: Final = StatementLayout(
    meanings={
        "settled": "refunded|partially refunded|partial refund|disputed",
        "pending": "uncaptured|incomplete|in transit|requires capture|requires action|requires confirmation",
        "failed": "requires payment method",
    }
)
_PAYPAL_STATUSES: Final = StatementLayout(
    meanings={
        "settled": "refunded|partially refunded|reversed",
        "pending": "unclaimed|held|placed",
        "failed": "removed",
    }
)
# Movements of the account's own money. An authorization is followed by its payment, in a separate row.
_PAYPAL_INTERNAL: Final = re.compile(
    r"conversion|deposit|withdraw|\bhold\b|release|authori[sz]ation|funding|transfer to|reserve|\border\b|cart item",
    re.IGNORECASE,
)
_PAYPAL_REFUND: Final = re.compile(r"refund|reversal|chargeback", re.IGNORECASE)
_UNCAPTURED_REASON: Final = "the uncaptured part of a charge"
_PAYOUT_REASON: Final = "a payout to the owner's bank account"


def _parse_base_rows(
    table: Table, options: ParseOptions, date_labels: str, amount_labels: str, statuses: StatementLayout | None
) -> tuple[list[StatementRow], list[SignedAmount], list[StatementRow]]:
    """Return the rows with their date, amount and outcome; their signed amounts; and their fees."""
    table.drop_summary_rows(table.get_column(date_labels).cells, table.get_column(amount_labels).cells)
    dates = parse_dates(table.get_column(date_labels), options, is_utc=statuses is _STRIPE_STATUSES)
    amount_column, currency_column = table.get_column(amount_labels), table.get_column("Currency")
    parsed_amounts, fees, _ = parse_amounts(
        amount_column,
        table.get_column("Fee"),
        table.get_column("Net"),  # Only as evidence of the decimal mark.
        mark=options.decimal_mark,
        is_integral=has_only_integral_currencies(currency_column, options.currency),
    )
    amounts = require_amounts(amount_column, parsed_amounts)
    currencies = parse_currencies(currency_column, amounts, options.currency)
    meanings = MeaningTable(options, statuses or StatementLayout())
    descriptions = table.get_column("Name", "Description").cells
    status_cells = table.get_column("Status" if statuses else "(none)").cells
    fee_currencies = table.get_column("Converted Currency").cells
    rows, fee_rows = [], []
    for index, (line, status) in enumerate(zip(table.lines, status_cells, strict=True)):
        outcome = meanings.find_meaning(status) if status else "settled"
        row = StatementRow(
            line,
            dates[index].day,
            descriptions[index],
            amounts[index].value.copy_abs(),
            currencies[index],
            outcome=cast("RowOutcome", outcome) if outcome in OUTCOMES else "pending",
            instant=dates[index].instant,
            question="" if outcome in OUTCOMES else format_status_question(status),
        )
        rows.append(row)
        if (fee := fees[index]) and fee.value and outcome == "settled":
            fee_rows.append(row.build_fee(fee.value, fee_currencies[index].upper()))
    return rows, amounts, fee_rows


def _collect_references(table: Table, *labels: str) -> list[tuple[str, ...]]:
    columns = (table.get_column(label).cells for label in labels)
    return [tuple(filter(None, cells)) for cells in zip(*columns, strict=True)]


def parse_stripe_payments(table: Table, options: ParseOptions) -> ParsedRows:
    """Parse the Dashboard's export of payments, which has a row for each charge."""
    base_rows, _, fees = _parse_base_rows(table, options, _STRIPE_DATES, "Amount", _STRIPE_STATUSES)
    references = _collect_references(table, "PaymentIntent ID", "id", "Invoice ID", "Checkout Session ID")
    statuses, captured, modes, refunded = (
        table.get_column(label).cells for label in ("Status", "Captured", "Mode", "Amount Refunded")
    )
    rows = []
    for index, base_row in enumerate(base_rows):
        row = base_row._replace(references=references[index], test=modes[index].lower() == "test", category="revenue")
        if row.references and row.references[0].startswith("po_"):  # The export of payouts has the same columns.
            row = row._replace(exclusion_reason=_PAYOUT_REASON)
        elif row.outcome == "settled" and captured[index].lower() == "false":  # An authorization, released or open.
            row = row._replace(outcome="failed" if "refunded" in statuses[index].lower() else "pending")
        elif refunded[index].strip("0., "):
            reason = "this export gives a refund no id; reconcile the itemized balance report to check it"
            table.skipped.append(
                skip_row(row._replace(description=f"{refunded[index]} {row.currency} refunded"), reason)
            )
        rows.append(row)
    return ParsedRows(rows, table.skipped, fees)


def parse_stripe_balance(table: Table, options: ParseOptions) -> ParsedRows:
    """Parse an itemized balance report or the balance history, which have a row for each balance transaction."""
    base_rows, amounts, fees = _parse_base_rows(table, options, _STRIPE_DATES, "gross|Amount", None)
    # The balance is in the account's currency, and the ledger has the customer's.
    prices, _ = parse_amounts(
        table.get_column("customer_facing_amount"), table.get_column("Net"), mark=options.decimal_mark
    )
    price_currencies = table.get_column("customer_facing_currency").cells
    sources = _collect_references(table, "source_id", "Source")
    charges = _collect_references(table, "payment_intent_id", "charge_id")
    labels = table.get_column("reporting_category", "Type").cells
    categories = [normalize_label(label) for label in labels]
    failed_sources = {
        ids for ids, category in zip(sources, categories, strict=True) if ids and category in _STRIPE_FAILURES
    }
    rows = []
    for index, (base_row, category) in enumerate(zip(base_rows, categories, strict=True)):
        row = base_row._replace(
            references=sources[index], outcome="failed" if sources[index] in failed_sources else "settled"
        )
        if (price := prices[index]) and price_currencies[index]:
            row = row._replace(amount=price.value.copy_abs(), currency=price_currencies[index].upper())
        if category in _STRIPE_CHARGES:
            row = row._replace(references=charges[index] + sources[index], category="revenue")
        elif category in _STRIPE_REFUNDS and sources[index]:
            row = row._replace(references=sources[index] + charges[index], category="issued_refund")
        elif category == "partialcapturereversal":
            references = sources[index] + charges[index]
            row = row._replace(direction="refund", references=references, exclusion_reason=_UNCAPTURED_REASON)
        elif category in _STRIPE_REFUNDS:  # Without its own id, the charge's id would match the charge.
            row = row._replace(direction="out" if amounts[index].value < 0 else "refund")
        elif category in _STRIPE_TRANSFER_REVERSALS or (category == "issuingtransaction" and amounts[index].value > 0):
            row = row._replace(direction="refund")
        elif category.startswith("payout"):
            row = row._replace(exclusion_reason=_PAYOUT_REASON)
        elif category in _STRIPE_FEES and amounts[index].value < 0:
            row = row._replace(category="fee")
        elif category not in ("transfer", "issuingtransaction"):
            table.skipped.append(skip_row(row, f"not a payment: {labels[index]}"))
            continue
        rows.append(row)
    return ParsedRows(rows, table.skipped, fees)


def parse_paypal_activity(table: Table, options: ParseOptions) -> ParsedRows:
    """Parse the activity download or a monthly statement. Dates are in the account's time zone and date order."""
    base_rows, amounts, fees = _parse_base_rows(table, options, "Date", "Gross|Amount", _PAYPAL_STATUSES)
    references = _collect_references(
        table, "Transaction ID", "Reference Txn ID", "Invoice Number", "Invoice ID", "Receipt ID"
    )
    types = table.get_column("Type", "Description").cells
    impacts, payees = (table.get_column(label).cells for label in ("Balance Impact", "To Email Address"))
    rows = []
    for index, (base_row, kind) in enumerate(zip(base_rows, types, strict=True)):
        row = base_row._replace(
            description=base_row.description or payees[index] or kind,
            payee=payees[index] or None,
            # "Reference Txn ID" may be a billing agreement, which all of its payments share.
            references=tuple(text for text in references[index] if not text.startswith(("B-", "I-"))),
        )
        is_credit = amounts[index].value > 0
        if _PAYPAL_INTERNAL.search(kind) or (impacts[index].lower() == "memo" and row.outcome == "settled"):
            table.skipped.append(skip_row(row, f"not a payment: {kind}"))
        elif re.search(r"\bfee\b", kind, re.IGNORECASE):
            rows.append(row._replace(direction="in") if is_credit else row._replace(category="fee"))
        elif not _PAYPAL_REFUND.search(kind):
            rows.append(row._replace(exclusion_reason="money received" if is_credit else ""))
        elif is_credit:
            rows.append(row._replace(direction="refund"))
        else:
            rows.append(
                row._replace(direction="refund", category="issued_refund", exclusion_reason="the refund of a sale")
            )
    return ParsedRows(rows, table.skipped, fees)
