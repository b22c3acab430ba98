"""Match rows and payments that are within a window of days, in O(n log n).

If several assignments are possible and would leave different items unmatched, none is chosen.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from typing import Final

from owl_ledger.reconcile.model import AmbiguousGroup, LedgerItem, RowMatch, Statement, StatementRow, group_items

MIN_SERIES_LENGTH: Final = 3  # The dates of this many equal amounts suffice to align them.

type RowKey = Callable[[StatementRow], Hashable]
type PaymentKey = Callable[[LedgerItem], Hashable]


class AmountMatcher:
    """Each pass takes items from `rows` and `payments`. An item whose key is None is left out of the pass."""

    def __init__(
        self, statement: Statement, rows: list[StatementRow], payments: list[LedgerItem], window_days: int
    ) -> None:
        self.rows, self.payments = rows, payments
        self.matches: list[RowMatch] = []
        self.ambiguous_groups: list[AmbiguousGroup] = []
        self._window_days = window_days
        self._period = range(statement.first_day.toordinal(), statement.last_day.toordinal() + 1)

    def match_equal_keys(self, row_key: RowKey, payment_key: PaymentKey) -> None:
        """Match where the assignment is certain."""
        for cluster in self._take_clusters(row_key, payment_key):
            for remainder in self._match_cluster(cluster):
                self._restore_items(remainder)

    def flag_equal_keys(self, row_key: RowKey, payment_key: PaymentKey) -> None:
        """Mark rows and payments as ambiguous, so that neither is applied."""
        for cluster in self._take_clusters(row_key, payment_key):
            if cluster.rows and cluster.payments:
                self.ambiguous_groups.append(cluster)
            else:
                self._restore_items(cluster)

    def _restore_items(self, group: AmbiguousGroup) -> None:
        self.rows += group.rows
        self.payments += group.payments

    def _take_clusters(self, row_key: RowKey, payment_key: PaymentKey) -> Iterator[AmbiguousGroup]:
        payments_by_key = group_items(self.payments, payment_key)
        if payments_by_key.keys() <= {None}:
            return
        rows_by_key = group_items(self.rows, row_key)
        self.rows, self.payments = [], []
        for key, payments in payments_by_key.items():
            if key is not None and key in rows_by_key:
                yield from _build_clusters(rows_by_key.pop(key), payments, self._window_days)
            else:
                self.payments += payments
        self.rows += [row for rows in rows_by_key.values() for row in rows]

    def _match_cluster(self, cluster: AmbiguousGroup) -> list[AmbiguousGroup]:
        """Match what is certain, and return the remainder."""
        rows, payments = cluster
        if not rows or not payments:
            return [cluster]
        start = self._find_alignment(rows, payments)
        if start is not None:
            self._match_in_order(rows, payments[start:])
            return [AmbiguousGroup([], payments[:start] + payments[start + len(rows) :])]
        # Among identical rows it does not matter which one remains.
        if len(rows) > len(payments) and len({(row.day, row.description, row.outcome) for row in rows}) == 1:
            self._match_in_order(rows, payments)
            return [AmbiguousGroup(rows[len(payments) :], [])]
        days = list(_build_clusters(rows, payments, 0))
        same_day_count = sum(min(len(day.rows), len(day.payments)) for day in days)
        in_period = [payment for payment in payments if payment.day in self._period]
        if len(days) > 1 and same_day_count >= max(
            MIN_SERIES_LENGTH, _count_max_matches(rows, in_period, self._window_days)
        ):
            return [remainder for day in days for remainder in self._match_cluster(day)]
        return [cluster]

    def _match_in_order(self, rows: list[StatementRow], payments: list[LedgerItem]) -> None:
        self.matches += [RowMatch(*pair, "amount", len(rows) == 1) for pair in zip(rows, payments, strict=False)]

    def _find_alignment(self, rows: list[StatementRow], payments: list[LedgerItem]) -> int | None:
        """Return the index of a run of `payments` that fits all `rows` and omits only payments outside the period."""
        surplus = len(payments) - len(rows)
        if surplus < 0 or (surplus and len(rows) < MIN_SERIES_LENGTH):
            return None
        before_count = sum(payment.day < self._period.start for payment in payments)
        after_count = sum(payment.day >= self._period.stop for payment in payments)
        starts = range(max(0, surplus - after_count), min(before_count, surplus) + 1)

        def compute_lags(start: int) -> list[int]:
            return [row.day.toordinal() - payment.day for row, payment in zip(rows, payments[start:], strict=False)]

        # Lags decrease as the start increases, so bisection finds those closest to zero.
        closest = bisect_left(starts, True, key=lambda start: max(lags := compute_lags(start)) + min(lags) <= 0)
        fits = [(max(map(abs, compute_lags(start))), start) for start in starts[max(0, closest - 1) : closest + 1]]
        return min(fits)[1] if fits and min(fits)[0] <= self._window_days else None


def _build_clusters(rows: list[StatementRow], payments: list[LedgerItem], window_days: int) -> Iterator[AmbiguousGroup]:
    """Yield the groups, each in date order, between which no match is possible."""
    rows = sorted(rows, key=lambda row: (row.day, row.instant.timestamp() if row.instant else 0))
    payments = sorted(payments, key=lambda payment: payment.day)
    row_days, payment_days = [row.day.toordinal() for row in rows], [payment.day for payment in payments]
    row_end = payment_end = 0

    def can_extend(days: list[int], end: int, other_days: list[int], other_start: int, other_end: int) -> bool:
        return other_end > other_start and end < len(days) and days[end] <= other_days[other_end - 1] + window_days

    while row_end < len(rows) or payment_end < len(payments):
        row_start, payment_start = row_end, payment_end
        if payment_end == len(payments) or (row_end < len(rows) and row_days[row_end] <= payment_days[payment_end]):
            row_end += 1
        else:
            payment_end += 1
        while True:
            if can_extend(payment_days, payment_end, row_days, row_start, row_end):
                payment_end += 1
            elif can_extend(row_days, row_end, payment_days, payment_start, payment_end):
                row_end += 1
            else:
                break
        yield AmbiguousGroup(rows[row_start:row_end], payments[payment_start:payment_end])


def _count_max_matches(rows: list[StatementRow], payments: list[LedgerItem], window_days: int) -> int:
    match_count = index = 0
    for row in rows:
        while index < len(payments) and payments[index].day < row.day.toordinal() - window_days:
            index += 1
        if index < len(payments) and payments[index].day <= row.day.toordinal() + window_days:
            match_count += 1
            index += 1
    return match_count
