"""Real servers on loopback, and a TCP proxy that injects network faults."""

import os
import socket
import subprocess
import threading
from contextlib import suppress
from itertools import count
from unittest import mock

import httpx2

from owl_ledger import Call
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.tokens import create_token
from tests.support.builders import list_activity
from tests.support.requirements import BIN


class ServerProcess:
    def __init__(self, deployment, *options, port=0, program=(BIN / "owl",)):
        self.log = deployment.directory / f"server{len(deployment.servers)}.log"
        command = [*program, "serve", "--port", str(port), *options]
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(command, env=deployment.env, stdout=subprocess.PIPE, stderr=log, text=True)
        with self.process.stdout as stdout:
            line = stdout.readline()
        assert line, self.log.read_text()
        self.url = line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def kill(self):
        self.process.kill()
        self.process.wait()


class Deployment:
    """Servers that share a home in `directory`. Without `database_url` the ledger is that home's SQLite file."""

    def __init__(self, directory, database_url=None):
        self.directory, self.home, self.servers, self._names = directory, directory / "server", [], count(1)
        self.env = {"PATH": os.defpath, "HOME": str(directory), "OWL_HOME": str(self.home), "TZ": "UTC"}
        self.env["SPEND_LEDGER_API_URL"] = "unset://"
        self.env |= {"OWL_DATABASE_URL": database_url} if database_url else {}
        self.http = httpx2.Client(trust_env=False, timeout=30)
        self._owner = None

    def start_server(self, *options, **settings):
        self.servers.append(ServerProcess(self, *options, **settings))
        return self.servers[-1]

    @property
    def url(self):
        return self.servers[0].url

    def run_cli(self, *arguments, exit_code=0):
        """Run a command in the server's home."""
        process = subprocess.run([BIN / "owl", *arguments], env=self.env, capture_output=True, text=True)
        assert process.returncode == exit_code and "Traceback" not in process.stderr, process.stdout + process.stderr
        return process.stdout + process.stderr

    @property
    def owner(self):
        """A context for the first server, with an owner's token."""
        if self._owner is None:
            with mock.patch.dict(os.environ, self.env, clear=True), LedgerContext() as context:
                self.owner_token = create_token(context, "boss", "owner")
            self._owner = self.open_ledger(self.owner_token).context
        return self._owner

    def create_token(self, role="agent"):
        return create_token(self.owner, f"{role}{next(self._names)}", role)

    def open_ledger(self, token=None, url=None):
        """Return a client with its own home, and by default a new agent token."""
        with mock.patch.dict(os.environ, OWL_SERVER=url or self.url, OWL_TOKEN=token or self.create_token()):
            return LedgerClient(self.directory / f"machine{next(self._names)}")

    def post(self, path, token, body=None, **options):
        headers = ({"Authorization": f"Bearer {token}"} if token else {}) | options.pop("headers", {})
        return self.http.post(self.url + path, headers=headers, **(options or {"json": body or {}}))

    def close(self):
        self.http.close()
        for server in self.servers:
            server.kill()
        for server in self.servers:
            assert "Traceback" not in server.log.read_text(), server.log.read_text()


def make_lookup_call(**args):
    """Return a call that cannot pay, with a unique tool name."""
    return Call(f"lookup_{os.urandom(4).hex()}", args or {"query": "owls"}, "s1")


def list_call_activity(deployment, call):
    return [row for row in list_activity(deployment.owner, tool=call.tool) if call.args.get("to", "") in row["args"]]


class FaultyProxy:
    """Forwards connections to `port`, and keeps the request bytes in `sent`."""

    def __init__(self, port):
        self.fault = None  # "refuse", "hang" or "lose", which forwards the request and drops the response.
        self.responses_to_drop = 0
        self.sent = b""
        self.connection_count = 0
        self._target = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    @property
    def request_count(self):
        return self.sent.count(b"POST /v1/")

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connection_count += 1
                server = socket.create_connection(("127.0.0.1", self._target))
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._forward_data, args=ends, daemon=True).start()

    def _forward_data(self, source, target, is_request):
        with source, suppress(OSError):
            while (data := source.recv(1 << 16)) and self.fault != "refuse":
                if is_request:
                    self.sent += data
                elif self.fault == "lose" or self.responses_to_drop:
                    self.responses_to_drop = max(self.responses_to_drop - 1, 0)
                    break
                if self.fault != "hang":
                    target.sendall(data)
            for end in (target, source):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
