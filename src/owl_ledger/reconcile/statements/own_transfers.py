"""Transfers between own accounts whose row names only an account number."""

import re
from collections import defaultdict
from datetime import date
from decimal import Decimal
from typing import Final

from owl_ledger.reconcile.model import ParseOptions, StatementRow
from owl_ledger.reconcile.statements.directions import OWN_TRANSFER_REASON
from owl_ledger.reconcile.statements.vocabulary import PATTERNS, normalize_label

_MAX_TRANSIT_DAYS: Final = 4
_MIN_ACCOUNT_LENGTH: Final = 4
_ACCOUNT_SUFFIX: Final = re.compile(r"\d{4}(?!\d)")  # Banks mask all but the last four digits.

type CreditDays = dict[tuple[str, Decimal | None, str | None], set[date]]  # By account suffix, amount and currency.


def mark_own_transfers(rows: list[StatementRow], options: ParseOptions) -> list[StatementRow]:
    """Exclude debits that reach another own account, and question a transfer that names no payee."""
    credit_days: CreditDays = defaultdict(set)
    for row in rows:
        if row.account and row.direction != "out" and row.outcome != "failed":
            credit_days[_get_suffix(row.account), row.amount, row.currency].add(row.day)
    meanings = {normalize_label(value): meaning for value, meaning in options.meanings}
    own_accounts = {
        key
        for key, meaning in meanings.items()
        if meaning == "transfer" and sum(map(str.isdigit, key)) >= _MIN_ACCOUNT_LENGTH
    }

    def mark_row(row: StatementRow) -> StatementRow:
        if row.direction != "out" or row.exclusion_reason or row.category == "fee":
            return row
        match = PATTERNS["unnamed_transfer"].fullmatch(row.description)
        account = match["account"] if match else row.counter_account
        meaning = meanings.get(normalize_label(account)) if account else None
        if meaning == "debit":
            return row
        is_declared = own_accounts and not own_accounts.isdisjoint(
            map(normalize_label, (account, row.counter_account, *row.description.split()))
        )
        if is_declared or _has_matching_credit(row, credit_days):
            return row._replace(exclusion_reason=OWN_TRANSFER_REASON)
        if match and not row.question:
            answer = f"--meaning '{account}=transfer' if it is yours, or =debit"
            return row._replace(question=f"it names only an account; give {answer}")
        return row

    return list(map(mark_row, rows))


def _get_suffix(account: str) -> str:
    return re.sub(r"\D", "", account)[-4:]


def _has_matching_credit(row: StatementRow, credit_days: CreditDays) -> bool:
    """Return whether another account of the file, which `row` names, receives its amount."""
    if not row.account or not credit_days:
        return False
    suffixes = {_get_suffix(row.counter_account), *_ACCOUNT_SUFFIX.findall(row.description)}
    return any(
        abs((day - row.day).days) <= _MAX_TRANSIT_DAYS
        for suffix in suffixes - {"", _get_suffix(row.account)}
        for day in credit_days.get((suffix, row.amount, row.currency), ())
    )
