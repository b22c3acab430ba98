"""Two extensions of uvicorn's httptools protocol: limits on request headers, and tool calls that bypass ASGI."""

import asyncio
from functools import partial
from typing import Any, Final, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from owl_ledger.server.app import SCOPE_ERROR_KEY, ServerApplication

MAX_HEADER_BYTES: Final = 64 * 1024
_HEADER_TIMEOUT_SECONDS: Final = 30
_RESPONSE_FORMAT: Final = b"HTTP/1.1 200 OK\r\n%bcontent-length: %d\r\ncontent-type: application/json\r\n\r\n%b"


class BoundedHttpProtocol(HttpToolsProtocol):
    """Limits the size and duration of request headers, which need no token."""

    _header_bytes: int | None = 0  # None while a body arrives.
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(_HEADER_TIMEOUT_SECONDS, transport.close)

    def data_received(self, data: bytes | memoryview) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes and not self.transport.is_closing():  # The headers are incomplete.
            self._timer = self._timer or self.loop.call_later(_HEADER_TIMEOUT_SECONDS, self.transport.close)
            if self._header_bytes > MAX_HEADER_BYTES:
                self.send_400_response(f"The request's headers are larger than {MAX_HEADER_BYTES >> 10} KiB.")

    def on_headers_complete(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._header_bytes = self._timer = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


class ToolCallHttpProtocol(BoundedHttpProtocol):
    """Submits a tool call that arrives in one read without an ASGI task, and writes its response in one send."""

    _is_parsing = False
    _deferred_task: tuple[RequestResponseCycle, Any] | None = None

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        if self._is_parsing:
            self._deferred_task = cycle, app
        else:
            super()._start_asgi_task(cycle, app)

    def data_received(self, data: bytes | memoryview) -> None:
        self._is_parsing = True
        try:
            super().data_received(data)
        finally:
            self._is_parsing = False
        if self._deferred_task is None:
            return
        (cycle, app), self._deferred_task = self._deferred_task, None
        application, scope = cast("ServerApplication", self.config.app), cast("Any", cycle.scope)
        respond = partial(self._send_response, cycle, app)
        if cycle.more_body or self.flow.write_paused or not application.submit_tool_call(scope, cycle.body, respond):
            self._start_asgi_task(cycle, app)

    def _send_response(self, cycle: RequestResponseCycle, app: Any, outcome: bytes | Exception) -> None:
        if isinstance(outcome, Exception):
            cast("Any", cycle.scope)[SCOPE_ERROR_KEY] = outcome
            self._start_asgi_task(cycle, app)
        elif not (cycle.disconnected or self.transport.is_closing()):
            cycle.response_started = cycle.response_complete = True
            headers = b"".join([b"%b: %b\r\n" % header for header in cycle.default_headers])
            headers += b"" if cycle.keep_alive else b"connection: close\r\n"
            self.transport.write(_RESPONSE_FORMAT % (headers, len(outcome), outcome))
            if not cycle.keep_alive:
                self.transport.close()
            self.on_response_complete()
