"""Exact totals per currency, in the shapes of Spend Ledger's summaries."""

from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Final
lazy from datetime import date, timedelta

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import sum_payments
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import EXACT, ZERO, format_amount, format_decimal
from owl_ledger.model.query import PaymentQuery, Sum
from owl_ledger.model.record import SECONDARY_BUCKETS
lazy from owl_ledger.reports.conversion import RateTable, convert_sums, load_rate_table

UNNAMED_GROUP: Final = "unknown"


def compute_totals(sums: Iterable[Sum]) -> JsonObject:
    """Return what was spent as `totals`, and each other non-empty bucket under its name.

    `count` includes rejected payments. `unknown_amounts` counts payments that may have moved money and are in no sum,
    because their amount or currency is unknown.
    """
    buckets: dict[str, dict[str, Decimal]] = {"spent": {}}
    payment_count = unpriced_count = 0
    for total in sums:
        payment_count += total.payments
        if total.bucket != "none":
            unpriced_count += total.unpriced
            if total.unpriced < total.payments:
                amounts = buckets.setdefault(total.bucket, {})
                amounts[total.currency] = EXACT.add(amounts.get(total.currency, ZERO), total.amount)
    texts = {
        name: {code: format_decimal(value) for code, value in amounts.items()} for name, amounts in buckets.items()
    }
    secondary: JsonObject = {name: texts[name] for name in SECONDARY_BUCKETS if name in texts}
    return {"count": payment_count, "totals": texts["spent"], **secondary, "unknown_amounts": unpriced_count}


def _compute_legacy_totals(sums: Sequence[Sum], rates: RateTable | None) -> JsonObject:
    """Add Spend Ledger's `total`, which exists only if a single currency was spent."""
    totals = compute_totals(sums) | ({"converted": convert_sums(sums, rates)} if rates else {})
    spent = totals["totals"]
    currencies = set(spent) or {total.currency for total in sums if total.currency}
    total = None if len(spent) > 1 else _to_json_number(next(iter(spent.values()), "0"))
    return {"total": total, "count": 0, "currency": currencies.pop() if len(currencies) == 1 else None, **totals}


def _to_json_number(amount: str) -> int | float:
    """Round to Spend Ledger's eight decimals, for display only."""
    number = round(float(amount), 8) if "." in amount else int(amount)
    return int(number) if number == int(number) else number


def _group_sums(sums: Iterable[Sum], format_name: Callable[[str], str]) -> dict[str, list[Sum]]:
    groups: dict[str, list[Sum]] = {}
    for total in sums:
        groups.setdefault(format_name(total.group) if total.group else UNNAMED_GROUP, []).append(total)
    return groups


def _format_week(day: str) -> str:
    parsed = date.fromisoformat(day)
    return f"week-{parsed - timedelta(days=parsed.weekday())}"


_PERIOD_FORMATTERS: Final[dict[str, Callable[[str], str]]] = {
    "daily": str,
    "weekly": _format_week,
    "monthly": lambda day: day[:7],
}


def summarize_total(context: LedgerContext, query: PaymentQuery, currency: str | None = None) -> JsonObject:
    """Return `compute_totals` of the matching payments, with `converted` if `currency` is given."""
    rates = load_rate_table(context, currency) if currency else None
    sums = sum_payments(context, query, by_day=bool(rates))
    return compute_totals(sums) | ({"converted": convert_sums(sums, rates)} if rates else {})


def summarize_periods(
    context: LedgerContext, query: PaymentQuery, period: str, currency: str | None = None, *, is_utc: bool = False
) -> JsonObject:
    """Group by a daily, weekly or monthly `period`. As in Spend Ledger, any other value means monthly."""
    rates = load_rate_table(context, currency) if currency else None
    group_by = "utc_day" if is_utc else "day" if period in ("daily", "weekly") else "month"
    sums = sum_payments(context, query, group_by, by_day=bool(rates))
    periods = _group_sums(sums, _PERIOD_FORMATTERS.get(period, _PERIOD_FORMATTERS["monthly"]))
    overall = _compute_legacy_totals(sums, rates)
    del overall["currency"]
    return {
        "periods": {name: _compute_legacy_totals(period_sums, rates) for name, period_sums in periods.items()},
        "grand_total": overall.pop("total"),
        "grand_count": overall.pop("count"),
        **overall,
    }


def summarize_groups(
    context: LedgerContext, query: PaymentQuery, group_by: str, currency: str | None = None
) -> list[JsonObject]:
    """Group by service, skill, tool, agent, payee or tag:KEY. Sort by the converted total, or else the largest sum."""
    rates = load_rate_table(context, currency) if currency else None
    # Splitting groups by day needs a scan, so it is done only if a rate depends on the day.
    spent = sum_payments(context, query._replace(bucket="spent")) if rates else []
    by_day = rates is not None and not all(rates.is_constant(total.currency) for total in spent if total.amount)
    groups = _group_sums(sum_payments(context, query, group_by, by_day), str)
    rows = [{"name": name, **_compute_legacy_totals(sums, rates)} for name, sums in groups.items()]

    def get_size(row: JsonObject) -> Decimal:
        return max(map(Decimal, [row["converted"]["total"]] if rates else row["totals"].values()), default=ZERO)

    return sorted(rows, key=get_size, reverse=True)


def format_amounts(amounts: dict[str, str]) -> str:
    """Return text such as `0.30 USD, 5000 JPY`."""
    return ", ".join(f"{format_amount(amount, currency)} {currency}" for currency, amount in amounts.items())
