"""Check amount thresholds, payee lists and the rate limit."""

from collections.abc import Callable, Iterator, Sequence

from owl_ledger.guard.budgets import convert_usage, sum_charges
from owl_ledger.guard.violations import Violation
from owl_ledger.model.money import Money
from owl_ledger.model.payment import Payment
from owl_ledger.model.policy import Budget, BudgetCharge, BudgetScope, Limits, Policy, is_listed


def check_payees(limits: Limits, legs: Sequence[Payment], has_paid: Callable[[str], bool]) -> Iterator[Violation]:
    for leg in legs:
        label = leg.payee or leg.service or "an unnamed payee"
        is_allowed = is_listed(limits.allowed_payees, leg.payee, leg.service)
        if is_listed(limits.refused_payees, leg.payee, leg.service):
            yield Violation("refused_payee", f"Payment blocked: the owner refuses payments to {label}. Tell the owner.")
        elif limits.allowed_payees and not is_allowed:
            yield Violation("unlisted_payee", f"The owner allows only listed payees, and {label} is not one.")
        payee = leg.payee or (leg.url and leg.service)
        if limits.ask_new_payee and payee and not is_allowed and not has_paid(payee):
            yield Violation("new_payee", f"The owner approves each new payee, and {payee} has not been paid before.")


def check_amount_thresholds(policy: Policy, charges: Sequence[BudgetCharge]) -> Iterator[Violation]:
    """A threshold converts other currencies at the rates of the budgets in its own currency."""
    thresholds = [
        Budget(limit, "call", rates=_find_highest_rates(policy, limit.currency)) for limit in policy.limits.ask_above
    ]
    if not thresholds:
        return
    label = " or ".join(str(threshold.limit) for threshold in thresholds)
    for charge in charges:
        money = None if charge.is_count_unknown else charge.money
        if money is None or all(threshold.get_rate(money.currency) is None for threshold in thresholds):
            amount = money or "an unknown amount"
            yield Violation("large", f"The owner approves payments above {label}, and this is for {amount}.")
    for threshold in thresholds:
        total = Money(convert_usage(threshold, sum_charges(charges, BudgetScope())), threshold.limit.currency)
        if total.value > threshold.limit.value:
            yield Violation("large", f"The owner approves payments above {threshold.limit}, and this is for {total}.")


def _find_highest_rates(policy: Policy, currency: str) -> tuple[Money, ...]:
    rates = sorted(rate for budget in policy.budgets if budget.limit.currency == currency for rate in budget.rates)
    return tuple({rate.currency: rate for rate in rates}.values())


def check_rate_limit(per_minute: int, recent_count: int, legs: Sequence[Payment]) -> Iterator[Violation]:
    if recent_count + sum(leg.repeat_count or 1 for leg in legs) > per_minute:
        yield Violation(
            "rate",
            f"Payment blocked: the owner allows at most {per_minute} payments a minute, and "
            f"{max(per_minute - recent_count, 0)} are left. Wait a minute, and tell the owner if more are needed.",
        )
    elif any(leg.repeat_count is None for leg in legs):
        yield Violation("unpriced", f"It runs an unknown number of times, and the limit is {per_minute} a minute.")
