"""mitmproxy's hooks. It logs an exception in a hook and forwards the request, so these refuse on any error."""

# mypy: allow-untyped-calls
import asyncio
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from hmac import compare_digest
from typing import Final

from mitmproxy import connection, ctx, http, tls
from mitmproxy.addons.proxyserver import Proxyserver

from owl_ledger.hosts.http_proxy.environment import ProxyConfig
from owl_ledger.hosts.http_proxy.payments import OpenPayment, PaymentTracker
from owl_ledger.hosts.http_proxy.refusals import build_refusal
from owl_ledger.hosts.http_proxy.requests import (
    MAX_BODY_BYTES,
    TOO_LARGE,
    HttpRequest,
    HttpResponse,
    RequestInspector,
    has_payment_credential,
    has_transaction_marker,
    is_payment_endpoint,
    normalize_url,
    parse_rpc_ids,
)
from owl_ledger.hosts.http_proxy.routing import find_upstream_proxy, format_basic_authorization, is_model_api
from owl_ledger.log import get_logger
from owl_ledger.model.call import Call
from owl_ledger.model.errors import LedgerError, PaymentBlocked
from owl_ledger.model.text import escape_unprintable

# A body of another type and of unknown length may be a duplex stream, which buffering would deadlock.
_BUFFERED_TYPES: Final = re.compile(r"$|text/plain|application/([\w.-]+\+)?json(?!l|-seq)|application/x-www-form")
_MARKER_OVERLAP_BYTES: Final = 128


@dataclass
class FlowState:
    is_too_large: bool = False
    is_forwarded: bool = False
    payment: OpenPayment | None = None
    lookup: Call | None = None
    websocket_payments: dict[frozenset[str], OpenPayment] = field(default_factory=dict)  # By JSON-RPC ids.

    def start_streaming(self, flow: http.HTTPFlow, prefix: bytes = b"") -> bool:
        """Stream the request's body, of which `prefix` has arrived. Return False if it may be a payment."""
        if is_payment_endpoint(_convert_request(flow.request)) or has_transaction_marker(prefix):
            return False
        tail, is_json = b"", None

        def scan_chunk(chunk: bytes) -> list[bytes]:
            nonlocal tail, is_json
            if is_json is None and chunk.strip():
                is_json = chunk.lstrip()[:1] in b"[{"
            if is_json and not self.is_too_large and has_transaction_marker(b"[" + tail + chunk):
                self.is_too_large = True
                _print_message(TOO_LARGE)
                _get_proxy_server().connections[flow.client_conn.id].close_connection(flow.client_conn)
            tail = (tail + chunk[-_MARKER_OVERLAP_BYTES:])[-_MARKER_OVERLAP_BYTES:]
            return [chunk] if chunk and not self.is_too_large else []

        flow.request.stream = scan_chunk
        return True


def get_flow_state(flow: http.HTTPFlow) -> FlowState:
    state: FlowState = flow.metadata.get("owl") or flow.metadata.setdefault("owl", FlowState())
    return state


