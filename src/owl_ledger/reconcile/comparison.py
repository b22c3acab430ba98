"""The result of a reconciliation: matches, differences, and the corrections that resolve them."""

from collections.abc import Iterator, Sequence
from datetime import date
from typing import Literal, NamedTuple

from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import format_decimal
from owl_ledger.reconcile.model import (
    AmbiguousGroup,
    LedgerItem,
    MatchResult,
    RowMatch,
    SkippedRow,
    Statement,
    StatementRow,
    skip_row,
)


class UncheckedPayment(NamedTuple):
    """A request that the node did not answer. It is evidence of nothing."""

    payment_id: str | None
    reason: str


class Correction(NamedTuple):
    status: Literal["confirmed", "pending", "failed"] | None = None
    changes_amount: bool = False

    def __bool__(self) -> bool:
        return bool(self.status or self.changes_amount)


class Comparison(NamedTuple):
    statement: Statement
    matched: list[tuple[RowMatch, Correction]]
    only_in_ledger: list[LedgerItem]
    only_in_statement: list[StatementRow]
    ambiguous: list[AmbiguousGroup]
    questions: list[StatementRow]
    fees: list[StatementRow]
    ignored: list[SkippedRow]
    out_of_scope_count: int  # Payments of the period that this source cannot show.
    unchecked: Sequence[UncheckedPayment] = ()
    is_applied: bool = False

    @property
    def corrections(self) -> list[tuple[RowMatch, Correction]]:
        return [(match, correction) for match, correction in self.matched if correction]

    @property
    def is_consistent(self) -> bool:
        if self.only_in_ledger or self.ambiguous or self.questions or self.unchecked:
            return False
        return self.is_applied or not (self.only_in_statement or self.corrections)


def build_comparison(statement: Statement, result: MatchResult) -> Comparison:
    period = range(statement.first_day.toordinal(), statement.last_day.toordinal() + 1)
    unmatched = [item for item in result.payments if item.day in period and not item.is_unpaid]
    missing = sorted((item for item in unmatched if item.is_expected and item.is_selected), key=lambda item: item.day)
    unrecorded: list[StatementRow] = []
    questions: list[StatementRow] = []
    fees, ignored = list(statement.fees), list(statement.skipped)
    for row in sorted(result.rows, key=_get_row_order):
        reason = (
            "it failed"
            if row.outcome == "failed"
            else row.exclusion_reason or "money coming in" * (row.direction == "in")
        )
        if reason:
            ignored += [] if row.is_context else [skip_row(row, reason)]
        else:
            (questions if row.question else fees if row.category == "fee" else unrecorded).append(row)
    matches = sorted(result.matches, key=lambda match: _get_row_order(match.row))
    return Comparison(
        statement,
        [(match, _compute_correction(match, statement)) for match in matches],
        missing,
        unrecorded,
        result.ambiguous_groups,
        questions,
        sorted(fees, key=_get_row_order),
        sorted(ignored, key=lambda row: row.line),
        len(unmatched) - len(missing),
    )


def _get_row_order(row: StatementRow) -> tuple[int, date, float]:
    return row.line, row.day, row.instant.timestamp() if row.instant else 0


def _compute_correction(match: RowMatch, statement: Statement) -> Correction:
    row, payment = match.row, match.payment
    if row.outcome == "failed":
        return Correction(None if payment.is_unpaid else "failed")
    # A payment that failed after paying did pay.
    is_paid = payment.status in ("confirmed", "success", "failed") and not payment.is_unpaid
    status: Literal["confirmed", "pending"] = "confirmed" if row.outcome == "settled" else "pending"
    correction = Correction(None if is_paid or status == payment.status else status)
    if row.amount is None or (row.amount == payment.amount and row.currency in (None, payment.currency)):
        return correction
    if row.currency is None:  # An unnamed token supplies only an amount.
        return correction._replace(changes_amount=payment.amount is None and payment.currency is None)
    # A card converts a foreign price, and a swap has two sides: neither contradicts the recorded amount.
    can_convert = statement.rail in ("bank", "paypal") or payment.kind == "swap"
    return correction._replace(changes_amount=not (can_convert and is_conversion(row, payment)))


def is_conversion(row: StatementRow, payment: LedgerItem) -> bool:
    return payment.amount is not None and payment.currency not in (None, row.currency)


def classify_group(group: AmbiguousGroup) -> Literal["correction", "conversion", "same_amount", "several"]:
    """Return what linking the group's row and payment would mean, or "several" if it has more than one of either."""
    if len(group.rows) > 1 or len(group.payments) > 1:
        return "several"
    (row,), (payment,) = group
    return (
        "conversion" if is_conversion(row, payment) else "same_amount" if row.amount == payment.amount else "correction"
    )


def iterate_report_fields(comparison: Comparison) -> Iterator[tuple[str, object]]:
    """Yield the members of the JSON report. Arrays are iterators, so that a large report is never whole in memory."""
    statement = comparison.statement
    yield "statement", statement.name
    yield "from", str(statement.first_day)
    yield "to", str(statement.last_day)
    yield "agrees", comparison.is_consistent
    yield "applied", comparison.is_applied
    yield "matched", (_serialize_match(*pair) for pair in comparison.matched)
    yield "only_in_ledger", map(_serialize_ledger_item, comparison.only_in_ledger)
    yield "only_in_statement", map(_serialize_row, comparison.only_in_statement)
    yield "ambiguous", map(_serialize_group, comparison.ambiguous)
    yield (
        "questions",
        (_serialize_row(row) | {"status": "unknown", "question": row.question} for row in comparison.questions),
    )
    yield "fees", map(_serialize_row, comparison.fees)
    yield "unchecked", ({"id": item.payment_id, "reason": item.reason} for item in comparison.unchecked)
    yield (
        "ignored",
        (
            {"line": row.line or None, "description": row.description, "reason": row.reason}
            for row in comparison.ignored
        ),
    )
    yield "out_of_scope", comparison.out_of_scope_count


def _serialize_group(group: AmbiguousGroup) -> JsonObject:
    payments, rows = list(map(_serialize_ledger_item, group.payments)), list(map(_serialize_row, group.rows))
    return {"payments": payments, "rows": rows, "kind": classify_group(group)}


def _serialize_match(match: RowMatch, correction: Correction) -> JsonObject:
    row = _serialize_row(match.row)
    corrections: JsonObject = {"status": correction.status} if correction.status else {}
    if correction.changes_amount:
        corrections |= {"amount": row["amount"], "currency": row["currency"]}
    return {"payment": _serialize_ledger_item(match.payment), "row": row, "by": match.by, "corrections": corrections}


def _serialize_ledger_item(item: LedgerItem) -> JsonObject:
    return {
        "id": item.id,
        "timestamp": item.timestamp,
        "service": item.service,
        "amount": None if item.amount is None else format_decimal(item.amount),
        "currency": item.currency,
        "chain": item.chain,
        "kind": item.kind,
        "status": item.status,
        "reference": item.provider_reference,
    }


def _serialize_row(row: StatementRow) -> JsonObject:
    return {
        "line": row.line or None,
        "date": str(row.day),
        "description": row.description,
        "amount": None if row.amount is None else format_decimal(row.amount),
        "currency": row.currency,
        "kind": "fee" if row.category == "fee" else "payment" if row.direction == "out" else "refund",
        "status": row.outcome,
        "reference": next(iter(row.references), None),
        **({"collected": True} if row.category == "revenue" else {}),
    }
