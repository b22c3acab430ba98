"""JSON-RPC over HTTP to a node that the owner names. A failure is a `NodeError`, and proves nothing."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final

import httpx2

from owl_ledger.model.errors import InvalidInputError, LedgerError, UsageError
from owl_ledger.model.json_codec import MAX_BYTES, Json, decode_json

TIMEOUT_SECONDS: Final = 30.0
RETRY_DELAYS_SECONDS: Final = (0.25, 1.0, 3.0)
MAX_RETRY_DELAY_SECONDS: Final = 30.0
# Providers share the code -32005 between rate limits and size limits, so only the message distinguishes them.
_RATE_LIMIT_MESSAGE: Final = re.compile(r"rate.?limit|too many requests|request rate|per second", re.IGNORECASE)


class NodeError(LedgerError):
    """The node gave no usable response."""

    code = "node_error"


class NodeRejectionError(NodeError):
    """The node rejected this request; a smaller or different one may succeed."""


class _RetryableNodeError(NodeError):
    def __init__(self, message: str, retry_after: str = "") -> None:
        super().__init__(message)
        self.wait_seconds = min(float(retry_after), MAX_RETRY_DELAY_SECONDS) if retry_after.isdecimal() else 0.0


class JsonRpcClient:
    def __init__(self, url: str) -> None:
        try:
            self._url = httpx2.URL(url)
        except httpx2.InvalidURL:
            self._url = httpx2.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host:
            raise UsageError("--rpc takes a node's http:// or https:// address.")
        self.host = self._url.netloc.decode()  # The rest of the URL often has an API key, so it is never shown.
        self._client = httpx2.Client(timeout=TIMEOUT_SECONDS)

    def close(self) -> None:
        self._client.close()

    def call_method(self, method: str, *params: Json) -> Json:
        for wait_seconds in RETRY_DELAYS_SECONDS:
            try:
                return self._call_once(method, params)
            except _RetryableNodeError as error:
                time.sleep(max(wait_seconds, error.wait_seconds))
        return self._call_once(method, params)

    def _call_once(self, method: str, params: tuple[Json, ...]) -> Json:
        response, body = self._post_request(method, params)
        try:
            payload = decode_json(body)
        except InvalidInputError:
            payload = None
        error = payload.get("error") if isinstance(payload, dict) else None
        error_text = str(error.get("message", error) if isinstance(error, dict) else error or "")
        for secret in (*self._url.path.split("/"), *self._url.params.values(), self._url.password):
            error_text = error_text.replace(secret, "…") if len(secret) >= 8 else error_text
        description = f"{self.host} answered {method} with {error_text[:200] or f'HTTP {response.status_code}'}"
        if response.status_code in (429, 502, 503) or _RATE_LIMIT_MESSAGE.search(error_text):
            raise _RetryableNodeError(description, response.headers.get("retry-after", ""))
        if (error and response.status_code not in (401, 403)) or response.status_code in (400, 413, 504):
            raise NodeRejectionError(description)
        if not response.is_success:
            raise NodeError(description)
        if not isinstance(payload, dict) or "result" not in payload:
            raise NodeError(f"{self.host} answered {method} with something other than JSON-RPC")
        return payload["result"]

    def _post_request(self, method: str, params: tuple[Json, ...]) -> tuple[httpx2.Response, bytes]:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        body = bytearray()
        try:
            with self._client.stream("POST", self._url, json=request) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_BYTES:
                        raise NodeRejectionError(f"{self.host} answered {method} with over {MAX_BYTES >> 20} MiB")
        except httpx2.ReadError, httpx2.RemoteProtocolError:
            raise _RetryableNodeError(f"{self.host} dropped the connection during {method}") from None
        except httpx2.HTTPError as error:
            raise NodeError(f"{self.host} did not answer {method} ({type(error).__name__})") from None
        return response, bytes(body)

    @contextmanager
    def translate_parse_errors(self, subject: str) -> Iterator[None]:
        """Raise NodeError if parsing a response fails."""
        try:
            yield
        except LookupError, TypeError, ValueError, AttributeError, ArithmeticError:
            raise NodeError(f"{self.host} sent {subject} that can't be read") from None
