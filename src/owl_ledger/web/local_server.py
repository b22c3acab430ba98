"""The local dashboard process. It inherits its socket and PID file from `process.start_server`."""

import os
import socket
import sys
from contextlib import closing
from functools import partial

import uvicorn

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.store.home import Home
from owl_ledger.web.app import create_app
from owl_ledger.web.config import DashboardConfig
from owl_ledger.web.local_tokens import identify_token
from owl_ledger.web.process import PID_FILE


def build_local_config(home: Home) -> DashboardConfig:
    """Open one connection per request, so that an export does not delay other pages."""
    return DashboardConfig(
        identify_token=partial(identify_token, home),
        open_ledger=lambda _: closing(LedgerContext(home.path)),
        allowed_hosts=("127.0.0.1", "localhost"),
        sign_in_command="owl dashboard open",
    )


class _DashboardServer(uvicorn.Server):
    def __init__(self, home: Home, pid_descriptor: int) -> None:
        app = create_app(build_local_config(home))
        # No access log: sign-in URLs contain tokens.
        settings = uvicorn.Config(
            app, ws="none", proxy_headers=False, access_log=False, log_level="warning", timeout_graceful_shutdown=2
        )
        super().__init__(settings)
        self._pid_descriptor = pid_descriptor
        self._pid_path = home.get_path(PID_FILE)

    async def on_tick(self, counter: int) -> bool:
        """Return True to shut down, which also happens when the PID file is removed or replaced."""
        try:
            is_current = os.path.samestat(os.fstat(self._pid_descriptor), os.stat(self._pid_path))
        except OSError:
            is_current = False
        return await super().on_tick(counter) or not is_current


if __name__ == "__main__":
    _DashboardServer(Home(sys.argv[1]), int(sys.argv[3])).run([socket.socket(fileno=int(sys.argv[2]))])
