"""Start the program and the proxy, forward signals, and return the program's exit code."""

import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Final

from owl_ledger.hosts.http_proxy.payments import PaymentTracker
from owl_ledger.log import get_logger
from owl_ledger.model.errors import UnavailableError
from owl_ledger.store.home import Home
lazy from owl_ledger.hosts.http_proxy.engine import serve_forever
lazy from owl_ledger.hosts.http_proxy.environment import ProxyConfig, build_child_environment, create_config

_FORWARDED_SIGNALS: Final = frozenset(
    (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)
)
_AWAITED_SIGNALS: Final = _FORWARDED_SIGNALS | {signal.SIGCHLD}


def run_behind_proxy(command: Sequence[str], session: str) -> int:
    if find_spec("mitmproxy") is None:
        raise UnavailableError(
            '`owl run` needs the extra "proxy". In a clone of Owl Ledger, run: pip install ".[proxy]"'
        )
    signal.signal(signal.SIGCHLD, lambda *_: None)  # Some systems discard a blocked signal that has no handler.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    try:
        home_path = Home().path
        if os.environ.get("OWL_RUN_HOME") == home_path and os.environ.get("OWL_RUN_PROXY") == os.getenv("https_proxy"):
            return _run_child(command, os.environ)  # An enclosing run guards it; a second proxy would charge twice.
        with TemporaryDirectory(prefix="owl-run-") as directory, socket.create_server(("127.0.0.1", 0)) as listener:
            config = create_config(directory, listener.getsockname()[1])
            tracker = PaymentTracker(session, config.run_id)
            _import_addons_lazily()
            # The program starts while mitmproxy loads: its first connection waits in the listener's backlog.
            Thread(target=_serve, args=(listener, config, tracker), daemon=True).start()
            try:
                environment = build_child_environment(config) | {"OWL_RUN_HOME": home_path, "OWL_RUN_SESSION": session}
                return _run_child(command, environment)
            finally:
                tracker.close()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _import_addons_lazily() -> None:
    """`mitmproxy.addons` imports every addon, with Flask and LDAP, which is a third of the start-up time."""
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports("all")
    try:
        import_module("mitmproxy.addons")
    finally:
        sys.set_lazy_imports(mode)


def _serve(listener: socket.socket, config: ProxyConfig, tracker: PaymentTracker) -> None:
    try:
        serve_forever(listener, config, tracker)
    except Exception as error:
        get_logger(__name__).warning(f"The proxy stopped, so the program's connections now fail: {error}")
        listener.close()


def _run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Return the exit code of `command` as a shell would: 126 or 127 if it cannot start, 128 + N after signal N."""
    try:
        pid = os.posix_spawnp(
            command[0], list(command), environment, setsigmask=(), setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
    except (OSError, ValueError) as error:
        print(f"Error: Cannot run {command[0]!r}: {getattr(error, 'strerror', error)}.", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    while True:
        number, is_from_terminal = _wait_for_signal()
        if number == signal.SIGCHLD:
            exited_pid, status = os.waitpid(pid, os.WNOHANG)
            if exited_pid:
                exit_code = os.waitstatus_to_exitcode(status)
                return exit_code if exit_code >= 0 else 128 - exit_code
        elif not is_from_terminal:
            os.kill(pid, number)


def _wait_for_signal() -> tuple[int, bool]:
    """Return the next signal, and whether the terminal sent it, in which case the program received it too."""
    if sys.platform == "darwin":  # No sigwaitinfo.
        number = signal.sigwait(_AWAITED_SIGNALS)
        return number, number in (signal.SIGINT, signal.SIGQUIT) and os.isatty(0)
    info = signal.sigwaitinfo(_AWAITED_SIGNALS)
    # A hangup goes to the session leader alone.
    return info.si_signo, info.si_code > 0 and info.si_signo != signal.SIGHUP
