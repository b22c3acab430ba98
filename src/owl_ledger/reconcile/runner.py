"""Reconcile with a file or with a node, and optionally apply the result."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.model.errors import InvalidInputError, UsageError
from owl_ledger.reconcile.adjustments import apply_comparison
from owl_ledger.reconcile.comparison import Comparison, build_comparison
from owl_ledger.reconcile.ledger_items import (
    ReconcileScope,
    RecordPredicate,
    build_expectation_predicate,
    build_ledger_item,
    iterate_payments_in_period,
    load_ledger_items,
)
from owl_ledger.reconcile.links import RowLink, resolve_links
from owl_ledger.reconcile.matcher import match_statement
from owl_ledger.reconcile.model import ParseOptions, RowMatch, Statement, StatementRow, partition_items
from owl_ledger.store import payments
from owl_ledger.store.database import Database
lazy from owl_ledger.reconcile.nodes.json_rpc import JsonRpcClient
lazy from owl_ledger.reconcile.nodes.statement import NodeStatementBuilder, connect_node
lazy from owl_ledger.reconcile.statements.reader import read_statement


def reconcile_file(
    context: LedgerContext, path: Path, options: ParseOptions, scope: ReconcileScope, *, apply: bool = False
) -> Comparison:
    def is_recorded(tx_hash: str) -> bool:
        return bool(payments.find_by_reference(context.db, tx_hash))

    statement = read_statement(path, options, is_recorded)
    run_maintenance(context)
    if statement.is_sign_ambiguous and _are_payments_positive(context.db, statement, scope, path):
        statement = read_statement(path, options._replace(spent="positive"), is_recorded)
    first_day, last_day = scope.first_day or statement.first_day, scope.last_day or statement.last_day
    if first_day > last_day:
        raise InvalidInputError(
            f"{path}: It has no rows in these dates. If the period had none, give it with --from and --to."
        )
    statement = statement._replace(
        rows=[row for row in statement.rows if first_day <= row.day <= last_day],
        fees=[row for row in statement.fees if first_day <= row.day <= last_day],
        first_day=first_day,
        last_day=last_day,
    )
    return _reconcile_statement(context, statement, scope, build_expectation_predicate(statement), apply)


def _are_payments_positive(db: Database, statement: Statement, scope: ReconcileScope, path: Path) -> bool:
    """Infer the sign of outgoing money from the recorded payments. Raise InvalidInputError if it is ambiguous."""
    paid_days: dict[tuple[Decimal | None, str | None], set[int]] = defaultdict(set)
    for item in load_ledger_items(db, statement, scope, lambda _: True):
        if not item.is_refund:
            paid_days[item.amount, item.currency].add(item.day)

    def is_recorded(row: StatementRow) -> bool:
        days = paid_days.get((row.amount, row.currency), ())
        return any(abs(day - row.day.toordinal()) <= scope.window_days for day in days)

    negative_rows, positive_rows = partition_items(statement.rows, lambda row: row.direction == "out")
    negative_match_count, positive_match_count = (
        sum(map(is_recorded, rows)) for rows in (negative_rows, positive_rows)
    )
    # One match may be the refund of a recorded payment, so it never turns most rows into credits.
    if positive_match_count > negative_match_count and (
        len(positive_rows) >= len(negative_rows) or positive_match_count > 2 * negative_match_count + 1
    ):
        return True
    if negative_match_count > positive_match_count and (
        len(negative_rows) >= len(positive_rows) or negative_match_count > 2 * positive_match_count + 1
    ):
        return False
    if negative_match_count >= positive_match_count and not statement.is_sign_disputed:
        return False
    raise InvalidInputError(
        f"{path}: It has amounts of both signs ({len(negative_rows):,} negative, {len(positive_rows):,} positive), and "
        "no type, description, running balance or recorded payment shows which sign is money going out. "
        "Give --spent negative (most banks) or --spent positive (many cards)."
    )


def reconcile_node(
    context: LedgerContext,
    url: str,
    options: ParseOptions,
    scope: ReconcileScope,
    *,
    apply: bool = False,
    progress: Callable[[int, int], None] = lambda step_count, total: None,
) -> Comparison:
    with closing(JsonRpcClient(url)) as client:
        node = connect_node(client, options)
        run_maintenance(context)
        stored = iterate_payments_in_period(
            context.db, scope.first_day or date.min, scope.last_day or date.max, scope.zone
        )
        builder = NodeStatementBuilder(node, options, filter(scope.includes_service, (record for _, record in stored)))
        today = datetime.fromtimestamp(context.get_unix_time(), scope.zone).date()
        statement, expected_ids, unchecked = builder.build_statement(scope.first_day, scope.last_day, today, progress)
    comparison = _reconcile_statement(
        context, statement, scope, lambda record: str(record["id"]) in expected_ids, apply
    )
    unchecked_count = sum(item.payment_id is not None for item in unchecked)
    return comparison._replace(
        unchecked=unchecked, out_of_scope_count=max(comparison.out_of_scope_count - unchecked_count, 0)
    )


def _reconcile_statement(
    context: LedgerContext, statement: Statement, scope: ReconcileScope, is_expected: RecordPredicate, apply: bool
) -> Comparison:
    with context.lock:
        if not apply:
            return _compare_statement(context.db, statement, scope, is_expected)[0]
        with context.open_transaction() as transaction:  # Under the write lock, two runs cannot both record a row.
            comparison, links = _compare_statement(transaction.db, statement, scope, is_expected)
            apply_comparison(transaction, comparison, links)
    return comparison._replace(is_applied=True)


def _compare_statement(
    db: Database, statement: Statement, scope: ReconcileScope, is_expected: RecordPredicate
) -> tuple[Comparison, list[RowLink]]:
    questioned_rows, rows = partition_items(statement.rows, lambda row: bool(row.question))
    rows, links = resolve_links(db, rows, scope.links)
    linked = [
        RowMatch(row, build_ledger_item(payment, statement, scope, True), "link")
        for row, payment, _ in links
        if payment
    ]
    for row, item, _, _ in linked:
        if (row.direction != "out") != item.is_refund and row.category != "issued_refund":
            raise UsageError(f"Line {row.line} and {item.id} cannot be linked: only one of them is money going out.")
    linked_ids = {match.payment.id for match in linked}
    items = [item for item in load_ledger_items(db, statement, scope, is_expected) if item.id not in linked_ids]
    result = match_statement(statement._replace(rows=rows), items, scope.window_days)
    result.matches.extend(linked)
    result.rows.extend(questioned_rows + [link.row for link in links if link.payment is None])
    return build_comparison(statement, result), links
