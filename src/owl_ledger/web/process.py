"""Start and stop the local dashboard's process.

The server locks its PID file while it runs, so a reused PID is never mistaken for it.
It exits when that file is removed, so stopping it normally needs no signal.
"""

import errno
import fcntl
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, Final, NamedTuple

from owl_ledger.model.errors import LedgerError, UsageError
from owl_ledger.store.files import open_private, write_atomically
from owl_ledger.store.home import Home

PID_FILE: Final = "dashboard.pid"
_PORT_FILE: Final = "dashboard.port"
_LOG_FILE: Final = "dashboard.log"
_DEFAULT_PORT: Final = 18920
_START_TIMEOUT_SECONDS: Final = 30
_STOP_TIMEOUT_SECONDS: Final = 5


class DashboardProcess(NamedTuple):
    pid: int
    port: int


def read_configured_port() -> int:
    text = os.environ.get("SPEND_LEDGER_PORT", "").strip() or str(_DEFAULT_PORT)
    if not (text.isascii() and text.isdigit() and len(text) < 6 and 0 < int(text) < 65536):
        raise UsageError(f"SPEND_LEDGER_PORT is {text[:60]!r}: it must be a port from 1 to 65535.")
    return int(text)


def _try_lock(file: BinaryIO, operation: int) -> bool:
    try:
        fcntl.flock(file, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_until(timeout_seconds: float, condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True


def find_running_server(home: Home) -> DashboardProcess | None:
    try:
        with open(home.get_path(PID_FILE), "rb") as pid_file, open(home.get_path(_PORT_FILE), "rb") as port_file:
            if _try_lock(pid_file, fcntl.LOCK_SH):
                return None
            return DashboardProcess(int(pid_file.read()), int(port_file.read()))
    except FileNotFoundError, ValueError:  # ValueError: `start_server` has not written the PID yet.
        return None


def has_pid_file(home: Home) -> bool:
    return os.path.exists(home.get_path(PID_FILE))


def start_server(home: Home) -> tuple[DashboardProcess, bool]:
    """Wait until the server responds. Return it, and whether this call started it."""
    home.create_directory()
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while (server := find_running_server(home)) is None:
        with open(home.get_path(PID_FILE), "a+b", buffering=0, opener=open_private) as pid_file:
            if _try_lock(pid_file, fcntl.LOCK_EX):
                return _spawn_server(home, pid_file), True
        if time.monotonic() > deadline:
            raise LedgerError(
                f"Another process holds {home.get_path(PID_FILE)}. Run `owl dashboard stop`, then try again."
            )
        time.sleep(0.01)
    _wait_for_response(home, server.port)
    return server, False


def _spawn_server(home: Home, pid_file: BinaryIO) -> DashboardProcess:
    try:
        pid_file.truncate(0)
        port = read_configured_port()
        write_atomically(home.get_path(_PORT_FILE), f"{port}\n".encode())
        with _open_listener(port) as listener, open(home.get_path(_LOG_FILE), "wb", opener=open_private) as log:
            inherited = (listener.fileno(), pid_file.fileno())
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "owl_ledger.web.local_server", home.path, *map(str, inherited)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=inherited,
                start_new_session=True,
            )
        pid_file.write(f"{child.pid}\n".encode())
        _wait_for_response(home, port)
    except BaseException:
        _remove_files(home)
        raise
    return DashboardProcess(child.pid, port)


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = "is in use by another program" if error.errno == errno.EADDRINUSE else f"can't be used ({error})"
        raise LedgerError(f"Port {port} {cause}. Set SPEND_LEDGER_PORT to a free port, and start again.") from None


def _wait_for_response(home: Home, port: int) -> None:
    """The socket listens before the server has loaded, so one request blocks until it is ready."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), _START_TIMEOUT_SECONDS) as connection:
        connection.sendall(b"HEAD / HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
        if connection.recv(1024).startswith(b"HTTP/"):
            return
    raise LedgerError(f"The dashboard does not respond on port {port}. See {home.get_path(_LOG_FILE)}.")


def stop_server(home: Home) -> DashboardProcess | None:
    """Wait until the server exits and return it, or return None if none was running."""
    server = find_running_server(home)
    if server is None:
        _remove_files(home)
        return None
    with open(home.get_path(PID_FILE), "rb") as pid_file:
        _remove_files(home)
        if not _wait_until(_STOP_TIMEOUT_SECONDS, lambda: _try_lock(pid_file, fcntl.LOCK_SH)):
            os.kill(server.pid, signal.SIGKILL)  # It still holds the lock, so the PID is still its own.
            _wait_until(_STOP_TIMEOUT_SECONDS, lambda: _try_lock(pid_file, fcntl.LOCK_SH))
    return server


def _remove_files(home: Home) -> None:
    for name in (_PORT_FILE, PID_FILE):
        with suppress(FileNotFoundError):
            os.unlink(home.get_path(name))