class GuardAddon:
    def __init__(self, config: ProxyConfig, tracker: PaymentTracker) -> None:
        self._authorization = format_basic_authorization(config.credentials).encode()
        self._tracker = tracker
        self._inspector = RequestInspector()
        self._tunnel_ids: set[str] = set()

    def http_connect(self, flow: http.HTTPFlow) -> None:
        if self._authenticate_and_route(flow, "https"):
            self._tunnel_ids.add(flow.client_conn.id)

    def http_connect_upstream(self, flow: http.HTTPFlow) -> None:
        for scheme in ("https", "http"):
            upstream = find_upstream_proxy(scheme, flow.request.host, flow.request.port)
            if upstream and upstream.authorization and upstream.address == flow.server_conn.address:
                flow.request.headers["Proxy-Authorization"] = upstream.authorization
                return

    def client_disconnected(self, client: connection.Client) -> None:
        self._tunnel_ids.discard(client.id)

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        data.ignore_connection = bool(data.context.server.address and is_model_api(*data.context.server.address))

    def tls_failed_server(self, data: tls.TlsData) -> None:
        _print_message(f"TLS to {data.conn.sni} failed: {data.conn.error}. To trust a private CA, set SSL_CERT_FILE.")

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if flow.client_conn.id not in self._tunnel_ids and not self._authenticate_and_route(flow, "http"):
            return
        headers = flow.request.headers
        if "content-length" in headers:
            is_streamed = int(headers["content-length"]) > MAX_BODY_BYTES and not _is_buffered_type(flow.request)
        else:
            may_have_body = "transfer-encoding" in headers or flow.request.method in ("POST", "PUT", "PATCH")
            is_streamed = may_have_body and not _is_buffered_type(flow.request)
        if is_streamed:
            get_flow_state(flow).start_streaming(flow)

    async def request(self, flow: http.HTTPFlow) -> None:
        if flow.response or flow.request.stream:
            return
        state, request = get_flow_state(flow), _convert_request(flow.request)
        try:
            if state.is_too_large:
                raise PaymentBlocked(TOO_LARGE)
            if self._tracker.is_ledger_request(request):
                return
            if call := self._inspector.build_payment_call(request):
                state.payment = await self._run(self._tracker.admit_payment, call)
            elif self._tracker.has_pending_reference(request):
                state.lookup = self._inspector.build_call(request)
        except Exception as error:
            status, body = build_refusal(request.body, _report_refusal(error))
            headers = {"Content-Type": "application/json", "Stripe-Should-Retry": "false"}
            flow.response = http.Response.make(status, body, headers)

    async def responseheaders(self, flow: http.HTTPFlow) -> None:
        state, response = get_flow_state(flow), flow.response
        if response is None or not state.is_forwarded:
            return
        if state.payment and response.status_code < 300 and has_payment_credential(_convert_request(flow.request)):
            # The receipt is a header, and the body is the purchased content, which may be an endless stream.
            payment, state.payment = state.payment, None
            await self._run(self._tracker.record_response, payment, _convert_response(response))
        response.stream = not (state.payment or state.lookup or response.status_code == 402)

    async def response(self, flow: http.HTTPFlow) -> None:
        state = get_flow_state(flow)
        if flow.response is None or flow.response.stream or not state.is_forwarded:
            return
        response = _convert_response(flow.response)
        if response.status == 402:
            self._inspector.remember_challenge(normalize_url(flow.request.url), response)
        if payment := state.payment:
            state.payment = None
            await self._run(self._tracker.record_response, payment, response, flow.client_conn.connected)
        elif state.lookup:
            await self._run(self._tracker.record_lookup, state.lookup, response)

    async def error(self, flow: http.HTTPFlow) -> None:
        state = get_flow_state(flow)
        if payment := state.payment:
            state.payment = None
            await self._run(
                self._tracker.record_interruption if state.is_forwarded else self._tracker.cancel_payment, payment
            )
        if flow.killable:
            flow.kill()  # The program sees the connection drop, as it would without a proxy, and not a 502.

    async def websocket_message(self, flow: http.HTTPFlow) -> None:
        assert flow.websocket
        message, payments = flow.websocket.messages.pop(), get_flow_state(flow).websocket_payments
        if not message.from_client:
            ids = parse_rpc_ids(message.content) if payments and not message.injected else frozenset()
            if key := next((key for key in payments if key & ids), None):
                response = HttpResponse(200, {}, message.content.decode(errors="replace"))
                await self._run(self._tracker.record_response, payments.pop(key), response)
        elif has_transaction_marker(message.content):
            try:
                if call := self._inspector.build_payment_call(
                    HttpRequest("POST", flow.request.url, {}, message.content)
                ):
                    payments[parse_rpc_ids(message.content)] = await self._run(self._tracker.admit_payment, call)
            except Exception as error:
                message.drop()
                refusal = build_refusal(message.content, _report_refusal(error))[1]
                _get_proxy_server().inject_websocket(flow, True, refusal)

    async def websocket_end(self, flow: http.HTTPFlow) -> None:
        for payment in get_flow_state(flow).websocket_payments.values():
            await self._run(self._tracker.record_interruption, payment)

    def _authenticate_and_route(self, flow: http.HTTPFlow, scheme: str) -> bool:
        authorization = flow.request.headers.pop("Proxy-Authorization", "")
        if not compare_digest(authorization.encode(errors="replace"), self._authorization):
            flow.response = http.Response.make(407, b"", {"Proxy-Authenticate": 'Basic realm="owl run"'})
            return False
        flow.request.headers.pop("Proxy-Connection", None)
        try:
            upstream = find_upstream_proxy(scheme, flow.request.host, flow.request.port)
        except ValueError as error:
            _print_message(str(error))
            flow.response = http.Response.make(502, str(error))
            return False
        via = (upstream.scheme, upstream.address) if upstream else None
        if via != flow.server_conn.via:
            flow.server_conn.via = via
        return True

    def _run[*Arguments, T](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> asyncio.Future[T]:
        return asyncio.wrap_future(self._tracker.submit(function, *arguments))


def _get_proxy_server() -> Proxyserver:
    server: Proxyserver = ctx.master.addons.get("proxyserver")
    return server


def _is_buffered_type(request: http.Request) -> bool:
    return _BUFFERED_TYPES.match(request.headers.get("content-type", "").lower()) is not None


def _convert_request(request: http.Request) -> HttpRequest:
    headers = {name.lower(): value for name, value in request.headers.items()}
    return HttpRequest(request.method, normalize_url(request.url), headers, request.raw_content or b"")


def _convert_response(response: http.Response) -> HttpResponse:
    headers = {name.lower(): value for name, value in response.headers.items()}
    body = response.get_content(strict=False) or b""
    return HttpResponse(response.status_code, headers, body[:MAX_BODY_BYTES].decode(errors="replace"))


def _report_refusal(error: Exception) -> str:
    """Print and return the reason. Many clients hide the body of an error response."""
    if isinstance(error, PaymentBlocked):
        reason = error.reason
    elif isinstance(error, LedgerError):
        reason = f"Payment blocked: {error}"
    else:
        get_logger(__name__).exception("The proxy could not check a request.")
        reason = f"Payment blocked: the request could not be checked ({type(error).__name__}). Tell the owner."
    _print_message(reason)
    return reason


def _print_message(text: str) -> None:
    with suppress(OSError):
        print(f"owl-ledger: {escape_unprintable(text)}", file=sys.stderr, flush=True)
