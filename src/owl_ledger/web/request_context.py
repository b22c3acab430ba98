"""An authenticated request and its response builders."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, Final
from urllib.parse import parse_qsl, quote, unquote, urlencode

from starlette.datastructures import MultiDict
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import get_entry_count
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, encode_json
from owl_ledger.reports.export import EXPORT_FORMATS
from owl_ledger.reports.overview import load_dashboard_status
from owl_ledger.reports.sample_marker import is_sample
from owl_ledger.web.auth import build_cookie_name, set_cookie
from owl_ledger.web.config import DashboardConfig, Principal
from owl_ledger.web.form_keys import generate_form_key
from owl_ledger.web.formatting import TimeFormatter
from owl_ledger.web.rendering import render_template

REFRESH_HEADER: Final = "x-owl-refresh"
_FLASH_MAX_AGE_SECONDS: Final = 30
_MAX_FLASH_LENGTH: Final = 300  # Fits a cookie when percent-encoded.
_MEDIA_TYPES: Final = {
    extension: f"{media_type}; charset=utf-8" if media_type.startswith("text/") else media_type
    for media_type, extension in (*EXPORT_FORMATS.values(), ("text/plain", "txt"))
}


def build_json_response(value: Json, status: int = 200) -> Response:
    return Response(encode_json(value), status, media_type=_MEDIA_TYPES["json"])


def build_attachment_headers(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"', "Content-Type": _MEDIA_TYPES[name.split(".")[-1]]}


class _ClosingStreamResponse(StreamingResponse):
    """Closes the generator when the client disconnects. Starlette does not, which would leak the connection."""

    def __init__(self, chunks: Generator[bytes], headers: dict[str, str]) -> None:
        super().__init__(chunks, headers=headers)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._chunks):
            await super().__call__(scope, receive, send)


class RequestContext:
    def __init__(
        self, config: DashboardConfig, request: Request, principal: Principal, context: LedgerContext, body: bytes
    ) -> None:
        self.config = config
        self.http = request
        self.path: str = request.scope["path"]
        self.principal = principal
        self.context = context
        self.body = body

    def get_query_param(self, name: str) -> str:
        return self.http.query_params.get(name, "").strip()

    def parse_int_param(self, name: str, default: int) -> int:
        text = self.get_query_param(name)
        if text and not re.fullmatch(r"-?[0-9]{1,15}", text):
            raise InvalidInputError(f"{name} is {text[:60]!r}: it must be a whole number.")
        return int(text) if text else default

    @cached_property
    def form(self) -> MultiDict:
        return MultiDict(parse_qsl(self.body.decode(errors="replace")))

    def get_form_field(self, name: str) -> str:
        return str(self.form.get(name, "")).strip()

    @cached_property
    def form_key(self) -> str:
        """The one-time key of this page's forms. A background refresh sends that of the open page."""
        return self.http.headers.get(REFRESH_HEADER) or generate_form_key()

    @cached_property
    def refresh_url(self) -> str:
        """The URL that the page's script fetches to update its live regions."""
        return f"/{quote(self.path.lstrip('/'))}?{self.http.url.query}".rstrip("?")

    @property
    def is_confirmed(self) -> bool:
        return self.get_form_field("confirmed") == "yes"

    def render_confirmation(self, question: str, consequence: str, button_label: str, cancel_path: str) -> Response:
        """Render a page that submits the same form again with `is_confirmed` set."""
        labels = {"question": question, "consequence": consequence, "button_label": button_label}
        self.refresh_url = cancel_path
        return self.render_page("confirmation.html", 200, error="", cancel_path=cancel_path, **labels)

    @cached_property
    def time_formatter(self) -> TimeFormatter:
        return TimeFormatter(self.context.get_timestamp(), self.context.load_settings().zone)

    @property
    def home_currency(self) -> str:
        """The currency of converted totals. Empty if conversion is off."""
        return self.context.load_settings().home_currency

    def build_link(self, path: str, **changes: str) -> str:
        """Return `path` with the current query parameters, minus pagination. An empty value removes a parameter."""
        parameters = {**self.http.query_params, "cursor": "", "whole": "", **changes}
        query = urlencode({name: value for name, value in parameters.items() if value})
        return f"{path}?{query}" if query else path

    def render_page(self, template: str, status: int = 200, *, error: str = "", **values: Any) -> Response:
        flash = unquote(self.http.cookies.get(build_cookie_name(self.http, "flash"), ""))
        values |= {"request": self, "time_formatter": self.time_formatter, "flash": flash, "error": error}
        values |= {"is_sample": is_sample(self.context.home), "dashboard": load_dashboard_status(self.context)}
        response = render_template(template, status, **values)
        if flash:
            set_cookie(self.http, response, "flash", "", 0)
        return response

    def redirect_with_flash(self, path: str, message: str) -> Response:
        """Redirect to `path`, which shows `message` once. A cookie carries it, because a URL can be forged."""
        response = RedirectResponse(path, 303)
        text = quote(message[:_MAX_FLASH_LENGTH], safe="", errors="replace")
        set_cookie(self.http, response, "flash", text, _FLASH_MAX_AGE_SECONDS)
        return response

    def stream_response(
        self, encode: Callable[[LedgerContext], Iterator[bytes]], file_stem: str = "", extension: str = "json"
    ) -> Response:
        """Stream in constant memory. The stream outlives this request's connection, so it opens its own."""

        def generate_chunks() -> Generator[bytes]:
            with self.config.open_ledger(self.principal) as context:
                yield from encode(context)

        get_entry_count(self.context)  # Fail before the headers are sent, not with a truncated file.
        name = f"{file_stem}-{self.context.get_timestamp()[:10]}.{extension}"
        return _ClosingStreamResponse(
            generate_chunks(),
            build_attachment_headers(name) if file_stem else {"Content-Type": _MEDIA_TYPES[extension]},
        )
