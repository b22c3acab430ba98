"""Run `owl import` and `owl reconcile` in process, and build their input."""

import hashlib
import json

from owl_ledger.ledger.context import LedgerContext
from tests.support import builders
from tests.support.cli import invoke_cli

load_payments = builders.list_payments


def run_import(*args):
    return json.loads(invoke_cli("import", *args, "--json").stdout)["imports"]


def run_reconcile(*args):
    result = invoke_cli("reconcile", *args, "--json")
    report = json.loads(result.stdout)
    assert result.exit_code == (0 if report["agrees"] else 1)
    return report


def log_dated_payment(money, day=None, service="Acme", chain=None, **fields):
    """Log a payment at 09:00 UTC of `day`, and return its id."""
    with LedgerContext() as context:
        timestamp = day and f"{day}T09:00:00Z"
        return builders.log_manual_payment(context, money, service, chain, **{"timestamp": timestamp, **fields})["id"]


def load_payment(payment_id):
    return next(record for record in load_payments() if record["id"] == payment_id)


def format_record_amount(record):
    return f"{record['amount']['value']} {record['amount']['currency']}"


def count_entries():
    with LedgerContext() as context:
        return context.db.fetch_all("SELECT count(*) FROM entries")[0][0]


def make_spend_ledger_record(number, **changes):
    """Return a record as Spend Ledger's hook writes it."""
    context = {"session_key": "agent:main:main", "skill": None, "user_request": None, "tool_name": "pay"}
    return {
        "id": f"txn_{1772366400 + number}_{number % 65536:04x}",
        "timestamp": f"2026-03-{1 + number % 28:02d}T12:{number % 60:02d}:00.000Z",
        "prev_hash": None,
        "service": {"url": None, "name": f"shop{number % 7}", "category": None},
        "amount": {"value": "0.25", "currency": "USDC", "chain": "base"},
        "tx_hash": "0x" + hashlib.sha256(b"%d" % number).hexdigest(),
        "idempotency_key": None,
        "receipt_url": None,
        "confirmation_id": None,
        "context": context | {"tool_args_summary": None, "input_hash": None},
        "execution_time_ms": None,
        "failure_type": None,
        "status": "confirmed",
        "source": "auto",
    } | changes


def encode_hash_chain(records, edit=lambda line: line):
    """Yield lines under Spend Ledger's chain rule."""
    prev_hash = "sha256:genesis"
    for record in records:
        line = edit(json.dumps(record | {"prev_hash": prev_hash}, separators=(",", ":"), ensure_ascii=False)).encode()
        prev_hash = "sha256:" + hashlib.sha256(line).hexdigest()
        yield line + b"\n"


def has_valid_hash_chain(data):
    lines = data.rstrip().split(b"\n")
    hashes = ["sha256:genesis", *("sha256:" + hashlib.sha256(line).hexdigest() for line in lines)]
    return [json.loads(line)["prev_hash"] for line in lines] == hashes[:-1]
