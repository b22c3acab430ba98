"""The overview page, and the entry count that open pages poll."""

from collections import Counter
from datetime import date
from decimal import Decimal

from starlette.responses import Response

from owl_ledger.ledger.policy import get_budget_status
from owl_ledger.ledger.queries import get_activity_stats, get_entry_count, get_payment_page
from owl_ledger.ledger.verification import load_last_verification, verify_ledger
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.query import PaymentQuery
from owl_ledger.reports import overview
from owl_ledger.web import chart
from owl_ledger.web.request_context import RequestContext, build_json_response
from owl_ledger.web.routing import View

_LATEST_PAYMENT_COUNT = 8


def _build_chart(days: dict[date, JsonObject], selected_currency: str, home_currency: str) -> JsonObject:
    """Chart `selected_currency`, or else the converted total, or else the currency with payments on the most days."""
    day_counts = Counter(currency for totals in days.values() for currency in totals["totals"])
    currencies = sorted(day_counts, key=lambda currency: (-day_counts[currency], currency))
    is_converted = bool(home_currency) and selected_currency not in currencies
    if is_converted:
        currency = home_currency
        amounts = [Decimal(totals["converted"]["total"] if "converted" in totals else 0) for totals in days.values()]
    else:
        currency = selected_currency if selected_currency in currencies else next(iter(currencies), "")
        amounts = [Decimal(totals["totals"].get(currency, 0)) for totals in days.values()]
    ticks, heights = chart.build_bar_chart(amounts)
    columns = list(zip(days, amounts, heights, strict=True))
    omitted = {code for totals in days.values() for code in totals.get("converted", {}).get("unconverted", ())}
    selection = {"currency": currency, "is_converted": is_converted, "omitted": sorted(omitted) if is_converted else []}
    return {"currencies": currencies, **selection, "ticks": ticks, "columns": columns}


def show_overview(request: RequestContext) -> Response:
    context, today, home_currency = request.context, request.time_formatter.today, request.home_currency
    latest = get_payment_page(context, PaymentQuery(), limit=_LATEST_PAYMENT_COUNT).items
    days = overview.sum_recent_days(context, today, home_currency)
    budgets = get_budget_status(context)
    return request.render_page(
        "overview.html",
        periods=overview.sum_current_periods(context, today, home_currency),
        chart=_build_chart(days, request.get_query_param("currency"), home_currency),
        budgets=sorted(budgets, key=lambda budget: Decimal(budget["left"]) / Decimal(budget["limit"])),
        recent=overview.load_recent_refusals(context, today),
        latest=latest,
        call_count=get_activity_stats(context)["total"] if not latest and request.principal.has_role("viewer") else 0,
        verified=load_last_verification(context.home),
    )


def run_verification(request: RequestContext) -> Response:
    verify_ledger(request.context)
    return request.redirect_with_flash("/", "")


def report_entry_count(request: RequestContext) -> Response:
    return build_json_response({"entries": get_entry_count(request.context)})


VIEWS = (
    View("GET", "/", show_overview),
    View("GET", "/index.html", show_overview),
    View("POST", "/verify", run_verification, "owner"),
    View("GET", "/api/pulse", report_entry_count),
)
