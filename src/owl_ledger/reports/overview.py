"""Dashboard figures. Days are those of the ledger's time zone, as for budgets."""

from collections import Counter
from datetime import date, timedelta
from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import get_policy
from owl_ledger.ledger.queries import get_entry_count, list_refusals
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.leg_summary import sum_legs
from owl_ledger.model.local_time import get_month_range, resolve_time_range
from owl_ledger.model.query import PaymentQuery
from owl_ledger.reports.review_queue import load_review_queue
from owl_ledger.reports.spending import UNNAMED_GROUP, compute_totals, summarize_periods, summarize_total

RECENT_DAYS: Final = 30
MAX_QUEUE_ITEMS_PER_KIND: Final = 50
_MAX_REFUSALS: Final = 200


class DashboardStatus(NamedTuple):
    """The state that every page displays."""

    entry_count: int
    is_frozen: bool
    is_observing: bool
    queue: list[JsonObject]
    truncated_kinds: set[str]  # Kinds with more items than `queue` holds.


class PeriodTotals(NamedTuple):
    first_day: date
    last_day: date
    totals: JsonObject


class RecentRefusals(NamedTuple):
    refusals: list[JsonObject]  # Newest first.
    has_more: bool
    blocked_duplicate_totals: dict[str, Decimal]


def load_dashboard_status(context: LedgerContext) -> DashboardStatus:
    entry_count = get_entry_count(context)
    queue = load_review_queue(context, MAX_QUEUE_ITEMS_PER_KIND, include_observed=False)
    counts = Counter(item["kind"] for item in queue)
    truncated_kinds = {kind for kind, count in counts.items() if count == MAX_QUEUE_ITEMS_PER_KIND}
    policy = get_policy(context)
    return DashboardStatus(entry_count, policy.frozen, policy.is_observing, queue, truncated_kinds)


def sum_current_periods(context: LedgerContext, today: date, currency: str = "") -> dict[str, PeriodTotals]:
    """Return the totals of the day, week and month of `today`, converted to `currency` if it is given."""
    monday = today - timedelta(days=today.weekday())
    ranges = {
        "today": (today, today + timedelta(days=1)),
        "this week": (monday, monday + timedelta(days=7)),
        "this month": tuple(map(date.fromisoformat, get_month_range(f"{today:%Y-%m}"))),
    }
    return {
        label: PeriodTotals(
            start, end - timedelta(days=1), summarize_total(context, PaymentQuery(str(start), str(end)), currency)
        )
        for label, (start, end) in ranges.items()
    }


def sum_days(context: LedgerContext, query: PaymentQuery, currency: str = "") -> dict[date, JsonObject]:
    """Return the totals of each day that has a matching payment, newest first."""
    days = summarize_periods(context, query, "daily", currency)["periods"]
    return {date.fromisoformat(day): days[day] for day in sorted(days, reverse=True) if day != UNNAMED_GROUP}


def sum_recent_days(context: LedgerContext, today: date, currency: str = "") -> dict[date, JsonObject]:
    """Return the totals of each of the last RECENT_DAYS days, oldest first."""
    days = [today - timedelta(days=offset) for offset in reversed(range(RECENT_DAYS))]
    totals = sum_days(context, PaymentQuery(str(days[0]), str(today + timedelta(days=1))), currency)
    return {day: totals.get(day) or compute_totals(()) for day in days}


def load_recent_refusals(context: LedgerContext, today: date) -> RecentRefusals:
    first_day = today - timedelta(days=RECENT_DAYS - 1)
    since = resolve_time_range(str(first_day), "", context.load_settings().zone).start
    refusals = list_refusals(context, since, _MAX_REFUSALS)
    blocked_legs = (
        leg
        for refusal in refusals  # Retries of one refusal count once.
        if refusal["state"] not in ("approved", "observed") and "duplicate" in refusal["rules"]
        for leg in refusal["legs"]
        if not leg.get("test")
    )
    return RecentRefusals(refusals, len(refusals) == _MAX_REFUSALS, sum_legs(blocked_legs).exact)
