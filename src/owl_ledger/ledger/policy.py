"""Budgets, limits, freezing and observing. Each change is a signed entry, and applies from the next call."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Final, cast

from owl_ledger.guard.budgets import build_budget_scope, convert_usage
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.model.entries import OwnerEntry
from owl_ledger.model.errors import NotFoundError, UsageError
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.money import EXACT, ZERO, Money, format_decimal, parse_amount, parse_currency
from owl_ledger.model.policy import PERIODS, Budget, BudgetScope, Limits, Policy
from owl_ledger.model.timestamps import parse_duration
from owl_ledger.store import budget_counters
from owl_ledger.store.database import Database
from owl_ledger.store.reservations import load_open_reservations
from owl_ledger.store.rows import to_index_key
from owl_ledger.store.state import load_state
from owl_ledger.store.store import Transaction

DOLLAR_STABLECOINS: Final = ("USDC", "USDT")
_MAX_PER_MINUTE: Final = 1_000_000
_EMPTY_POLICY: Final = Policy()


def load_policy(db: Database) -> Policy:
    state = load_state(db, "budgets", "limits", "frozen", "shops", "observing")
    if not state:
        return _EMPTY_POLICY
    merchants = state.get("shops", {})
    return Policy(
        tuple(map(Budget.from_json, state.get("budgets", ()))),
        Limits.from_json(state["limits"]) if "limits" in state else Limits(),
        "frozen" in state,
        tuple(name for name, is_own in merchants.items() if is_own),
        tuple(name for name, is_own in merchants.items() if not is_own),
        "observing" in state,
    )


def log_owner_action(transaction: Transaction, action: str, state: JsonObject, **details: Json) -> None:
    entry = {"entry": "owner", "timestamp": transaction.timestamp, "action": action, **details, "state": state}
    transaction.append(cast("OwnerEntry", entry))


def compute_used_and_held(
    db: Database, budget: Budget, scope: BudgetScope | None, *, persist: bool
) -> tuple[Decimal, Decimal]:
    if scope is None:
        return ZERO, ZERO
    used, held = budget_counters.read_counter(db, scope, persist=persist)
    return convert_usage(budget, used), convert_usage(budget, held)


@operation("agent", name="current_policy")
def get_policy(context: LedgerContext) -> Policy:
    return load_policy(context.db)


@operation("agent", name="budget_status")
def get_budget_status(context: LedgerContext, session: str = "") -> list[JsonObject]:
    """Return each budget with its used, held and remaining amounts. `session` defaults to the last that paid."""
    db, token_name = context.db, context.visible_token
    session = to_index_key(session) or budget_counters.find_last_session(db, token_name)
    if token_name and session and not budget_counters.has_spent_in(db, session, token_name):
        # An agent must not read another's spending by naming its session.
        is_own = any(reservation.get("token") == token_name for reservation in load_open_reservations(db, session))
        session = session if is_own else ""
    return [_build_budget_status(context, budget, session) for budget in load_policy(db).budgets]


def _build_budget_status(context: LedgerContext, budget: Budget, session: str) -> JsonObject:
    scope = None
    if session or budget.per != "session":
        scope = build_budget_scope(budget, context.get_timestamp(), session, context.load_settings().zone)
    used, held = compute_used_and_held(context.db, budget, scope, persist=False)
    is_unscoped = not any(budget.scope_names.values())
    return {
        **budget.to_json(),
        "name": str(budget),
        "used": format_decimal(used),
        "held": format_decimal(held),
        "left": format_decimal(max(EXACT.subtract(budget.limit.value, EXACT.add(used, held)), ZERO)),
        "session": (scope and scope.session) or None,
        "starts": (scope and scope.start_time) or None,
        "ends": scope.end_time if scope and scope.start_time and not scope.window_seconds else None,
        "has_matched": bool(is_unscoped or used or held)
        or budget_counters.has_matching_payment(context.db, budget.name_scope),
    }


@operation("owner", name="set_budget")
def set_budget(context: LedgerContext, budget: Budget) -> Budget:
    """Add a budget, or replace the one with the same currency, period and scope."""
    budget = validate_budget(budget)
    zone = context.load_settings().zone
    with context.open_transaction() as transaction:
        budgets = {other.id: other for other in (*load_policy(transaction.db).budgets, budget)}
        _store_budgets(transaction, "budget set", budgets.values(), budget.id)
        scope = build_budget_scope(budget, transaction.timestamp, "", zone)
        if scope and scope.start_time:  # Create the counter now, so that no hook waits for the scan.
            budget_counters.read_counter(transaction.db, scope, persist=True)
    return budget


def _store_budgets(transaction: Transaction, action: str, budgets: Iterable[Budget], budget_id: str) -> None:
    log_owner_action(transaction, action, {"budgets": [budget.to_json() for budget in budgets]}, budget=budget_id)


def validate_budget(budget: Budget) -> Budget:
    """Return `budget` with normalized names and its default rates. Raise UsageError for an invalid value."""
    limit = budget.limit._replace(currency=parse_currency(budget.limit.currency))
    rates = {parse_currency(currency): value for value, currency in budget.rates}
    if limit.currency in rates:
        raise UsageError(f"A budget in {limit.currency} needs no rate for {limit.currency}.")
    if limit.currency == "USD" and budget.stablecoins:
        rates |= {currency: Decimal(1) for currency in DOLLAR_STABLECOINS if currency not in rates}
    _require_positive(limit.value, "The budget's amount")
    for currency, value in rates.items():
        _require_positive(value, f"The rate of {currency}")
    if budget.assume is not None:
        _require_positive(budget.assume, "The assumed price")
    agent, service, skill, tool, payee = (to_index_key(name.strip()).casefold() for name in budget.scope_names.values())
    return budget._replace(
        limit=limit,
        per=parse_period(budget.per),
        rates=tuple(Money(value, currency) for currency, value in rates.items()),
        agent=agent,
        service=service,
        skill=skill,
        tool=tool,
        payee=payee,
    )


def parse_period(text: str) -> str:
    period = text.strip().lower()
    if period not in PERIODS:
        try:
            parse_duration(period)
        except UsageError:
            raise UsageError(
                f"{text[:60]!r} is not a period: use {', '.join(PERIODS)}, or a rolling window such as 1h, 24h or 7d."
            ) from None
    return period


def _require_positive(value: Decimal, label: str) -> None:
    if not parse_amount(value, label):
        raise UsageError(f"{label} is 0, and must be more than zero. To stop all payments, run `owl freeze`.")


@operation("owner", name="remove_budget")
def remove_budget(context: LedgerContext, budget_id: str) -> Budget:
    with context.open_transaction() as transaction:
        budgets = {budget.id: budget for budget in load_policy(transaction.db).budgets}
        removed = budgets.pop(budget_id.casefold(), None)
        if removed is None:
            raise NotFoundError(f"There is no budget {budget_id!r}. `owl budget list` shows each budget's id.")
        _store_budgets(transaction, "budget remove", budgets.values(), removed.id)
    return removed


def validate_limits(limits: Limits) -> Limits:
    """Return `limits` with normalized currencies. Raise UsageError for an invalid value."""
    if limits.per_minute is not None and not 0 < limits.per_minute <= _MAX_PER_MINUTE:
        raise UsageError(f"The number of payments a minute must be from 1 to {_MAX_PER_MINUTE:,}.")
    thresholds = {
        parse_currency(currency): parse_amount(value, "The amount to ask above") for value, currency in limits.ask_above
    }
    return limits._replace(ask_above=tuple(Money(value, currency) for currency, value in thresholds.items()))


def _store_limits(transaction: Transaction, limits: Limits) -> Limits:
    limits = validate_limits(limits)
    log_owner_action(transaction, "limits", {"limits": limits.to_json()})
    return limits


@operation("owner", name="set_limits")
def set_limits(context: LedgerContext, limits: Limits) -> None:
    """Replace all limits."""
    with context.open_transaction() as transaction:
        _store_limits(transaction, limits)


@operation("owner", name="add_limits")
def add_limits(context: LedgerContext, limits: Limits) -> Limits:
    """Merge `limits` into those in force, and return the result."""
    with context.open_transaction() as transaction:
        current = load_policy(transaction.db).limits
        merged = Limits(
            (*current.ask_above, *limits.ask_above),
            current.ask_new_payee or limits.ask_new_payee,
            tuple(dict.fromkeys((*current.allowed_payees, *limits.allowed_payees))),
            tuple(dict.fromkeys((*current.refused_payees, *limits.refused_payees))),
            current.per_minute if limits.per_minute is None else limits.per_minute,
        )
        return _store_limits(transaction, merged)


@operation("owner", name="remove_limits")
def remove_limits(
    context: LedgerContext, ask_above: bool, ask_new_payee: bool, payees: list[str], per_minute: bool
) -> Limits:
    """Turn off each limit whose flag is true, remove `payees` from both lists, and return the result."""
    removed_payees = {name.casefold() for name in payees}
    with context.open_transaction() as transaction:
        current = load_policy(transaction.db).limits
        remaining = Limits(
            () if ask_above else current.ask_above,
            current.ask_new_payee and not ask_new_payee,
            tuple(name for name in current.allowed_payees if name.casefold() not in removed_payees),
            tuple(name for name in current.refused_payees if name.casefold() not in removed_payees),
            None if per_minute else current.per_minute,
        )
        if remaining == current:
            raise NotFoundError("No limit in force matches that. `owl limits show` lists them.")
        return _store_limits(transaction, remaining)


@operation("owner", name="set_frozen")
def set_frozen(context: LedgerContext, frozen: bool) -> bool:
    """Return whether the state changed."""
    return _set_flag(context, "frozen", frozen, "freeze" if frozen else "unfreeze")


@operation("owner", name="set_observing")
def set_observing(context: LedgerContext, observing: bool) -> bool:
    """Return whether the state changed."""
    return _set_flag(context, "observing", observing, "observe" if observing else "enforce")


def _set_flag(context: LedgerContext, key: str, value: bool, action: str) -> bool:
    with context.open_transaction() as transaction:
        is_changed = bool(load_state(transaction.db, key)) != value
        if is_changed:
            log_owner_action(transaction, action, {key: transaction.timestamp if value else None})
    return is_changed
