"""Check the charges of a call against budgets."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta, tzinfo
from decimal import Decimal

from owl_ledger.guard.violations import Violation
from owl_ledger.model.money import EXACT, ZERO, Money
from owl_ledger.model.policy import PERIODS, Budget, BudgetCharge, BudgetScope, BudgetUsage, build_usage_key
from owl_ledger.model.timestamps import format_timestamp, parse_duration, to_unix_time


def compute_period_bounds(period: str, now: str, zone: tzinfo | None) -> tuple[str, str]:
    """Return the day, week (from Monday) or month that contains `now`. A `zone` of None is the system's."""
    start = datetime.fromtimestamp(to_unix_time(now), zone).replace(hour=0, minute=0, second=0, microsecond=0, fold=0)
    if period == "month":
        start = start.replace(day=1)
        end = (start + timedelta(days=32)).replace(day=1)
    elif period == "week":
        start -= timedelta(days=start.weekday())
        end = start + timedelta(days=7)
    else:
        end = start + timedelta(days=1)
    return format_timestamp(start.timestamp()), format_timestamp(end.timestamp())


def build_budget_scope(budget: Budget, now: str, session: str, zone: tzinfo | None) -> BudgetScope | None:
    """Return the payments that count against `budget` at `now`, or None for a per-call budget."""
    if budget.per == "call":
        return None
    if budget.per == "session":
        return budget.name_scope._replace(session=session)
    if budget.per in PERIODS:
        start_time, end_time = compute_period_bounds(budget.per, now, zone)
        return budget.name_scope._replace(start_time=start_time, end_time=end_time)
    window_seconds = parse_duration(budget.per)
    start_time = format_timestamp(max(to_unix_time(now) - window_seconds + 0.001, 0))
    return budget.name_scope._replace(start_time=start_time, window_seconds=window_seconds)


def is_applicable(budget: Budget, charge: BudgetCharge) -> bool:
    has_rate = charge.currency is None or budget.get_rate(charge.currency) is not None
    return has_rate and (budget.swaps or not charge.is_swap) and budget.name_scope.includes_spend(charge.attributes)


def sum_charges(
    charges: Iterable[BudgetCharge], scope: BudgetScope, initial: BudgetUsage | None = None, sign: int = 1
) -> BudgetUsage:
    """Return `initial` plus `sign` times the charges that `scope` includes."""
    usage = dict(initial or {})
    for charge in charges:
        if charge.money and scope.includes_spend(charge.attributes):
            key = build_usage_key(charge.money.currency, is_swap=charge.is_swap)
            usage[key] = EXACT.fma(sign, charge.money.value, usage.get(key, ZERO))
    return usage


def convert_usage(budget: Budget, usage: BudgetUsage) -> Decimal:
    """Return `usage` in the currency of `budget`. A currency without a rate is ignored."""
    total = ZERO
    for rate in (Money(Decimal(1), budget.limit.currency), *budget.rates):
        for is_swap in (False, True) if budget.swaps else (False,):
            total = EXACT.fma(rate.value, usage.get(build_usage_key(rate.currency, is_swap=is_swap), ZERO), total)
    return total


def find_assumed_price(budgets: Sequence[Budget], charge: BudgetCharge) -> Money | None:
    """Return the highest `assume` of the applicable budgets, in the currency of the first."""
    prices = [
        Money(budget.assume, budget.limit.currency)
        for budget in budgets
        if budget.assume is not None and is_applicable(budget, charge)
    ]
    return max((price for price in prices if price.currency == prices[0].currency), default=None)


def check_budgets(
    budgets: Sequence[Budget], charges: Sequence[BudgetCharge], get_committed_amount: Callable[[Budget], Decimal]
) -> Iterator[Violation]:
    """`get_committed_amount` returns what is already used and held of a budget."""
    for charge in charges:
        yield from _check_coverage(budgets, charge)
    for budget in budgets:
        required = convert_usage(budget, sum_charges(charges, budget.name_scope))
        remaining = EXACT.subtract(budget.limit.value, get_committed_amount(budget)) if required else ZERO
        if required > remaining:
            currency = budget.limit.currency
            yield Violation(
                "budget",
                f"It would exceed the budget of {budget}: it needs {Money(required, currency)}, "
                f"and {Money(max(remaining, ZERO), currency)} is left.",
            )


def _check_coverage(budgets: Sequence[Budget], charge: BudgetCharge) -> Iterator[Violation]:
    currency = charge.money.currency if charge.money else charge.currency
    # If any budget's scope includes the charge, budgets with other scopes do not cover its currency.
    in_scope = [budget for budget in budgets if budget.name_scope.includes_spend(charge.attributes)]
    candidates = [budget for budget in in_scope or budgets if budget.swaps or not charge.is_swap]
    if charge.is_swap and any(budget.get_rate(currency or "") for budget in in_scope if not budget.swaps):
        candidates = []
    if currency and candidates and all(budget.get_rate(currency) is None for budget in candidates):
        yield Violation("uncovered", f"No budget covers {currency}; the budgets are {_format_budgets(candidates)}.")
    elif charge.money is None or charge.is_count_unknown:
        cause = "It runs an unknown number of times" if charge.is_count_unknown else "Its amount or currency is unknown"
        if applicable := [budget for budget in budgets if is_applicable(budget, charge)]:
            yield Violation("unpriced", f"{cause}, so it can't be held against {_format_budgets(applicable)}.")


def _format_budgets(budgets: Sequence[Budget]) -> str:
    return ", ".join(map(str, budgets))
