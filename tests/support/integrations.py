"""Helpers for the tests of the MCP server, the MCP proxy and the frameworks."""

import contextlib
import json
import os
import secrets
import sys

import apsw
from mcp import Client, StdioServerParameters

from owl_ledger import Ledger
from tests.support.builders import list_payments
from tests.support.requirements import BIN, ROOT

PROXY_COMMAND = [str(BIN / "owl"), "mcp", "proxy"]
TRANSFER = {"to": "0x" + "12" * 20, "amount": "5"}
DUPLICATE = "Duplicate payment blocked"


def list_amounts():
    return [(record["amount"]["value"], record["status"]) for record in list_payments()]


def build_wallet_command(charges):
    return [sys.executable, str(ROOT / "tests/support/mcp_wallet.py"), str(charges)]


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def create_mcp_client(command, **options):
    return Client(StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ)), **options)


class MockWallet:
    """An in-process provider. The payee selects the outcome."""

    def __init__(self):
        self.charges = []

    def send(self, to, amount):
        if to == "nobody":
            raise ValueError("insufficient funds")
        self.charges.append((to, amount))
        if to == "slow":
            raise TimeoutError("the provider timed out")
        return {"status": "confirmed", "amount": amount, "currency": "USDC", "tx_hash": "0x" + secrets.token_hex(32)}


@contextlib.contextmanager
def inject_ledger_fault(home, fault):
    """Yield the command prefix that applies `fault` to a subprocess."""
    with Ledger() as ledger:
        ledger.prompt("earlier", "Hello")
    database = home / "ledger.db"
    if fault == "corrupt":
        database.write_bytes(b"This is not a database. " * 1000)
        yield []
    elif fault == "locked":
        with contextlib.closing(apsw.Connection(str(database))) as other:
            other.execute("BEGIN IMMEDIATE")
            yield []
    else:  # On a mount that only this command sees, since file modes don't bind root.
        copy = 'cp -a "$OWL_HOME" "$OWL_HOME.copy" && mount -t tmpfs -o size=2m none "$OWL_HOME"'
        fault_command = {
            "read-only": 'mount -o remount,ro "$OWL_HOME"',
            "full": '{ cat /dev/zero > "$OWL_HOME/filler" 2> /dev/null; true; }',
        }[fault]
        script = f'{copy} && cp -a "$OWL_HOME.copy/." "$OWL_HOME" && {fault_command} && exec "$@"'
        yield ["unshare", "-m" if os.geteuid() == 0 else "-rm", "sh", "-c", script, "sh"]
