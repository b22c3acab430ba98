"""Send hook events as a host does."""

import io
import json
import sys
from unittest import mock

from owl_ledger.hosts import hook
from tests.support.builders import list_payments

TX_HASH = "0x" + "ab" * 32
RECEIPT = f"Amount: 0.5 USDC\nTransaction confirmed\nTransaction hash: {TX_HASH}"
PAID = json.dumps({"status": "confirmed", "tx_hash": TX_HASH, "amount": "5", "currency": "USDC"})
TRANSFER = {"to": "0x" + "12" * 20, "amount": "5"}
DUPLICATE = "Duplicate payment blocked"


def send_hook_events(host, *events):
    """Run the hook once in this process, and return its responses to `events`."""
    lines = b"".join(json.dumps(event).encode() + b"\n" for event in events)
    stdin, stdout = io.TextIOWrapper(io.BytesIO(lines)), io.TextIOWrapper(io.BytesIO())
    with mock.patch.object(sys, "stdin", stdin), mock.patch.object(sys, "stdout", stdout):
        assert hook.run_hook(host) == 0
    return [json.loads(line) for line in stdout.buffer.getvalue().splitlines()]


def read_amounts():
    return [(record["amount"]["value"], record["status"]) for record in list_payments()]
