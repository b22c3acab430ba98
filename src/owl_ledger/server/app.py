"""The ASGI application: enforce the limits, then run each request in a worker thread."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Final

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.tokens import authenticate_token, has_token_format
from owl_ledger.model.errors import InvalidInputError, LedgerError, NotFoundError, UnavailableError
from owl_ledger.model.json_codec import JsonObject, encode_json
from owl_ledger.rpc.codec import BODY_TOO_LARGE_MESSAGE, MAX_BODY_BYTES, PATTERNS_VERSION_HEADER, REQUEST_ID_HEADER
from owl_ledger.rpc.errors import (
    ForbiddenError,
    PayloadTooLargeError,
    RateLimitError,
    UnauthorizedError,
    encode_error,
    get_http_status,
)
from owl_ledger.server import routes
from owl_ledger.server.batch import BUSY_MESSAGE, Job, JobResult
from owl_ledger.server.group_commit import QUEUE_TIMEOUT_SECONDS, GroupCommitter
from owl_ledger.server.ledger_pool import LedgerPool, check_health
from owl_ledger.server.monitoring import report_decision, report_failed_sign_in
from owl_ledger.server.openapi import build_openapi_document
from owl_ledger.web.app import create_app
from owl_ledger.web.config import DashboardConfig, Principal

type Responder = Callable[[bytes | Exception], None]

SCOPE_ERROR_KEY: Final = "owl.error"  # The error of a request that `submit_tool_call` has already run.
_HEADERS: Final = [name.lower().encode() for name in ("Authorization", REQUEST_ID_HEADER, PATTERNS_VERSION_HEADER)]
_SMALL_BODY_BYTES: Final = 128 * 1024
_BODY_TIMEOUT_SECONDS: Final = 30.0
_METRICS_TYPE: Final = "text/plain; version=0.0.4"
_ERROR_HEADERS: Final = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


async def _await_job[T](thread_future: Future[T], run_timeout_seconds: float | None) -> T:
    """Cancel a job that is still queued after the queue timeout, because its client has timed out too."""
    future = asyncio.wrap_future(thread_future)
    await asyncio.wait([future], timeout=QUEUE_TIMEOUT_SECONDS)
    if not (future.done() or thread_future.cancel()):
        await asyncio.wait([future], timeout=run_timeout_seconds)
    if future.cancel() or thread_future.cancelled():
        raise UnavailableError(BUSY_MESSAGE)
    return future.result()


class _PendingCall:
    """A tool call in the committer's queue. `respond` receives its response body or its error, exactly once."""

    def __init__(self, respond: Responder) -> None:
        self.loop = asyncio.get_running_loop()
        self._respond: Responder | None = respond
        self._timer = self.loop.call_later(2 * QUEUE_TIMEOUT_SECONDS, self._fail_as_busy)

    def _fail_as_busy(self) -> None:
        self.complete(JobResult(None, UnavailableError(BUSY_MESSAGE)))

    def complete(self, result: JobResult) -> None:
        self._timer.cancel()
        respond, self._respond = self._respond, None
        body, decision = result.value or (b"", None)
        if decision:
            report_decision(decision)
        if respond:
            respond(result.error or body)


def _deliver_results(results: list[tuple[Job, JobResult]]) -> None:
    """Wake the event loop once for the whole batch."""

    def complete_calls() -> None:
        for job, result in results:
            job.handle.complete(result)

    with suppress(RuntimeError):  # The loop has closed.
        results[0][0].handle.loop.call_soon_threadsafe(complete_calls)


class RateLimiter:
    """Counts each token's requests in the current second."""

    def __init__(self, max_count: int) -> None:
        self._max_count = max_count
        self._second = 0
        self._counts: Counter[str] = Counter()

    def count_request(self, secret: str) -> None:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._counts = second, Counter()
        self._counts[secret] += 1
        if self._counts[secret] > self._max_count:
            raise RateLimitError(f"This token exceeded the limit of {self._max_count:,} requests per second.")


def _build_json_response(value: JsonObject, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode_json(value), status, headers, "application/json")


def _create_dashboard(ledger_pool: LedgerPool, allowed_hosts: Collection[str] | None) -> ASGIApp:
    def authenticate_principal(secret: str) -> Principal | None:
        with ledger_pool.acquire_context() as context:
            token = authenticate_token(context, secret)
        if secret and (token is None or token.role == "agent"):
            report_failed_sign_in("dashboard", 403 if token else 401, "")
        if token and token.role == "agent":
            raise ForbiddenError("The dashboard is for viewers and owners, and this is an agent's token.")
        return token and Principal(token.name, token.role)

    return create_app(
        DashboardConfig(
            authenticate_principal,
            lambda principal: ledger_pool.acquire_context(principal.name, principal.role),
            allowed_hosts,
            "owl token create NAME --role owner",
        )
    )


