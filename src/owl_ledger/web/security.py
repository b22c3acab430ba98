"""Reject cross-origin requests and add security headers to every response."""

from collections.abc import Collection
from typing import Final

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from owl_ledger.ledger.approval_links import LINK_PATH_PREFIX

# These use no cookie, so a forged request gains nothing, and they must work under a tunnel's or proxy's host name.
_PUBLIC_PATH_PREFIXES: Final = (LINK_PATH_PREFIX, "/static/")
_SECURITY_HEADERS: Final = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # With no-referrer, browsers send `Origin: null` for our own forms.
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cache-Control": "no-store",
}


class SecurityMiddleware:
    def __init__(self, app: ASGIApp, hosts: Collection[str] | None) -> None:
        self._app = app
        self._hosts = hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        is_public = scope["path"].startswith(_PUBLIC_PATH_PREFIXES)
        error = None if is_public else self._check_origin(scope["method"], Headers(scope=scope))
        app = JSONResponse({"error": error}, 403) if error else self._app
        await app(scope, receive, send_with_headers)

    def _check_origin(self, method: str, headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        name, colon, port = host.rpartition(":")
        if self._hosts is not None and (name if colon and port.isdigit() else host).strip("[]") not in self._hosts:
            return "The Host header is not this dashboard's name."
        # Cookies treat another port of this host as same-site, so compare the whole origin.
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            return "The Origin header names another site."
        is_cross_origin = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_cross_origin and (method != "GET" or headers.get("sec-fetch-mode") != "navigate"):
            return "Another site may link to the dashboard, and nothing more."
        return None
