"""Keep-alive HTTP with one deadline for each request, including name resolution.

httptools parses the responses, because importing http.client would add a quarter to a hook's time.
"""

import os
import select
import socket
import time
from _thread import allocate_lock, start_new_thread
from functools import cached_property
from typing import Final
from urllib.parse import urlsplit
lazy import ssl

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from owl_ledger.model.errors import ConfigurationError
from owl_ledger.rpc.errors import TransportError

_CONNECT_TIMEOUT_SECONDS: Final = 5
_DEFAULT_PORTS: Final = {"http": 80, "https": 443}
_READ_BYTES: Final = 64 * 1024


def is_loopback(host: str) -> bool:
    is_ipv4 = host.count(".") == 3 and host.replace(".", "").isdigit()
    return host in ("localhost", "::1") or (is_ipv4 and host.startswith("127."))


def _get_remaining_seconds(deadline: float) -> float:
    remaining_seconds = deadline - time.monotonic()
    if remaining_seconds <= 0:
        raise TimeoutError
    return remaining_seconds


class _HttpResponse:
    """The parser calls the `on_` methods."""

    def __init__(self) -> None:
        self.status = 0
        self.body = bytearray()
        self.is_keep_alive = self._is_complete = False
        self._parser = HttpResponseParser(self)

    def read_from(self, connection: socket.socket, deadline: float) -> None:
        while not self._is_complete:
            connection.settimeout(_get_remaining_seconds(deadline))  # A socket timeout restarts on every byte.
            data = connection.recv(_READ_BYTES)
            if data:
                self._parser.feed_data(data)
            elif self.status:  # EOF may delimit the body. A truncated body is invalid JSON.
                return
            else:
                raise ConnectionError("it closed the connection without a response")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        if self.status >= 200:  # A 1xx status precedes the final response.
            self._is_complete, self.is_keep_alive = True, self._parser.should_keep_alive()


class HttpConnectionPool:
    """Thread-safe: each request takes an idle connection or opens a new one."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port
            is_plain = url.isascii() and url.isprintable() and not any(character in url for character in " @?")
            if parts.scheme not in _DEFAULT_PORTS or not host or not is_plain:
                raise ValueError
        except ValueError:  # The message omits the URL, which may contain a secret.
            raise ConfigurationError("OWL_SERVER must be an address such as https://ledger.example.com:8750.") from None
        if parts.scheme == "http" and not is_loopback(host):
            raise ConfigurationError(
                f"OWL_SERVER must start with https://, or the token would be sent to {host} unencrypted."
            )
        self.origin = f"{parts.scheme}://{parts.netloc}"
        self._parts, self._host, self._port = parts, host, port or _DEFAULT_PORTS[parts.scheme]
        self._idle: list[socket.socket] = []
        self._process_id = os.getpid()

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def post(self, path: str, body: bytes, headers: dict[str, str], deadline: float) -> tuple[int, bytes]:
        """Return the response's status and body. `headers` are printable ASCII; `deadline` is a monotonic time."""
        headers = {"Host": self._parts.netloc, "Content-Length": str(len(body)), **headers}
        lines = [f"POST {self._parts.path.rstrip('/')}{path} HTTP/1.1", *map(": ".join, headers.items()), "", ""]
        connection, response = None, _HttpResponse()
        try:
            connection = self._pop_idle_connection() or self._connect(
                min(deadline, time.monotonic() + _CONNECT_TIMEOUT_SECONDS)
            )
            connection.settimeout(_get_remaining_seconds(deadline))
            connection.sendall("\r\n".join(lines).encode() + body)
            response.read_from(connection, deadline)
        except (OSError, UnicodeError, HttpParserError, HttpParserUpgrade) as error:
            response.is_keep_alive = False
            raise self._build_transport_error(error) from None
        finally:
            if connection and response.is_keep_alive:
                self._idle.append(connection)
            elif connection:
                connection.close()
        return response.status, bytes(response.body)

    def _build_transport_error(self, error: Exception) -> TransportError:
        timed_out = isinstance(error, TimeoutError)
        cause = "the request timed out" if timed_out else getattr(error, "strerror", None) or error
        message = f"The server {self.origin} can't be reached: {str(cause)[:200].strip().rstrip('.')}."
        return TransportError(message, timed_out=timed_out)

    def _pop_idle_connection(self) -> socket.socket | None:
        if self._process_id != os.getpid():  # After a fork, the connections belong to the parent.
            self.close()
            self._process_id = os.getpid()
        while True:
            try:
                connection = self._idle.pop()
            except IndexError:
                return None
            poll = select.poll()
            poll.register(connection, select.POLLIN)
            if not poll.poll(0):  # An idle connection is readable only if the server has closed it.
                return connection
            connection.close()

    def _connect(self, deadline: float) -> socket.socket:
        """Connect in a thread, because the resolver has no timeout. `threading` is too slow an import for a hook."""
        outcomes: list[socket.socket | Exception] = []
        completion_lock = allocate_lock()

        def run_connect() -> None:
            try:
                outcomes.append(self._open_socket(deadline))
            except Exception as error:
                outcomes.append(error)
            completion_lock.release()

        completion_lock.acquire()
        start_new_thread(run_connect, ())
        if not completion_lock.acquire(timeout=_get_remaining_seconds(deadline)):
            raise TimeoutError
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return outcomes[0]

    def _open_socket(self, deadline: float) -> socket.socket:
        connection = socket.create_connection((self._host, self._port), _get_remaining_seconds(deadline))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        if self._parts.scheme == "https":
            return self._tls_context.wrap_socket(connection, server_hostname=self._host)
        return connection

    def close(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()
