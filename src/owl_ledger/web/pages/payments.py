"""The payment list, its groupings and its exports, which share one set of filters."""

from decimal import Decimal
from functools import partial
from typing import Any, Final

from starlette.responses import Response

from owl_ledger.ledger.queries import get_payment_page, get_search_cutoff
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.query import PaymentQuery
from owl_ledger.reports import export, overview, spending
from owl_ledger.reports.filters import build_payment_query
from owl_ledger.web.chart import compute_percent
from owl_ledger.web.pages.activity import parse_tool_filter
from owl_ledger.web.request_context import RequestContext
from owl_ledger.web.routing import View

_PAGE_SIZE: Final = 50
_ADVANCED_FILTERS: Final = ("service", "payee", "skill", "tool", "agent", "tag", "currency", "source", "session")
# The filters that match a substring unless the value is in double quotes.
_SUBSTRING_FILTERS: Final = ("service", "skill", "tool")


def _parse_query(request: RequestContext) -> PaymentQuery:
    filters = {name: request.get_query_param(name) for name in (*_ADVANCED_FILTERS, "status", "bucket")}
    filters |= parse_tool_filter(filters.pop("tool"))
    start, end, text = map(request.get_query_param, ("from", "to", "q"))
    return build_payment_query(start, end, request.time_formatter.zone, text=text, **filters)


def _render_filtered_page(request: RequestContext, template: str, query: PaymentQuery, **values: Any) -> Response:
    values["has_more_filters"] = any(map(request.get_query_param, (*_ADVANCED_FILTERS, "bucket")))
    values |= {"more_filters": _ADVANCED_FILTERS, "export_formats": export.EXPORT_FORMATS}
    return request.render_page(template, is_filtered=query != PaymentQuery(), **values)


def show_payments(request: RequestContext) -> Response:
    """For an expensive query, render only the newest matches; the page's script then fetches the full result."""
    query, cursor = _parse_query(request), request.get_query_param("cursor")
    cutoff = "" if request.get_query_param("whole") else get_search_cutoff(request.context, query)
    page_query = query._replace(starts=cutoff) if cutoff and not cursor else query
    page = get_payment_page(request.context, page_query, cursor, _PAGE_SIZE)
    totals = None if cutoff else spending.summarize_total(request.context, query, request.home_currency)
    return _render_filtered_page(request, "payments.html", query, page=page, totals=totals)


def _render_groups(request: RequestContext, query: PaymentQuery, group_by: str, groups: list[JsonObject]) -> Response:
    """Render one page of `groups`, with each total as a percentage of the largest total in its currency."""
    largest: dict[str, Decimal] = {}
    for group in groups:
        for currency, amount in group["totals"].items():
            largest[currency] = max(Decimal(amount), largest.get(currency, Decimal(0)))
    offset = request.parse_int_param("cursor", 0)
    rows = groups[offset : offset + _PAGE_SIZE]
    for row in rows:
        row["shares"] = {code: compute_percent(amount, largest[code]) for code, amount in row["totals"].items()}
    cursor = str(offset + _PAGE_SIZE) if len(groups) > offset + _PAGE_SIZE else ""
    return _render_filtered_page(request, "groups.html", query, by=group_by, rows=rows, cursor=cursor)


def show_groups(group_by: str, request: RequestContext) -> Response:
    query, tag_key = _parse_query(request), request.get_query_param("key")
    if group_by == "tag" and not tag_key:
        return _render_groups(request, query, group_by, [])
    grouping = f"tag:{tag_key}" if group_by == "tag" else group_by
    groups = spending.summarize_groups(request.context, query, grouping, request.home_currency)
    for group in groups:
        name = group["name"]
        value = f'"{name}"' if group_by in _SUBSTRING_FILTERS else f"{tag_key}={name}" if group_by == "tag" else name
        is_unnamed = name == spending.UNNAMED_GROUP and group_by not in ("service", "payee")
        group["link"] = None if is_unnamed else request.build_link("/payments", **{group_by: value, "key": ""})
    return _render_groups(request, query, group_by, groups)


def show_days(request: RequestContext) -> Response:
    query = _parse_query(request)
    groups = [
        totals
        | {"name": f"{day:%a} {request.time_formatter.format_day(day)}"}
        | {"link": request.build_link("/payments", **dict.fromkeys(("from", "to"), str(day)))}
        for day, totals in overview.sum_days(request.context, query, request.home_currency).items()
    ]
    return _render_groups(request, query, "day", groups)


def export_payments(format_name: str, request: RequestContext) -> Response:
    query, currency = _parse_query(request), request.home_currency
    encode = partial(export.export_payments, query=query, format_name=format_name, currency=currency)
    return request.stream_response(encode, "payments", format_name)


VIEWS = (
    View("GET", "/payments", show_payments),
    View("GET", "/spending/day", show_days),
    *(
        View("GET", f"/spending/{name}", partial(show_groups, name))
        for name in ("service", "payee", "agent", "skill", "tool", "tag")
    ),
    *(View("GET", f"/export/payments.{name}", partial(export_payments, name)) for name in export.EXPORT_FORMATS),
)
