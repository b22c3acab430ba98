"""Run an operation on a server: `POST /v1/operations/NAME`, with its arguments by name."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Final

from owl_ledger.model.errors import ConfigurationError, InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json, encode_json
from owl_ledger.rpc.codec import (
    BODY_TOO_LARGE_MESSAGE,
    MAX_BODY_BYTES,
    OPERATIONS_PATH,
    decode_value,
    get_cached_type_hints,
    hash_token,
)
from owl_ledger.rpc.errors import PayloadTooLargeError, RateLimitError, TransportError, UnauthorizedError, decode_error
from owl_ledger.rpc.http_connection import HttpConnectionPool

HOOK_TIMEOUT_SECONDS: Final = 1.5
_COMMAND_TIMEOUT_SECONDS: Final = 20.0
_SLOW_TIMEOUT_SECONDS: Final = 3600.0
_RETRY_DELAY_SECONDS: Final = 0.1
_MISSING_TOKEN_MESSAGE: Final = (
    "This home uses the server {}, so OWL_TOKEN must hold a token from its owner's `owl token create`. "
    "An MCP server or proxy needs it in the `env` of its entry in the host's settings. "
    "To stop using the server, run `owl uninstall`."
)
_timeout_seconds: Final = ContextVar("timeout_seconds", default=_COMMAND_TIMEOUT_SECONDS)


class RpcClient:
    def __init__(self, server_url: str, token: str) -> None:
        self.token_digest = hash_token(token)
        self._server_url, self._token = server_url, token

    @cached_property
    def _connection_pool(self) -> HttpConnectionPool:
        """Created on first use, so that an invalid URL fails a request as an outage does, and its result is spooled."""
        return HttpConnectionPool(self._server_url)

    @property
    def origin(self) -> str:
        return self._connection_pool.origin

    def call_operation(
        self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: JsonObject, *, is_slow: bool
    ) -> Any:
        """Send the request once, because an operation may not be idempotent."""
        parameter_names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
        arguments = dict(zip(parameter_names, args, strict=False), **kwargs)
        result = self.send_request(name, arguments, _SLOW_TIMEOUT_SECONDS if is_slow else _timeout_seconds.get())
        return decode_value(get_cached_type_hints(function)["return"], result)

    def send_request(
        self, name: str, arguments: JsonObject, timeout_seconds: float, headers: dict[str, str] | None = None
    ) -> Json:
        if not self._token or not (self._token.isascii() and self._token.isprintable()):
            raise UnauthorizedError(_MISSING_TOKEN_MESSAGE.format(self.origin))
        body = encode_json(arguments).encode()
        if len(body) > MAX_BODY_BYTES:
            raise PayloadTooLargeError(BODY_TOO_LARGE_MESSAGE)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json", **(headers or {})}
        deadline = time.monotonic() + timeout_seconds
        while True:
            status, response_body = self._connection_pool.post(OPERATIONS_PATH + name, body, headers, deadline)
            try:
                return self._parse_response(status, response_body)
            except RateLimitError:  # The request had no effect, and the server's counter resets each second.
                if time.monotonic() + 2 * _RETRY_DELAY_SECONDS > deadline:
                    raise
                time.sleep(_RETRY_DELAY_SECONDS)

    def _parse_response(self, status: int, body: bytes) -> Json:
        try:
            response = decode_call_json(body.decode(errors="replace"))
        except InvalidInputError:
            response = None
        if isinstance(response, dict):
            if status == 200 and response.keys() == {"result"}:
                return response["result"]
            if status != 200 and isinstance(response.get("code"), str) and "error" in response:
                raise decode_error(response)
        # For example a reverse proxy's error page, which it may send after forwarding the request.
        raise TransportError(f"The server {self.origin} returned status {status} with a body not from `owl serve`.")

    def close(self) -> None:
        with suppress(ConfigurationError):
            self._connection_pool.close()


def use_hook_timeout() -> AbstractContextManager[object]:
    """Limit the operations inside the `with` block to HOOK_TIMEOUT_SECONDS each."""
    return _timeout_seconds.set(HOOK_TIMEOUT_SECONDS)
