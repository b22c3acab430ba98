"""Apply payments and amendments to the payments, the duplicate index, the totals and the budget counters."""

from collections.abc import Sequence
from decimal import Decimal
from functools import partial

from owl_ledger.model.errors import NotFoundError
from owl_ledger.model.money import EXACT, ZERO, format_decimal
from owl_ledger.model.record import Amendment, PaymentRecord, apply_amendment
from owl_ledger.store import payments
from owl_ledger.store.budget_counters import build_payment_charges, update_counters
from owl_ledger.store.database import Database, Row
from owl_ledger.store.rows import PaymentRow, build_duplicate_index_rows, build_payment_row, build_total_rows

_INSERT_PAYMENT = f"INSERT INTO payments VALUES ({', '.join('?' * len(PaymentRow._fields))})"
_UPSERT_TOTAL = """
    INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (grain, period, service, skill, tool, bucket, currency) DO UPDATE
    SET amount = exact_add(totals.amount, excluded.amount),
        payments = totals.payments + excluded.payments,
        unpriced = totals.unpriced + excluded.unpriced,
        first_seq = CASE WHEN excluded.first_seq < totals.first_seq THEN excluded.first_seq ELSE totals.first_seq END"""


def project_payments(db: Database, records: Sequence[tuple[int, PaymentRecord]]) -> None:
    payment_rows = [build_payment_row(seq, record) for seq, record in records]
    db.execute_many(_INSERT_PAYMENT, payment_rows)
    db.execute_many(
        "INSERT INTO memory VALUES (?, ?, ?, ?)", [row for item in records for row in build_duplicate_index_rows(*item)]
    )
    db.execute_many(
        _UPSERT_TOTAL, build_total_rows(payment_rows[0]) if len(payment_rows) == 1 else _combine_totals(payment_rows)
    )
    _update_used(db, payment_rows, 1)


def _update_used(db: Database, payment_rows: Sequence[PaymentRow], sign: int) -> None:
    rows_by_session: dict[str, list[PaymentRow]] = {}
    for row in payment_rows:
        if row.used_amount is not None:
            rows_by_session.setdefault(row.session, []).append(row)
    for session, rows in rows_by_session.items():
        update_counters(db, "used", session, partial(build_payment_charges, rows), sign)


def _combine_totals(payment_rows: Sequence[PaymentRow]) -> list[Row]:
    """Return one increment for each key of `totals`."""
    sums: dict[Row, Row] = {}
    for row in payment_rows:
        for total in build_total_rows(row):
            amount, count, unpriced, first_seq = sums.get(total[:7], (ZERO, 0, 0, row.seq))
            sums[total[:7]] = (EXACT.add(amount, Decimal(total[7])), count + 1, unpriced + total[9], first_seq)
    return [(*key, format_decimal(amount), *counts) for key, (amount, *counts) in sums.items()]


def project_amendment(db: Database, seq: int, amendment: Amendment) -> None:
    """Remove the rows of the amended payment, and insert its new rows."""
    stored = payments.find_by_id(db, amendment["amends"])
    if stored is None:
        raise NotFoundError(
            f"The amendment {amendment['id']} is for {amendment['amends']}, which is not in the ledger."
        )
    old_row = build_payment_row(*stored)
    db.execute("DELETE FROM payments WHERE seq = ?", (old_row.seq,))
    db.execute_many(
        "DELETE FROM memory WHERE key = ? AND state = ? AND session = ? AND payment = ?",
        build_duplicate_index_rows(*stored),
    )
    db.execute_many(_UPSERT_TOTAL, build_total_rows(old_row, -1))
    _update_used(db, [old_row], -1)
    project_payments(db, [(stored.seq, apply_amendment(stored.record, amendment))])
    db.execute("INSERT INTO amendments VALUES (?, ?)", (stored.seq, seq))