class ServerApplication:
    def __init__(self, ledger_pool: LedgerPool, rate_limit: int, allowed_hosts: Collection[str] | None) -> None:
        self._ledger_pool = ledger_pool
        self._routes = routes.build_routes()
        self._rate_limiter = RateLimiter(rate_limit)
        self._dashboard = _create_dashboard(ledger_pool, allowed_hosts)
        self._openapi_document = build_openapi_document()
        self._version = version("owl-ledger")
        self._group_committer = GroupCommitter(ledger_pool.create_client(), _deliver_results)
        self._executor = ThreadPoolExecutor(4)

    async def _run_in_pool[T](self, job: Callable[[LedgerClient], T], run_timeout_seconds: float | None = None) -> T:
        def run_with_client() -> T:
            with self._ledger_pool.acquire_client() as client:
                return job(client)

        return await _await_job(self._executor.submit(run_with_client), run_timeout_seconds)

    def submit_tool_call(self, scope: Scope, body: bytearray, respond: Responder) -> bool:
        """Queue a complete request for the group commit. Return False if it must go through ASGI instead."""
        route = self._routes.get(scope["path"])
        if not (route and route.is_on_call_path and scope["method"] == "POST" and len(body) <= _SMALL_BODY_BYTES):
            return False
        try:
            request = self._parse_headers(scope, bytes(body))
        except LedgerError as error:
            respond(error)
        else:
            self._group_committer.submit(partial(routes.handle_request, route, request), _PendingCall(respond))
        return True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (scope["path"].startswith("/v1/") or scope["path"] in ("/health", "/metrics", "/openapi.json")):
            await self._dashboard(scope, receive, send)
            return
        try:
            response = await self._build_response(scope, receive)
        except LedgerError as error:
            status = get_http_status(error)
            if status in (401, 403):
                report_failed_sign_in(scope["path"], status, (scope.get("client") or [""])[0])
            response = _build_json_response(encode_error(error), status, _ERROR_HEADERS.get(status))
        await response(scope, receive, send)

    async def _build_response(self, scope: Scope, receive: Receive) -> Response:
        if error := scope.get(SCOPE_ERROR_KEY):
            raise error
        path, route = scope["path"], self._routes.get(scope["path"])
        if route is None and path.startswith("/v1/"):
            raise NotFoundError("This server has no such route. If `owl` requested it, upgrade the server.")
        methods = ("POST",) if route else ("GET", "HEAD")
        if scope["method"] not in methods:
            error = InvalidInputError(f"The method must be {methods[0]}.")
            return _build_json_response(encode_error(error), 405, {"Allow": ", ".join(methods)})
        if route:
            return Response(await self._run_route(route, scope, receive), media_type="application/json")
        if path == "/health":
            await self._run_in_pool(check_health, 0)
            return _build_json_response({"status": "ok", "version": self._version})
        if path == "/metrics":
            request = self._parse_headers(scope)
            return Response(await self._run_in_pool(partial(routes.handle_metrics, request)), media_type=_METRICS_TYPE)
        return _build_json_response(self._openapi_document)

    def _parse_headers(self, scope: Scope, body: bytes = b"") -> routes.ApiRequest:
        headers = dict(reversed(scope["headers"]))  # The first of a repeated header counts.
        authorization, request_id, patterns_version = [headers.get(name, b"").decode("latin-1") for name in _HEADERS]
        scheme, _, secret = authorization.partition(" ")
        request = routes.ApiRequest(secret.strip(), request_id, patterns_version, body)
        if scheme.lower() != "bearer" or not has_token_format(request.secret):
            raise UnauthorizedError(routes.UNAUTHORIZED_MESSAGE)
        self._rate_limiter.count_request(request.secret)
        return request

    async def _run_route(self, route: routes.ApiRoute, scope: Scope, receive: Receive) -> bytes:
        request, headers = self._parse_headers(scope), Headers(scope=scope)
        body_size = None if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        if body_size and body_size > MAX_BODY_BYTES:
            raise PayloadTooLargeError(BODY_TOO_LARGE_MESSAGE)
        if body_size is None or body_size > _SMALL_BODY_BYTES:  # Authorize before buffering a large body.
            await self._run_in_pool(partial(routes.authorize_request, route.roles, request), 0)
        request = request._replace(body=await _read_body(receive))
        job = partial(routes.handle_request, route, request)
        if route.is_on_call_path and len(request.body) <= _SMALL_BODY_BYTES:
            outcomes: asyncio.Queue[bytes | Exception] = asyncio.Queue()
            self._group_committer.submit(job, _PendingCall(outcomes.put_nowait))
            if isinstance(outcome := await outcomes.get(), Exception):
                raise outcome
            return outcome
        body, decision = await self._run_in_pool(job)
        if decision:
            report_decision(decision)
        return body

    def close(self) -> None:
        self._group_committer.close()
        self._executor.shutdown(wait=False)
        self._ledger_pool.close()


async def _read_body(receive: Receive) -> bytes:
    body, message = bytearray(), {"more_body": True}
    try:
        async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
            while message.get("more_body"):
                message = dict(await receive())
                body += message.get("body", b"")  # type: ignore[arg-type]
                if len(body) > MAX_BODY_BYTES:
                    raise PayloadTooLargeError(BODY_TOO_LARGE_MESSAGE)
    except TimeoutError:
        message = {}
    if "body" not in message:
        raise InvalidInputError("The request body is incomplete.")
    return bytes(body)
