"""Every tool call, with OWL's filters and counts."""

from functools import partial
from typing import Final

from starlette.responses import Response

from owl_ledger.ledger.queries import get_activity_page, get_activity_stats
from owl_ledger.model.query import ActivityQuery
from owl_ledger.reports import export
from owl_ledger.reports.filters import build_activity_query
from owl_ledger.web.request_context import RequestContext
from owl_ledger.web.routing import View

_PAGE_SIZE: Final = 50
FILTERS: Final = ("tool", "wallet", "chain", "status")


def parse_tool_filter(text: str) -> dict[str, str]:
    """Match part of a tool's name, or the whole name if `text` is in double quotes."""
    return {"tool": text[1:-1]} if text[:1] == text[-1:] == '"' else {"tool_substring": text}


def _parse_query(request: RequestContext) -> ActivityQuery:
    filters = {name: request.get_query_param(name) for name in FILTERS}
    filters |= parse_tool_filter(filters.pop("tool"))
    return build_activity_query(request.get_query_param("since"), request.time_formatter.zone, **filters)


def show_activity(request: RequestContext) -> Response:
    query = _parse_query(request)
    return request.render_page(
        "activity.html",
        page=get_activity_page(request.context, query, request.get_query_param("cursor"), _PAGE_SIZE),
        stats=get_activity_stats(request.context, query.since),
        is_filtered=query != ActivityQuery(),
    )


def export_activity(extension: str, request: RequestContext) -> Response:
    encode = export.export_activity_csv if extension == "csv" else export.export_activity_json
    return request.stream_response(partial(encode, query=_parse_query(request)), "activity", extension)


VIEWS = (
    View("GET", "/activity", show_activity, "viewer"),
    *(
        View("GET", f"/export/activity.{extension}", partial(export_activity, extension), "viewer")
        for extension in ("csv", "json")
    ),
)
