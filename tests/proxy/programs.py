"""Run programs under `owl run`, and read the ledger afterwards."""

import json
import os
import shutil
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests.support.cli import invoke_cli
from tests.support.requirements import TOOLS, require_available

CLIENTS = Path(__file__).with_name("clients")
NODE_MODULES = TOOLS / "clients/node_modules"
RUN_AS_HOST = """
import subprocess, sys
from owl_ledger import Call, Ledger, Result
with Ledger() as ledger:
    ledger.prompt("chat", "Pay the printer")
    call = Call("Bash", {"command": sys.argv[1]}, "chat", "call-1", skill="invoices")
    decision = ledger.before(call)
    assert decision.verdict == "allow", decision.reason
    ledger.after(call, Result(subprocess.run(sys.argv[1], shell=True, capture_output=True, text=True).stdout))
"""


def build_client_command(client, url):
    runtime, name = client.split(":")
    if runtime == "python":
        return [sys.executable, CLIENTS / "pay.py", name, url]
    require_available(shutil.which("node") and NODE_MODULES.is_dir(), "the Node clients (run .ci/install-hosts)")
    return ["node", CLIENTS / "pay.cjs", name, url]


@contextmanager
def start_program(*command, options=()):
    """Yield a function that sends the program one line and returns its answer."""
    environment = os.environ | {"NODE_PATH": str(NODE_MODULES)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["owl", "run", *options, "--", *map(str, command)], env=environment, **pipes) as process:

        def send_line(line):
            print(line, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield send_line
    assert process.returncode == 0


def read_payments():
    return json.loads(invoke_cli("spend", "export", "-f", "json").stdout)


def read_amounts():
    return [(row["amount"]["value"], row["amount"]["currency"], row["status"]) for row in read_payments()]


@contextmanager
def open_proxied_client(*options):
    """Yield an HTTP client in this process that has the proxy settings of a program under `owl run`."""
    script = 'read -r _; echo "$https_proxy $SSL_CERT_FILE"; read -r _; exit 0'
    with start_program("sh", "-c", script, options=options) as send_line:
        proxy_url, ca_path = send_line("").split()
        with httpx2.Client(proxy=proxy_url, verify=ssl.create_default_context(cafile=ca_path), timeout=60) as client:
            client.proxy_url = proxy_url
            yield client
