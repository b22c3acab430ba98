"""Assign roles to the columns of a bank's table: by label, and by content where labels are missing."""

import re
from decimal import Decimal
from itertools import pairwise
from typing import Final

from owl_ledger.model.errors import InvalidInputError, UsageError
from owl_ledger.reconcile.model import ParseOptions
from owl_ledger.reconcile.statements.amounts import match_amount, parse_amounts, parse_currency_label
from owl_ledger.reconcile.statements.dates import is_date
from owl_ledger.reconcile.statements.table import COMPLETE_HEADER_SCORE, Table
from owl_ledger.reconcile.statements.vocabulary import (
    COLUMN_LABELS,
    MeaningTable,
    StatementLayout,
    detect_layout,
    find_labels,
    normalize_label,
)

type ColumnRoles = dict[str, list[int]]  # Column indexes by role, in order of preference.

TEXT_ROLES: Final = ("counterparty", "payee", "payer", "description")
OUTCOMES: Final = ("settled", "pending", "failed")
_AMOUNT_ROLES: Final = ("amount", "billing_amount", "debit")
_LABEL_WITH_UNIT: Final = re.compile(
    r"(.+?)\s*(?:[(\[]\s*(?:in |en )?(.+?)\s*[)\]]|(?: in| en)?[ _/]([A-Za-z]{3}|\W{1,3}))"
)
_SAMPLE_SIZE: Final = 200


def split_label_unit(label: str) -> tuple[str, str]:
    """Split "Amount (EUR)" into the label and the currency code. The code is "" if the label has none."""
    match = _LABEL_WITH_UNIT.fullmatch(label) if len(label) < 100 else None
    currency = parse_currency_label(match[2] or match[3]) if match else None
    return (label, "") if match is None or currency is None else (match[1], currency)


def _match_labels(header: list[str], layout: StatementLayout, options: ParseOptions) -> ColumnRoles:
    """Return every column that each role's labels match. A column that the owner or the layout assigns has one role."""
    keys = [normalize_label(label) for label in header]
    roles: ColumnRoles = {}
    for role, label in options.columns:
        is_position = label.isdecimal() and normalize_label(label) not in keys
        indexes = (
            [int(label[:4]) - 1] if is_position else [i for i, key in enumerate(keys) if key == normalize_label(label)]
        )
        roles.setdefault(role, []).extend(indexes[:1])
    for role, labels in (layout.columns or {}).items():
        roles.setdefault(role, find_labels(keys, labels)[:1])
    assigned = {index for indexes in roles.values() for index in indexes}
    excluded_roles = {"billing_amount", "debit", "credit"} if "amount" in roles else set()
    excluded_roles |= {"billing_amount", "amount"} if "debit" in roles else set()
    excluded_roles |= {"billing_currency"} if "currency" in roles else set()
    keys = [
        "" if index in assigned else normalize_label(split_label_unit(label)[0]) for index, label in enumerate(header)
    ]
    return {
        role: [] if role in excluded_roles else find_labels(keys, labels) for role, labels in COLUMN_LABELS.items()
    } | roles


def score_header(cells: list[str], options: ParseOptions) -> int:
    if len(cells) < 2 or any(map(is_date, cells)):
        return 0
    layout = detect_layout(cells, options)
    options = options._replace(columns=tuple(column for column in options.columns if not column[1].isdecimal()))
    roles = _match_labels(cells, layout, options)
    if layout.parser != "bank" or (roles["date"] and any(roles[role] for role in _AMOUNT_ROLES)):
        return COMPLETE_HEADER_SCORE
    return len({index for indexes in roles.values() for index in indexes})


def assign_roles(table: Table, layout: StatementLayout, options: ParseOptions, meanings: MeaningTable) -> ColumnRoles:
    """Raise InvalidInputError unless the table has a date column and an amount column."""
    roles = _match_labels(table.header, layout, options)
    header_text = (
        f"The header has: {', '.join(label[:40] for label in table.header[:30] if label)}." if table.header else ""
    )
    for role, label in options.columns:
        if not roles[role] or not all(0 <= index < table.column_count for index in roles[role]):
            raise UsageError(f"--column {role}={label}: the file has no such column. {header_text}".strip())
    samples = [_sample_values(table, index) for index in range(table.column_count)]
    _discard_mismatched_labels(roles, samples, meanings, options)
    if "status" not in dict(options.columns):  # "State" may be part of an address.
        roles["status"] = [
            index
            for index in roles["status"]
            if table.keys[index] != "state"
            or not (find_labels(table.keys, "*city") or all(len(value) < 4 for value in samples[index]))
        ]
    if not table.header:
        _infer_headerless_roles(table, roles, samples, options)
    if not roles["date"] or not any(roles[role] for role in _AMOUNT_ROLES):
        role = "amount" if roles["date"] else "date"
        raise InvalidInputError(f"No {role} column was found. {header_text} Name it with --column {role}=NAME.")
    for index in find_unassigned_columns(table, roles):
        known = meanings.find_meanings(value for value in samples[index] if len(value) > 2)
        outcome_count = sum(meaning in OUTCOMES for meaning in known)
        if not roles["status"] and outcome_count and 2 * outcome_count >= len(samples[index]):
            roles["status"] = [index]
    if not roles["description"] and not roles["counterparty"]:
        unassigned = sorted(find_unassigned_columns(table, roles) + roles["reference"])
        roles["description"] = [index for index in unassigned if _is_free_text(samples[index], meanings)]
    return roles


