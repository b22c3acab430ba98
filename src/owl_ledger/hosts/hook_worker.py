"""The resident worker of `hook_client`. It saves imports and opening the ledger: each request runs `run_hook`."""

import io
import os
import socket
import sys
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from typing import Any, Final

from owl_ledger.hosts import hook_client
from owl_ledger.hosts.hook import run_hook
from owl_ledger.store.idle_store import IdleStore

IDLE_TIMEOUT_SECONDS: Final = 300
_POLL_SECONDS: Final = 2
_CLIENT_TIMEOUT_SECONDS: Final = 1
_CLIENT_CODE: Final = "import sys;sys.path.append(sys.argv[1]);import hook_client;sys.path.pop();hook_client.main()"


def build_client_prefix() -> list[str]:
    """Return the arguments that precede `PROGRAM hook HOST` in an installed command."""
    return [sys.executable, "-P", "-S", "-c", _CLIENT_CODE, os.path.dirname(hook_client.__file__)]


def serve_hooks(socket_path: str, program: str, identity: str) -> None:
    """Serve one request at a time, until idle, upgraded or replaced."""
    os.chdir("/")
    with socket.socket(socket.AF_UNIX) as listener, closing(IdleStore()) as idle_store:
        listener.bind(temporary_path := f"{socket_path}.{os.getpid()}")
        listener.listen()
        listener.settimeout(_POLL_SECONDS)
        inode = os.stat(temporary_path).st_ino
        os.replace(temporary_path, socket_path)
        with suppress(FileNotFoundError):
            os.unlink(f"{socket_path}.start")
        version, idle_seconds = hook_client.compute_identity(program, {}), 0
        with suppress(FileNotFoundError):
            while os.stat(socket_path).st_ino == inode:
                try:
                    connection, _ = listener.accept()
                except TimeoutError:
                    idle_store.close_if_changed()
                    idle_seconds += _POLL_SECONDS
                    if idle_seconds >= IDLE_TIMEOUT_SECONDS or not _is_installed(program, version):
                        os.unlink(socket_path)
                    continue
                idle_seconds = 0
                with connection, suppress(OSError):  # The client has timed out, and handles its event itself.
                    _handle_connection(connection, identity, idle_store)
                os.chdir("/")


def _is_installed(program: str, version: str) -> bool:
    with suppress(OSError):
        return hook_client.compute_identity(program, {}) == version
    return False


def _handle_connection(connection: socket.socket, identity: str, idle_store: IdleStore) -> None:
    connection.settimeout(_CLIENT_TIMEOUT_SECONDS)
    if hook_client.receive_message(connection) != identity:
        return
    hook_client.send_message(connection, os.getpid())
    request: Any = hook_client.receive_message(connection)
    host, event, request_id, working_directory = request
    os.chdir(working_directory)
    output, errors = io.BytesIO(), io.StringIO()

    def send_response(exit_code: int) -> None:
        with suppress(OSError):
            hook_client.send_message(
                connection, (exit_code, output.getvalue(), errors.getvalue().encode(errors="replace"))
            )

    sys.stdin = io.TextIOWrapper(io.BytesIO(event))
    with redirect_stdout(io.TextIOWrapper(output)), redirect_stderr(errors):
        run_hook(host, request_id, send_response, idle_store)


if __name__ == "__main__":
    serve_hooks(
        sys.argv[1], sys.argv[2], hook_client.compute_identity(sys.argv[2], hook_client.select_variables(os.environb))
    )
