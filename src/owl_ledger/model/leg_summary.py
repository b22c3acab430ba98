"""The total and the payees of a call's legs, as the owner sees them in a review, a list or an alert."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from owl_ledger.model.money import EXACT, ZERO, format_amount
from owl_ledger.model.record import get_money, get_section, get_service_name


class LegTotals(NamedTuple):
    exact: dict[str, Decimal]  # By currency.
    estimated: dict[str, Decimal]  # The budget holds of legs whose amount is unknown or ambiguous.
    unknown_count: int  # Legs without any amount, or in a loop with an unknown count.


def sum_legs(legs: Iterable[Mapping[str, Any]]) -> LegTotals:
    exact: dict[str, Decimal] = {}
    estimated: dict[str, Decimal] = {}
    unknown_count = 0
    for leg in legs:
        amount, hold = get_money(get_section(leg, "amount")), get_money(get_section(leg, "budget_hold"))
        repeat_count = leg.get("repeat_count", 1)
        amount = amount and amount._replace(value=EXACT.multiply(amount.value, repeat_count or 1))
        money = hold if hold and (amount is None or leg.get("hold_stays")) else amount
        if money:
            totals = exact if money == amount else estimated
            totals[money.currency] = EXACT.add(totals.get(money.currency, ZERO), money.value)
        unknown_count += money is None or repeat_count is None
    return LegTotals(exact, estimated, unknown_count)


def format_leg_total(legs: Iterable[Mapping[str, Any]]) -> str:
    """Return text such as `906.00 USD + about 0.5 USDC + an unknown amount`."""
    exact, estimated, unknown_count = sum_legs(legs)
    terms = [
        f"{prefix}{format_amount(value, currency)} {currency}"
        for prefix, totals in (("", exact), ("about ", estimated))
        for currency, value in totals.items()
    ]
    return " + ".join(terms + ["an unknown amount"] * bool(unknown_count or not terms))


def get_payee_name(record: Mapping[str, Any]) -> str:
    """Return the payee, or the service if the record names no payee."""
    return str(record.get("payee") or get_service_name(record))


def format_payee(record: Mapping[str, Any]) -> str:
    """Return text such as `acct_123 via Stripe`."""
    payee, service = get_payee_name(record), get_service_name(record)
    return payee if service.casefold() in (payee.casefold(), "unknown") else f"{payee} via {service}"


def sort_legs[T: Mapping[str, Any]](legs: Iterable[T]) -> list[T]:
    """Sort by descending amount, with unknown amounts first, so that a summary never omits the largest legs."""

    def get_size(leg: T) -> Decimal:
        money = get_money(get_section(leg, "budget_hold")) or get_money(get_section(leg, "amount"))
        return money.value if money else Decimal("Infinity")

    return sorted(legs, key=get_size, reverse=True)


def format_payees(legs: Iterable[Mapping[str, Any]], max_count: int = 2) -> str:
    """Name the payees of the largest legs, and count the others."""
    payees = list(dict.fromkeys(map(format_payee, sort_legs(legs))))
    omitted_count = len(payees) - max_count
    return ", ".join(payees[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")