def find_unassigned_columns(table: Table, roles: ColumnRoles) -> list[int]:
    assigned = {index for indexes in roles.values() for index in indexes}
    return [index for index in range(table.column_count) if index not in assigned]


def _sample_values(table: Table, index: int) -> list[str]:
    """Return the first distinct, non-empty values of a column."""
    values = dict.fromkeys(row[index] for row in table.rows if index < len(row) and row[index] not in ("", "-"))
    return list(values)[:_SAMPLE_SIZE]


def _discard_mismatched_labels(
    roles: ColumnRoles, samples: list[list[str]], meanings: MeaningTable, options: ParseOptions
) -> None:
    """Some labels have several meanings: "Valuta" is a date or a currency, and "Debit" an amount or a marker."""
    explicit_roles = dict(options.columns)
    dated = [index for index in roles["date"] if any(map(is_date, samples[index]))]
    if "date" not in explicit_roles:
        roles["date"] = dated or roles["date"][:1]
    roles["currency"] = [index for index in roles["currency"] if index not in dated]
    for role in ("debit", "credit", "fee", "balance"):
        if role not in explicit_roles:
            roles[role] = [
                index for index in roles[role] if not samples[index] or any(map(match_amount, samples[index]))
            ]
    # A column of numbers under "Symbol" is a payment code, as in Czech statements.
    if "exchange" not in explicit_roles and not roles["fee_currency"]:
        roles["exchange"] = [index for index in roles["exchange"] if not all(map(str.isdigit, samples[index]))]


def _is_free_text(values: list[str], meanings: MeaningTable) -> bool:
    return any(
        re.search(r"[^\W\d]{3}", value) and not (is_date(value) or match_amount(value) or meanings.find_meaning(value))
        for value in values
    )


def _infer_headerless_roles(table: Table, roles: ColumnRoles, samples: list[list[str]], options: ParseOptions) -> None:
    """Fill `roles` where the values allow only one reading."""
    error = InvalidInputError(
        "It has no recognized header, and its values do not identify the columns. Add a header such as "
        "date,amount,description, or number the columns: --column date=1 --column amount=2 (or debit= and credit=)."
    )
    unassigned = [index for index in find_unassigned_columns(table, roles) if samples[index]]
    dates = [index for index in unassigned if 2 * sum(map(is_date, samples[index])) > len(samples[index])]
    roles["date"] = roles["date"] or dates[:1]
    if not roles["date"]:
        raise error
    currencies = [index for index in unassigned if all(map(parse_currency_label, samples[index]))]
    roles["currency"] = roles["currency"] or currencies
    if roles["amount"] or roles["debit"]:
        return
    money = [
        index
        for index in unassigned
        if index not in dates
        and all(map(match_amount, samples[index]))
        and any(re.search(r"\d[.,]\d\d?(?!\d)|^[-+(]", value) for value in samples[index])
    ]
    amounts = parse_amounts(*map(table.get_column_at, money), mark=options.decimal_mark)
    values = {
        index: [amount.value if amount else Decimal(0) for amount in column]
        for index, column in zip(money, amounts, strict=True)
    }
    balance = next((index for index in money if _is_balance_column(index, values)), None)
    if balance is None and len(money) > 1 and all(amounts[-1]) and min(values[money[-1]]) >= 0 > min(values[money[0]]):
        balance = money[-1]  # Rows may be unsorted or filtered, but signed amounts precede an unsigned balance.
    remaining = [index for index in money if index != balance]
    roles["balance"] = [] if balance is None else [balance]
    if len(remaining) == 1:
        debits = values[remaining[0]]
        are_debits = (
            min(debits) > 0 and balance is not None and follows_balance([-value for value in debits], values[balance])
        )
        roles["debit" if are_debits else "amount"] = remaining
    elif len(remaining) == 2 and not any(map(all, zip(*(values[index] for index in remaining), strict=True))):
        first, second = (values[index] for index in remaining)
        changes = [credit - debit for debit, credit in zip(first, second, strict=True)]
        if max(second) <= 0 <= min(first):
            remaining.reverse()
        elif not max(first) <= 0 <= min(second) and not (
            balance is not None and follows_balance(changes, values[balance])
        ):
            raise error
        roles["debit"], roles["credit"] = remaining[:1], remaining[1:]
    else:
        raise error


def _is_balance_column(index: int, values: dict[int, list[Decimal]]) -> bool:
    others = [column for other_index, column in values.items() if other_index != index]
    magnitudes = [sum(map(abs, row), Decimal(0)) for row in zip(*others, strict=True)]
    steps = [abs(after - before) for before, after in pairwise(values[index])]
    match_count = sum(bool(step) and step in pair for step, pair in zip(steps, pairwise(magnitudes), strict=False))
    return 2 * match_count > len(steps) > 0


def follows_balance(changes: list[Decimal], balances: list[Decimal]) -> bool:
    """Return whether `changes` explain most steps of `balances`, with rows in ascending or descending date order."""
    steps = [after - before for before, after in pairwise(balances)]
    ascending = sum(step == change for step, change in zip(steps, changes[1:], strict=False))
    descending = sum(step == -change for step, change in zip(steps, changes, strict=False))
    return 2 * max(ascending, descending) > len(steps) > 0
