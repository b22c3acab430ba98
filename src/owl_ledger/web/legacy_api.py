"""The JSON routes of Spend Ledger and OWL. Dates are in UTC, as in their commands."""

from collections.abc import Generator, Iterator
from datetime import UTC
from functools import partial
from itertools import batched
from typing import Final, Literal

from starlette.responses import Response

from owl_ledger.ledger import patterns
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.queries import get_activity_stats, iterate_activity, iterate_payments
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.errors import DuplicateRecordError, InvalidInputError, NotFoundError, UnavailableError
from owl_ledger.model.json_codec import Json, JsonObject, decode_json, encode_json
from owl_ledger.model.payment import Pattern
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import get_section
from owl_ledger.reports import export, spending
from owl_ledger.reports.filters import build_activity_query, build_utc_payment_query
from owl_ledger.web.pages.activity import FILTERS
from owl_ledger.web.request_context import RequestContext, build_json_response
from owl_ledger.web.routing import View
lazy from owl_ledger.ledger.policy_file import PATTERN_KEYS

_BATCH_SIZE: Final = 500
_DEFAULT_ACTIVITY_LIMIT: Final = 50


def _parse_query(request: RequestContext) -> PaymentQuery:
    filters = {name: request.get_query_param(name) for name in ("service", "skill", "status", "source")}
    return build_utc_payment_query(request.get_query_param("from"), request.get_query_param("to"), **filters)


def _parse_body(request: RequestContext) -> JsonObject:
    try:
        body = decode_json(request.body)
    except InvalidInputError:
        raise InvalidInputError("invalid JSON") from None
    return body if isinstance(body, dict) else {}


def _encode_array(rows: Iterator[Json]) -> Generator[bytes, None, int]:
    """Yield a JSON array in chunks and return its length."""
    count = 0
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        yield f"{',' if count else '['}{encode_json(batch)[1:-1]}".encode()
        count += len(batch)
    yield b"]" if count else b"[]"
    return count


def _encode_transactions(query: PaymentQuery, context: LedgerContext, *, with_count: bool) -> Iterator[bytes]:
    yield b'{"transactions":'
    count = yield from _encode_array(iterate_payments(context, query))
    yield b',"count":%d}' % count if with_count else b"}"


def list_transactions(request: RequestContext) -> Response:
    return request.stream_response(partial(_encode_transactions, _parse_query(request), with_count=True))


def export_transactions(request: RequestContext) -> Response:
    if request.get_query_param("format") == "json":
        return request.stream_response(partial(_encode_transactions, _parse_query(request), with_count=False))
    return request.stream_response(
        partial(export.export_payments_csv, query=_parse_query(request)), "spend-ledger", "csv"
    )


def add_transaction(request: RequestContext) -> Response:
    body = _parse_body(request)
    if not any(map(get_section(body, "service").get, ("name", "url"))):
        raise InvalidInputError("service.name or service.url required")
    try:
        return build_json_response({"transaction": log_payment(request.context, body)}, 201)
    except DuplicateRecordError:
        raise DuplicateRecordError("duplicate transaction (same tx_hash or idempotency_key)") from None


def summarize_period(period: str, request: RequestContext) -> Response:
    return build_json_response(spending.summarize_periods(request.context, _parse_query(request), period, is_utc=True))


def summarize_groups(by: Literal["service", "skill", "tool"], request: RequestContext) -> Response:
    return build_json_response({"groups": spending.summarize_groups(request.context, _parse_query(request), by)})


def verify_chain(request: RequestContext) -> Response:
    result = verify_ledger(request.context)
    return build_json_response({"valid": result.valid, "brokenAt": result.broken_at, "total": result.total})


def get_balance(_: RequestContext) -> Response:
    return build_json_response({"balance": None, "message": "Wallet balance integration not yet configured"})


def _serialize_pattern(pattern: Pattern) -> JsonObject:
    """Return Spend Ledger's four fields, plus any other field that is set."""
    required_fields = ("tool_name_pattern", "description", "category", "added_at")
    return {name: value for name, value in pattern._asdict().items() if value or name in required_fields}


def list_tracked_tools(request: RequestContext) -> Response:
    return build_json_response(
        {
            "tools": [
                _serialize_pattern(pattern)
                for pattern in patterns.list_patterns(request.context)
                if not pattern.community
            ]
        }
    )


def track_tool(request: RequestContext) -> Response:
    body = _parse_body(request)
    fields = {name: body[name] for name in PATTERN_KEYS if body.get(name)}
    if "tool_name_pattern" not in fields:
        raise InvalidInputError("tool_name_pattern required")
    for name, value in fields.items():
        if not isinstance(value, str):
            raise InvalidInputError(f"{name} must be text")
    try:
        pattern = patterns.add_pattern(request.context, Pattern(**fields))
    except DuplicateRecordError:
        raise DuplicateRecordError("pattern already tracked") from None
    is_submitted = body.get("send_to_maintainers") is True
    try:
        if is_submitted:
            patterns.submit_pattern(request.context, pattern.tool_name_pattern)
    except UnavailableError:
        is_submitted = False
    return build_json_response({"tool": _serialize_pattern(pattern), "submitted": is_submitted}, 201)


def untrack_tool(request: RequestContext) -> Response:
    try:
        removed = patterns.remove_pattern(request.context, request.http.path_params["pattern"])
    except NotFoundError:
        raise NotFoundError("pattern not found") from None
    return build_json_response({"removed": removed.tool_name_pattern})


def list_activity(request: RequestContext) -> Response:
    filters = {name: request.get_query_param(name) for name in FILTERS}
    query = build_activity_query(request.get_query_param("since"), UTC, **filters)
    limit = request.parse_int_param("limit", _DEFAULT_ACTIVITY_LIMIT)
    return request.stream_response(
        lambda context: _encode_array(iterate_activity(context, query, limit=None if limit < 0 else limit))
    )


def count_activity(request: RequestContext) -> Response:
    return build_json_response(
        get_activity_stats(request.context, build_activity_query(request.get_query_param("since")).since)
    )


VIEWS = (
    View("GET", "/api/transactions", list_transactions),
    View("POST", "/api/transactions", add_transaction, "owner"),
    *(
        View("GET", f"/api/summary/{period}", partial(summarize_period, period))
        for period in ("daily", "weekly", "monthly")
    ),
    View("GET", "/api/summary/by-service", partial(summarize_groups, "service")),
    View("GET", "/api/summary/by-skill", partial(summarize_groups, "skill")),
    View("GET", "/api/summary/by-tool", partial(summarize_groups, "tool")),
    View("GET", "/api/verify", verify_chain),
    View("GET", "/api/balance", get_balance),
    View("GET", "/api/export", export_transactions),
    View("GET", "/api/tracked-tools", list_tracked_tools),
    View("POST", "/api/tracked-tools", track_tool, "owner"),
    View("DELETE", "/api/tracked-tools/{pattern:path}", untrack_tool, "owner"),
    View("GET", "/api/ledger", list_activity, "viewer"),
    View("GET", "/api/ledger/stats", count_activity, "viewer"),
)
