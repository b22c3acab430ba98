"""Running sums of used and held amounts, so that a budget check does not depend on the number of payments.

A counter is a cache: its row states its scope, and a missing one is created by a scan.
"""

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from typing import Final, Literal, NamedTuple

from owl_ledger.guard.budgets import sum_charges
from owl_ledger.guard.payment_state import get_reserved_amount, is_budgeted
from owl_ledger.model.entries import Reservation
from owl_ledger.model.json_codec import decode_stored_json, encode_json
from owl_ledger.model.money import Money, format_decimal
from owl_ledger.model.policy import BudgetCharge, BudgetScope, BudgetUsage, SpendAttributes
from owl_ledger.model.record import CallContext, Leg, get_currency, get_service_name
from owl_ledger.model.timestamps import to_unix_time
from owl_ledger.store.database import Database, Row
from owl_ledger.store.reservations import load_open_reservations
from owl_ledger.store.rows import PaymentRow, to_index_key, to_reference_key

_SCOPE_COLUMNS: Final = "session, ends, starts, agent, service, skill, tool, payee, window_seconds"
_SCOPE_CONDITION: Final = " AND ".join(f"{column} = ?" for column in _SCOPE_COLUMNS.split(", "))
_ROLLING_CONDITION: Final = _SCOPE_CONDITION.replace(" AND starts = ?", "")
_ATTRIBUTE_COLUMNS: Final = "at, session, agent, service, skill, tool, payee"


class CounterValues(NamedTuple):
    used: BudgetUsage
    held: BudgetUsage


def build_leg_charge(leg: Leg, context: CallContext, timestamp: str) -> BudgetCharge | None:
    """Return None if `leg` uses no budget. A capture does not, because its authorization already has."""
    if not is_budgeted(leg) or "captures" in leg:
        return None
    names = (context["session_key"], context["agent"], get_service_name(leg), context["skill"], context["tool_name"])
    session, agent, service, skill, tool = map(to_index_key, names)
    attributes = SpendAttributes(timestamp, session, agent, service, skill, tool, to_reference_key(leg.get("payee")))
    is_swap, is_count_unknown = leg.get("kind") == "swap", leg.get("repeat_count", 1) is None
    return BudgetCharge(attributes, get_reserved_amount(leg), get_currency(leg["amount"]), is_swap, is_count_unknown)


def build_reservation_charges(reservation: Reservation) -> list[BudgetCharge]:
    context, timestamp = reservation["context"], reservation["timestamp"]
    return [charge for leg in reservation["legs"] if (charge := build_leg_charge(leg, context, timestamp))]


def build_payment_charges(rows: Sequence[PaymentRow]) -> list[BudgetCharge]:
    return [
        BudgetCharge(
            SpendAttributes(row.at, row.session, row.agent, row.service, row.skill, row.tool, row.payee),
            Money(Decimal(row.used_amount), row.used_currency),
            row.used_currency,
            row.bucket == "swap",
        )
        for row in rows
        if row.used_amount is not None and row.used_currency is not None
    ]


def _scan_payment_charges(db: Database, scope: BudgetScope) -> Iterator[BudgetCharge]:
    condition = "session = ? AND session <> ''" if scope.session else "at >= ? AND at < ?"
    for *attributes, bucket, amount, currency in db.iterate_rows(
        f"SELECT {_ATTRIBUTE_COLUMNS}, bucket, used_amount, used_currency FROM payments "
        f"WHERE {condition} AND used_currency IS NOT NULL",
        (scope.session,) if scope.session else (scope.start_time, scope.end_time),
    ):
        yield BudgetCharge(SpendAttributes(*attributes), Money(Decimal(amount), currency), currency, bucket == "swap")


def _get_held_scope(scope: BudgetScope) -> BudgetScope:
    """A rolling window counts every open reservation, including one that is older than the window."""
    return scope._replace(start_time="") if scope.window_seconds else scope


def scan_counter(db: Database, scope: BudgetScope) -> CounterValues:
    reservations = load_open_reservations(db, scope.session)
    held_charges = (charge for reservation in reservations for charge in build_reservation_charges(reservation))
    return CounterValues(
        sum_charges(_scan_payment_charges(db, scope), scope), sum_charges(held_charges, _get_held_scope(scope))
    )


