"""The tracked tools page: the owner's patterns for tools that pay."""

from starlette.responses import Response

from owl_ledger.ledger import patterns
from owl_ledger.model.errors import DuplicateRecordError, InvalidInputError, UnavailableError
from owl_ledger.model.payment import Pattern
from owl_ledger.web.request_context import RequestContext
from owl_ledger.web.routing import View

_MATCH_COUNT = 5


def _render_patterns(request: RequestContext, preview: str = "", status: int = 200, error: str = "") -> Response:
    try:
        matches = patterns.find_matching_calls(request.context, preview, _MATCH_COUNT) if preview else None
    except InvalidInputError as pattern_error:
        matches, status, error = None, 400, str(pattern_error)
    tracked = patterns.list_patterns(request.context)
    return request.render_page(
        "patterns.html", status, error=error, patterns=tracked, preview_pattern=preview, matches=matches
    )


def show_patterns(request: RequestContext) -> Response:
    return _render_patterns(request, request.http.query_params.get("try", ""))


def _preview_pattern(request: RequestContext) -> Response:
    return _render_patterns(request, request.get_form_field("pattern"))


def _add_pattern(request: RequestContext) -> Response:
    text = request.get_form_field("pattern")
    optional = (request.get_form_field(name) or None for name in ("category", "amount_path", "payee_path", "currency"))
    category, amount_path, payee_path, currency = optional
    pattern = Pattern(text, request.get_form_field("description"), category, amount_path, payee_path, currency)
    try:
        patterns.add_pattern(request.context, pattern)
    except (InvalidInputError, DuplicateRecordError) as error:
        return _render_patterns(request, status=400, error=str(error))
    message = f"Now tracking {text}."
    return (
        _send_to_community(request, text, message)
        if request.get_form_field("offer")
        else request.redirect_with_flash("/tools", message)
    )


def _send_to_community(request: RequestContext, text: str, prefix: str = "") -> Response:
    try:
        patterns.submit_pattern(request.context, text)
    except UnavailableError as error:
        return _render_patterns(request, error=f"{prefix} {error}")
    return request.redirect_with_flash("/tools", f"{prefix} It was offered to the community list.")


def _get_tracked_pattern(request: RequestContext) -> str:
    """Not stripped, because whitespace can be part of a pattern."""
    return str(request.form.get("tracked", ""))


def _submit_pattern(request: RequestContext) -> Response:
    pattern = _get_tracked_pattern(request)
    if not request.is_confirmed:
        consequence = f"The pattern {pattern}, its description and its category will be sent to the community list."
        return request.render_confirmation("Submit this pattern?", consequence, "Send it", "/tools")
    return _send_to_community(request, pattern)


def _adopt_pattern(request: RequestContext) -> Response:
    patterns.adopt_pattern(request.context, _get_tracked_pattern(request))
    return request.redirect_with_flash(
        "/tools", f"{_get_tracked_pattern(request)} is now yours, and its calls are guarded."
    )


def _remove_pattern(request: RequestContext) -> Response:
    patterns.remove_pattern(request.context, _get_tracked_pattern(request))
    return request.redirect_with_flash("/tools", f"No longer tracking {_get_tracked_pattern(request)}.")


_ACTIONS = {
    "try": _preview_pattern,
    "add": _add_pattern,
    "submit": _submit_pattern,
    "adopt": _adopt_pattern,
    "remove": _remove_pattern,
}


def apply_action(request: RequestContext) -> Response:
    if request.get_form_field("step") not in _ACTIONS:
        raise InvalidInputError(f"Give one of {', '.join(_ACTIONS)} as the step.")
    return _ACTIONS[request.get_form_field("step")](request)


VIEWS = (View("GET", "/tools", show_patterns, "viewer"), View("POST", "/tools", apply_action, "owner", "/tools"))
