"""A loopback mock of Stripe's transfers API."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import parse_qsl

from owl_ledger.model.json_codec import JsonObject


class MockStripe(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _TransferHandler)
        self.base_url = f"http://127.0.0.1:{self.server_port}"
        self.transfers: list[JsonObject] = []
        self.is_responding = True  # If False, the transfer is made but no response is sent.


class _TransferHandler(BaseHTTPRequestHandler):
    server: MockStripe

    def do_POST(self) -> None:
        form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        # Test mode is outside totals and budgets, so the mock reports live mode.
        transfer = {**form, "id": f"tr_{os.urandom(12).hex()}", "object": "transfer", "livemode": True}
        self.server.transfers.append(transfer | {"amount": int(form["amount"]), "created": int(time.time())})
        if self.server.is_responding:
            self._send_json(self.server.transfers[-1])
        else:
            self.rfile.read()  # Until the client times out.

    def do_GET(self) -> None:
        self._send_json({"object": "list", "url": self.path, "has_more": False, "data": self.server.transfers[::-1]})

    def _send_json(self, body: JsonObject) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def run_mock_stripe() -> Iterator[MockStripe]:
    with MockStripe() as server:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