def build_counter_row(scope: BudgetScope, values: CounterValues) -> Row:
    return (*scope, *map(_encode_usage, values))


def _encode_usage(usage: BudgetUsage) -> str:
    return encode_json({key: format_decimal(value) for key, value in sorted(usage.items()) if value})


def _decode_usage(text: str) -> BudgetUsage:
    return {key: Decimal(value) for key, value in decode_stored_json(text).items()}


def read_counter(db: Database, scope: BudgetScope, *, persist: bool) -> CounterValues:
    """Return the sums of `scope`. `persist` stores a new or advanced counter, and requires a write transaction."""
    condition, params = _SCOPE_CONDITION, tuple(scope)
    if scope.window_seconds:
        condition, params = _ROLLING_CONDITION, (*scope[:2], *scope[3:])
    rows = db.fetch_all(f"SELECT starts, used, held FROM meters WHERE {condition}", params)
    if rows:
        start_time, used, held = rows[0]
        values = CounterValues(_decode_usage(used), _decode_usage(held))
        if start_time == scope.start_time:
            return values
        values = values._replace(used=_advance_window(db, scope, start_time, values.used))
    else:
        values = scan_counter(db, scope)
    if persist:
        db.execute(f"DELETE FROM meters WHERE {condition}", params)
        db.execute("DELETE FROM meters WHERE session = '' AND ends < ?", (scope.start_time,))
        db.execute("INSERT INTO meters VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", build_counter_row(scope, values))
    return values


def _advance_window(db: Database, scope: BudgetScope, old_start_time: str, used: BudgetUsage) -> BudgetUsage:
    """Subtract the payments that have left the window. Each is read once, so the amortized cost is constant."""
    if to_unix_time(scope.start_time) - to_unix_time(old_start_time) > scope.window_seconds / 2:
        return sum_charges(_scan_payment_charges(db, scope), scope)
    start_time, end_time = sorted((old_start_time, scope.start_time))
    interval = scope._replace(start_time=start_time, end_time=end_time)
    sign = -1 if old_start_time < scope.start_time else 1  # The clock can move backward.
    return sum_charges(_scan_payment_charges(db, interval), interval, used, sign)


def update_counters(
    db: Database,
    column: Literal["used", "held"],
    session: str,
    build_charges: Callable[[], list[BudgetCharge]],
    sign: int,
) -> None:
    """Add `sign` times the charges, all of one `session`, to every counter that includes them."""
    select = f"SELECT {_SCOPE_COLUMNS}, {column} FROM meters WHERE session"  # In SQLite, UNION ALL is faster than IN.
    rows = db.fetch_all(f"{select} = '' UNION ALL {select} = ? AND session <> ''", (session,))
    charges = build_charges() if rows else []
    for *fields, text in rows:
        scope, old_usage = BudgetScope(*fields), _decode_usage(text)
        usage = sum_charges(charges, _get_held_scope(scope) if column == "held" else scope, old_usage, sign)
        if usage != old_usage:
            db.execute(f"UPDATE meters SET {column} = ? WHERE {_SCOPE_CONDITION}", (_encode_usage(usage), *scope))


def has_matching_payment(db: Database, scope: BudgetScope) -> bool:
    """Whether the names of `scope` match any recorded payment, in any period."""
    names = (scope.agent, scope.service or scope.payee, scope.skill, scope.tool, scope.payee)
    columns = (column if name else "''" for column, name in zip(_ATTRIBUTE_COLUMNS.split(", ")[2:], names, strict=True))
    rows = db.iterate_rows(f"SELECT DISTINCT {', '.join(columns)} FROM payments")
    try:
        return any(scope.includes_spend(SpendAttributes("", "", *row)) for row in rows)
    finally:
        rows.close()


def has_spent_in(db: Database, session: str, token_name: str) -> bool:
    sql = "SELECT 1 FROM payments WHERE session = ? AND session <> '' AND token = ? LIMIT 1"
    return bool(db.fetch_all(sql, (session, token_name)))


def find_last_session(db: Database, token_name: str | None) -> str:
    """Return the session of the latest of the last 100 payments that has one."""
    rows = db.fetch_all("SELECT session, token FROM payments ORDER BY seq DESC LIMIT 100")
    return next((session for session, writer in rows if session and token_name in (None, writer)), "")
