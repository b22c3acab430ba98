"""A loopback HTTP server that keeps what it is sent: a webhook, or the community's server."""

import json
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return value


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        receiver = self.server.receiver
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = receiver.status
        receiver.requests.append((self.command, self.path, body and json.loads(body), status))
        receiver.response_enabled.wait()
        self.send_response(status)
        self.end_headers()
        for chunk in [receiver.body] if isinstance(receiver.body, bytes) else receiver.body:
            self.wfile.write(chunk)

    do_POST = do_GET

    def log_message(self, *_):
        pass


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def handle_error(self, *_):  # A client that gave up.
        pass


class HttpReceiver:
    """It answers with `status` and `body` (bytes, or chunks of them), once `may_answer` is set."""

    def __init__(self):
        self.status, self.body, self.requests, self.response_enabled = 200, b"{}", [], threading.Event()
        self.response_enabled.set()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.receiver = self
        self.address = f"127.0.0.1:{self._server.server_address[1]}"
        self.alert_url = f"json://user:hunter2@{self.address}/s3cret-path"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def list_messages(self):
        """What it accepted."""
        return [body for _, _, body, status in self.requests if status == 200]

    def list_titles(self):
        return [message["title"] for message in self.list_messages()]

    def close(self):
        self.response_enabled.set()
        self._server.shutdown()
        self._server.server_close()
