"""Embed mitmproxy: an in-memory CA, an existing listener, and a body limit that depends on the request."""

# mypy: allow-untyped-calls
import asyncio
import logging
import os
import socket
from typing import Any, Final, override

import uvloop
from mitmproxy import certs, master, options
from mitmproxy.addons.next_layer import NextLayer
from mitmproxy.addons.proxyserver import Proxyserver
from mitmproxy.addons.tlsconfig import TlsConfig
from mitmproxy.proxy import layer, mode_servers
from mitmproxy.proxy.layers import http

from owl_ledger.hosts.http_proxy.addon import GuardAddon, get_flow_state
from owl_ledger.hosts.http_proxy.environment import ProxyConfig
from owl_ledger.hosts.http_proxy.payments import PaymentTracker
from owl_ledger.hosts.http_proxy.requests import MAX_BODY_BYTES

_IDLE_TIMEOUT_SECONDS: Final = 7 * 24 * 3600  # Timeouts are the program's business.


class _InMemoryTlsConfig(TlsConfig):
    name = "tlsconfig"

    def __init__(self, config: ProxyConfig) -> None:
        no_dh_parameters: Any = None
        self.certstore = certs.CertStore(config.ca_key, certs.Cert(config.ca_certificate), None, b"", no_dh_parameters)

    @override
    def configure(self, updated: Any) -> None:
        """The base class would create a CA on disk."""


class _GuardedHttpStream(http.HttpStream):
    """mitmproxy's own limits apply to every request alike, and one of them forwards the body unread."""

    @override
    def check_body_size(self, request: bool) -> layer.CommandGenerator[bool]:
        if request and len(self.request_body_buf) > MAX_BODY_BYTES:
            body, state = bytes(self.request_body_buf), get_flow_state(self.flow)
            self.request_body_buf.clear()
            if self.flow.response or not state.start_streaming(self.flow, body):
                state.is_too_large = True
            else:
                yield from self.start_request_stream()
                yield from self.handle_event(http.RequestData(self.stream_id, body))  # type: ignore[attr-defined]
        return False

    @override
    def make_server_connection(self) -> layer.CommandGenerator[bool]:
        is_connected = yield from super().make_server_connection()
        get_flow_state(self.flow).is_forwarded = is_connected
        return is_connected

    @override
    def handle_connect_regular(self) -> Any:
        has_upstream_proxy = self.context.server.via is not None
        return self.handle_connect_upstream() if has_upstream_proxy else super().handle_connect_regular()


def serve_forever(listener: socket.socket, config: ProxyConfig, tracker: PaymentTracker) -> None:
    http.HttpStream = _GuardedHttpStream  # type: ignore[misc]
    logging.getLogger("mitmproxy").setLevel(logging.ERROR)
    uvloop.run(_serve(listener, config, tracker))


async def _serve(listener: socket.socket, config: ProxyConfig, tracker: PaymentTracker) -> None:
    proxy = master.Master(options.Options(ssl_verify_upstream_trusted_ca=config.bundle_path))
    server = Proxyserver()
    proxy.addons.add(server, GuardAddon(config, tracker), NextLayer(), _InMemoryTlsConfig(config))
    proxy.options.update(
        tcp_timeout=_IDLE_TIMEOUT_SECONDS, ssl_verify_upstream_trusted_confdir=os.environ.get("SSL_CERT_DIR")
    )
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    instance = mode_servers.RegularInstance.make("regular", server)
    await (await asyncio.start_server(instance.handle_stream, sock=listener, backlog=1024)).serve_forever()
