"""Authenticate a request by bearer token, `token` query parameter or cookie."""

from typing import Final
from urllib.parse import quote, urlencode

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from owl_ledger.model.timestamps import DAY
from owl_ledger.web.config import DashboardConfig, Principal

_COOKIE_MAX_AGE_SECONDS: Final = 400 * DAY  # The maximum that browsers accept.


def build_cookie_name(request: Request, purpose: str = "token") -> str:
    """Cookies ignore ports, so the name includes the port: two dashboards on one host keep separate sessions."""
    return f"owl_{purpose}_{request.url.port or 0}"


def set_cookie(request: Request, response: Response, purpose: str, value: str, max_age: int) -> None:
    # SameSite=Strict would withhold the cookie when a link is opened from a chat.
    name, is_tls = build_cookie_name(request, purpose), request.url.scheme == "https"
    response.set_cookie(name, value, max_age, httponly=True, samesite="lax", secure=is_tls)


def _identify_token(config: DashboardConfig, token: str | None) -> Principal | None:
    return config.identify_token(token) if token else None


def authenticate_request(config: DashboardConfig, request: Request) -> Principal | None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return _identify_token(config, token.strip())
    return _identify_token(config, request.cookies.get(build_cookie_name(request)))


def sign_in(config: DashboardConfig, request: Request, token: str) -> Response | None:
    """Store `token` in the cookie and redirect to the URL without it. Return None if authentication fails."""
    presented, current = _identify_token(config, token), authenticate_request(config, request)
    if presented is None and current is None:
        return None
    path = quote(request.scope["path"].lstrip("/")) if request.method != "POST" else ""
    query = urlencode([(name, value) for name, value in request.query_params.multi_items() if name != "token"])
    response = RedirectResponse(f"/{path}?{query}" if query else f"/{path}", 303)
    # Following a view link must not downgrade an owner's session.
    if presented and (current is None or presented.has_role(current.role)):
        set_cookie(request, response, "token", presented.cookie_token or token, _COOKIE_MAX_AGE_SECONDS)
    return response
