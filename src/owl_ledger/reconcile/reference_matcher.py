"""Match rows and payments by a hash or an id, regardless of date and amount."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce

from owl_ledger.model.money import EXACT, ZERO
from owl_ledger.reconcile.model import (
    AmbiguousGroup,
    LedgerItem,
    RowMatch,
    StatementRow,
    extract_references,
    group_items,
    partition_items,
)

type Unmatched = tuple[list[StatementRow], list[LedgerItem]]


class ReferenceMatcher:
    def __init__(self) -> None:
        self.matches: list[RowMatch] = []
        self.ambiguous_groups: list[AmbiguousGroup] = []

    def match_rows(self, rows: Sequence[StatementRow], payments: Sequence[LedgerItem]) -> Unmatched:
        # Banks print in upper case, and no two real ids differ only in case.
        recorded_keys = {(text.casefold(), item.is_refund) for item in payments for text in item.references}
        row_keys = {id(row): keys for row in rows if (keys := [key for key in _list_keys(row) if key in recorded_keys])}
        shared_keys = {key for keys in row_keys.values() for key in keys}
        payments_by_key = group_items(
            payments,
            lambda item: next(
                (key for text in item.references if (key := (text.casefold(), item.is_refund)) in shared_keys), None
            ),
        )
        rows_by_key = group_items(
            rows, lambda row: next((key for key in row_keys.get(id(row), ()) if key in payments_by_key), None)
        )
        unmatched_rows, unmatched_payments = rows_by_key.pop(None, []), payments_by_key.pop(None, [])
        for key, group in payments_by_key.items():
            remaining_rows, remaining_payments = self._match_reference_group(rows_by_key.get(key, []), group)
            unmatched_rows += remaining_rows
            unmatched_payments += remaining_payments
        return unmatched_rows, unmatched_payments

    def _match_reference_group(self, rows: list[StatementRow], payments: list[LedgerItem]) -> Unmatched:
        """One reference may cover the legs of a batch, or a declined attempt and its successful retry."""
        rows, failed_rows = partition_items(rows, lambda row: row.outcome != "failed")
        if failed_rows and not rows:
            self.matches += [RowMatch(failed_rows[0], payment, "reference") for payment in payments]
            return [], []
        paid, unpaid = partition_items(payments, lambda payment: not payment.is_unpaid)
        rows, paid = self._assign_rows(rows, paid)
        self.matches += [RowMatch(row, payment, "reference") for row, payment in zip(failed_rows, unpaid, strict=False)]
        rows, unpaid = self._assign_rows(rows, unpaid[len(failed_rows) :])
        return rows, paid + unpaid

    def _assign_rows(self, rows: list[StatementRow], payments: list[LedgerItem]) -> Unmatched:
        if len(rows) == len(payments) == 1 and _is_payee_compatible(rows[0], payments[0]):
            self.matches.append(RowMatch(rows[0], payments[0], "reference"))
            return [], []
        rows, payments = self._match_by_key(rows, payments, lambda item: (item.amount, item.currency))
        if len(payments) == 1 and (merged := _merge_partial_rows(rows, payments[0])):
            self.matches.append(RowMatch(merged, payments[0], "reference"))
            return [row for row in rows if row.currency != merged.currency], []
        rows, payments = self._match_by_key(
            rows, payments, lambda item: item.payee and item.payee.casefold(), must_be_unique=True
        )
        if len(payments) == 1:
            same_currency = [row for row in rows if row.currency == payments[0].currency]
            candidates = [row for row in same_currency or rows if _is_payee_compatible(row, payments[0])]
            if len(candidates) == 1:
                self.matches.append(RowMatch(candidates[0], payments[0], "reference"))
                return [row for row in rows if row is not candidates[0]], []
        if rows and payments:
            self.ambiguous_groups.append(AmbiguousGroup(rows, payments))
            return [], []
        return rows, payments

    def _match_by_key(
        self,
        rows: list[StatementRow],
        payments: list[LedgerItem],
        key: Callable[[StatementRow | LedgerItem], Hashable],
        *,
        must_be_unique: bool = False,
    ) -> Unmatched:
        rows_by_key, unmatched = group_items(rows, key), []
        for value, group in group_items(payments, key).items():
            equal_rows = rows_by_key.get(value, [])
            count = (
                int(bool(value) and len(equal_rows) == len(group) == 1)
                if must_be_unique
                else min(len(equal_rows), len(group))
            )
            self.matches += [RowMatch(equal_rows[index], group[index], "reference") for index in range(count)]
            del equal_rows[:count]
            unmatched += group[count:]
        return [row for group in rows_by_key.values() for row in group], unmatched


def _list_keys(row: StatementRow) -> list[tuple[str, bool]]:
    """Return (reference, is_refund) pairs. A refund that an agent issued is recorded as a payment, under its own id."""
    is_issued = row.category == "issued_refund"  # Its other references are the charge's, which it must not match.
    issued_keys = [(text.casefold(), False) for text in row.references[:1] if is_issued]
    return issued_keys + [(text.casefold(), is_issued or row.direction != "out") for text in extract_references(row)]


def _merge_partial_rows(rows: list[StatementRow], payment: LedgerItem) -> StatementRow | None:
    """Return `rows` as one row if they add up to `payment`, as a price and a fee do."""
    parts = [row for row in rows if row.currency == payment.currency]
    if len(parts) > 1 and reduce(EXACT.add, (row.amount or ZERO for row in parts), ZERO) == payment.amount:
        return parts[0]._replace(amount=payment.amount)
    return None


def _is_payee_compatible(row: StatementRow, payment: LedgerItem) -> bool:
    """A transfer of another amount to another address may be a gas fee, or a third party's part of a bundle."""
    addresses = {payee.casefold() for payee in (row.payee, payment.payee) if payee and payee.startswith("0x")}
    return len(addresses) < 2 or row.amount == payment.amount
