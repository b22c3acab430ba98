"""`owl mcp proxy`: a server process and its pipes. Lines are forwarded byte for byte."""

import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from threading import Lock, Thread
from typing import IO, Final
from urllib.parse import urlsplit

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.hosts.mcp.call_tracker import CallTracker
from owl_ledger.model.errors import LedgerError, UsageError

UPSTREAM_VARIABLE: Final = "OWL_MCP_UPSTREAM"
_FORWARDED_SIGNALS: Final = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_BUFFER_BYTES: Final = 64 * 1024
# An orphaned child of the server can hold its stdout open indefinitely.
_DRAIN_TIMEOUT_SECONDS: Final = 1.0


class ServerStartError(LedgerError):
    code = "not_started"
    exit_code = 127


def run_http_proxy(client: LedgerClient, url: str, header_lines: Sequence[str], session: str | None) -> int:
    """Run the proxy in front of `http_bridge`. Each of `header_lines` is `Name: value`, with `${VARIABLE}` expanded."""
    try:
        parts = urlsplit(url)
        is_loopback = re.fullmatch(r"localhost|127(\.\d+){3}|::1", parts.hostname or "")
        is_valid = parts.port != 0 and (
            parts.hostname if parts.scheme == "https" else parts.scheme == "http" and is_loopback
        )
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError("--url must be an https:// URL, or an http:// URL of a loopback address.")
    upstream = json.dumps([url, dict(map(_parse_header, header_lines))])
    command = [sys.executable, "-P", "-m", "owl_ledger.hosts.mcp.http_bridge"]
    return run_proxy(client, command, session, os.environ | {UPSTREAM_VARIABLE: upstream})


def _parse_header(line: str) -> tuple[str, str]:
    """An error never quotes the value, which is usually a credential."""
    if not (match := re.fullmatch(r"(?as)([\w-]+):(.*)", line)):
        raise UsageError('--header must have the form "Name: value".')
    name, value = match.groups()
    for variable in re.findall(r"\$\{(\w+)\}", value):
        if not os.environ.get(variable):
            raise UsageError(f"The header {name} uses the variable {variable}, which is not set.")
        value = value.replace(f"${{{variable}}}", os.environ[variable])
    if not (value.isascii() and value.strip().isprintable()):
        raise UsageError(f"The value of the header {name} must be printable ASCII.")
    return name, value.strip()


def run_proxy(
    client: LedgerClient, command: Sequence[str], session: str | None, environment: Mapping[str, str] | None = None
) -> int:
    """Return the server's exit code, or 128 plus the number of the signal that killed it."""
    try:
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=_BUFFER_BYTES, env=environment
        )
    except OSError as error:
        raise ServerStartError(f"The MCP server {command[0]!r} can't be started: {error.strerror}.") from None
    for number in _FORWARDED_SIGNALS:
        signal.signal(number, lambda number, _: server.send_signal(number))
    assert server.stdin and server.stdout
    relay = _StdioRelay(CallTracker(client, session), server.stdin, server.stdout)
    exit_code = server.wait()
    for number in _FORWARDED_SIGNALS:
        signal.signal(number, lambda *_: relay.abort_drain())
    relay.drain_responses()
    return exit_code if exit_code >= 0 else 128 - exit_code


class _StdioRelay:
    """One thread per direction, so that a blocked reader on one side does not stall the other."""

    def __init__(self, tracker: CallTracker, to_server: IO[bytes], from_server: IO[bytes]) -> None:
        self._tracker = tracker
        self._write_lock = Lock()
        self._is_responding = self._is_aborted = False
        self._response_thread = Thread(target=self._forward_responses, args=(from_server,), daemon=True)
        self._response_thread.start()
        Thread(target=self._forward_requests, args=(to_server,), daemon=True).start()

    def drain_responses(self) -> None:
        """Forward the output that the server wrote before it exited."""
        self._response_thread.join(_DRAIN_TIMEOUT_SECONDS)
        while self._is_responding and not self._is_aborted:
            self._response_thread.join(_DRAIN_TIMEOUT_SECONDS)
        self._tracker.close()

    def abort_drain(self) -> None:
        """Stop waiting for a client that is not reading."""
        self._is_aborted = True

    def _forward_requests(self, to_server: IO[bytes]) -> None:
        # Not sys.stdin: the interpreter aborts at exit if a daemon thread holds its lock.
        with suppress(OSError), to_server, open(0, "rb", _BUFFER_BYTES, closefd=False) as from_client:
            for line in from_client:
                request, denial = self._tracker.filter_client_line(line)
                self._write_to_client(denial)
                to_server.write(request)
                to_server.flush()

    def _forward_responses(self, from_server: IO[bytes]) -> None:
        for line in from_server:
            self._is_responding = True
            try:
                self._tracker.observe_server_line(line)  # Record it before the client can send a duplicate.
                self._write_to_client(line)
            finally:
                self._is_responding = False
        self._tracker.close()
        with self._write_lock, open(os.devnull, "wb") as devnull:
            os.dup2(devnull.fileno(), 1)  # Signal EOF to the client.

    def _write_to_client(self, line: bytes) -> None:
        """Ignore write errors: results must be recorded after the client has disconnected too."""
        if line:
            with self._write_lock, suppress(OSError):
                remaining = memoryview(line)
                while remaining:
                    remaining = remaining[os.write(1, remaining) :]
