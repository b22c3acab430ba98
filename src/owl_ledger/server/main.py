"""`owl serve`: listen, and run the maintenance that hooks run on a single machine."""

import gc
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Final, NamedTuple

import uvicorn

from owl_ledger.ledger.maintenance import expire_reservations, flush_spool, notify_worker, start_worker_if_due
from owl_ledger.ledger.tool_calls import sign_checkpoint
from owl_ledger.log import get_logger
from owl_ledger.model.errors import LedgerError, UnavailableError, UsageError
from owl_ledger.rpc.http_connection import is_loopback
from owl_ledger.server.app import ServerApplication
from owl_ledger.server.http_protocol import ToolCallHttpProtocol
from owl_ledger.server.ledger_pool import LedgerPool
from owl_ledger.store.alert_queries import get_change_marker
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import SERVED_URL_FILE, Home
lazy from owl_ledger.store.postgres import is_server_down

_MAINTENANCE_INTERVAL_SECONDS: Final = 30
_KEEP_ALIVE_SECONDS: Final = 75  # Longer than most proxies' idle timeout, so that they close first.


class ServerOptions(NamedTuple):
    host: str
    port: int
    cert_path: str | None
    key_path: str | None
    is_behind_proxy: bool
    rate_limit: int


def run_server(home: Home, options: ServerOptions, print_line: Callable[[str], None]) -> None:
    """Serve the ledger of `home` until a signal arrives. OWL_SERVER is ignored."""
    is_private = is_loopback(options.host) and not options.is_behind_proxy
    if not (is_private or options.cert_path or options.is_behind_proxy):
        raise UsageError(
            f"On {options.host}, tokens would be sent unencrypted. "
            "Give --cert and --key, or --behind-proxy if a reverse proxy terminates TLS."
        )
    if home.saved_server_url and not (home.location.database_url or os.path.exists(home.database)):
        raise UsageError(f"{home.path} belongs to a server and has no ledger to serve. Use another OWL_HOME.")
    home.location = home.location._replace(server_url="")
    ledger_pool = LedgerPool(home)
    allowed_hosts = ("localhost", "127.0.0.1", "::1", options.host) if is_private else None
    application = ServerApplication(ledger_pool, options.rate_limit, allowed_hosts)
    config = _build_uvicorn_config(application, options)
    with _bind_socket(options.host, options.port) as listener:
        _check_database(ledger_pool)
        host = f"[{options.host}]" if ":" in options.host else options.host
        url = f"{'https' if options.cert_path else 'http'}://{host}:{listener.getsockname()[1]}"
        if not home.location.database_url:  # Commands in this home keep using ledger.db if a hook saves this URL.
            write_atomically(home.get_path(SERVED_URL_FILE), url.replace("//localhost:", "//127.0.0.1:").encode())
        print_line(f"Serving the ledger at {url}")
        threading.Thread(target=_run_maintenance_loop, args=(ledger_pool,), daemon=True).start()
        gc.freeze()  # Collections then skip the imported modules.
        _UvicornServer(config, application).run([listener])


def _check_database(ledger_pool: LedgerPool) -> None:
    """Create the schema, and fail on a wrong password or key. A database that is only down may still start."""
    try:
        with ledger_pool.acquire_context() as context:
            sign_checkpoint(context)
    except UnavailableError:
        database_url = ledger_pool.home.location.database_url
        if not (database_url and find_spec("psycopg") and is_server_down(database_url)):
            raise


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, application: ServerApplication) -> None:
        super().__init__(config)
        self._application = application

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        if not self.force_exit:
            self._application.close()


def _build_uvicorn_config(application: ServerApplication, options: ServerOptions) -> uvicorn.Config:
    if options.key_path and not options.cert_path:
        raise UsageError("--key requires --cert.")
    config = uvicorn.Config(
        application,
        interface="asgi3",
        http=ToolCallHttpProtocol,
        lifespan="off",
        ws="none",
        access_log=False,  # A URL may contain a token.
        log_level="warning",
        server_header=False,
        proxy_headers=options.is_behind_proxy,
        forwarded_allow_ips="*",  # Only the scheme is used, to mark the dashboard's cookie as secure.
        ssl_certfile=options.cert_path,
        ssl_keyfile=options.key_path,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    try:
        config.load()
    except ssl.SSLError as error:
        raise UsageError(f"--cert and --key must be a certificate and its key, in PEM: {error}.") from None
    return config


def _bind_socket(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise UnavailableError(f"Can't listen on {host}, port {port}: {error}.") from None


def _run_maintenance_loop(ledger_pool: LedgerPool) -> None:
    """Poll the database for new entries, because another server may have written them."""
    next_run_time, last_error, last_marker = 0.0, "", None
    while True:
        try:
            with ledger_pool.acquire_context() as context:
                if time.monotonic() > next_run_time:
                    next_run_time = time.monotonic() + _MAINTENANCE_INTERVAL_SECONDS
                    flush_spool(context)  # Events that were spooled before `owl migrate`.
                    expire_reservations(context)
                    sign_checkpoint(context)
                    start_worker_if_due(context)
                    last_error = ""
                if (marker := get_change_marker(context.db)) != last_marker:
                    last_marker = marker
                    notify_worker(context)
        except (LedgerError, OSError) as error:
            if str(error) != last_error:
                get_logger(__name__).warning(last_error := str(error))
        time.sleep(1)
