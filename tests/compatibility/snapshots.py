"""External names of a release, collected through public interfaces only.

To add a release's fixtures, run this with that release installed: python -m tests.compatibility.snapshots
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from owl_ledger import Call, Ledger, Result

DATA = Path(__file__).parent / "data"
CREATED_AT = 1_780_000_000
CHECKED_AT = CREATED_AT + 300
PAYEE, REFUSED_PAYEE = "0x" + "a1" * 20, "0x" + "bad0" * 10
_RUN_AT = (
    "import runpy, sys, time; now = float(sys.argv.pop(1)); time.time = lambda: now; runpy.run_module('owl_ledger')"
)


def run_owl(*arguments, now=CHECKED_AT):
    """Return the stdout of `owl`, run with its clock fixed at `now`."""
    command = [sys.executable, "-c", _RUN_AT, str(now), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert process.returncode == 0 or arguments[0] in ("doctor", "reconcile"), process.stdout + process.stderr
    return process.stdout


@contextmanager
def run_server():
    """Yield the URL of `owl serve` on the current home."""
    command = [sys.executable, "-m", "owl_ledger", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.kill()


def fetch_json(url, token="", body=None):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def make_transfer(amount, payee=PAYEE, call_id=""):
    return Call("send_usdc", {"to": payee, "amount": amount}, "s1", call_id)


def make_receipt(number):
    return Result({"status": "success", "txHash": f"0x{'c0de' * 15}{number:04x}"})


def load_calls():
    """Paying calls, each with its result and the fingerprint that the release stored."""
    return [json.loads(line) for line in (DATA / "calls.jsonl").read_text().splitlines()]


def collect_key_paths(value, path=""):
    if isinstance(value, list):
        return {key_path for item in value for key_path in collect_key_paths(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key_path for key, item in value.items() for key_path in collect_key_paths(item, f"{path}.{key}")} | {
            path
        }
    return {path}


def collect_json_outputs(ids, directory):
    """Return the key paths that each command prints with --json, on a copy of the stored home."""
    (directory / "bank.csv").write_text("Date,Description,Amount,Currency\n2026-05-28,Hosting,-12.00,USD\n")
    (directory / "payment.receipt").write_text(run_owl("receipt", ids["paid"]))
    commands = [
        "spend list", "spend summary", "spend summary --by service", "spend review", "spend export", "ledger list",
        "ledger stats", "ledger export", "dashboard status", "budget list", "limits show", "alerts list",
        "patterns list", "patterns test send_usdc", "config show", "doctor", "verify", "checkpoint", "key",
        "token list", "receipt {paid}", "verify --receipt {directory}/payment.receipt --key {key}",
        "reconcile {directory}/bank.csv", "import {spend_ledger_file} --dry-run", "spend add 3 USD --service Domains",
        "resolve {unknown} --paid", "approve {pending}", "reject {pending}", "budget set 9 EUR --per week", "repair",
        "backup {directory}/ledger.backup", "ledger clear",
    ]  # fmt: skip
    values = ids | {
        "key": run_owl("key").strip(),
        "directory": directory,
        "spend_ledger_file": DATA / "spend-ledger.jsonl",
    }
    outputs = {command: run_owl(*command.format_map(values).split(), "--json") for command in commands}
    shutil.rmtree(os.environ["OWL_HOME"])
    outputs["restore"] = run_owl("restore", directory / "ledger.backup", "--json")
    return {command: sorted(collect_key_paths(json.loads(output)) - {""}) for command, output in outputs.items()}


def collect_schema_paths(schema, document, path="", references=()):
    """Yield each property name, and the JSON type at each tuple index."""
    if reference := schema.get("$ref"):
        if reference not in references:
            target = document["components"]["schemas"][reference.rpartition("/")[2]]
            yield from collect_schema_paths(target, document, path, (*references, reference))
        return
    if path.endswith(")") and "type" in schema:
        yield f"{path}:{schema['type']}"
    children = [(path, option) for option in schema.get("anyOf", ())]
    children += [(f"{path}({index})", item) for index, item in enumerate(schema.get("prefixItems", ()))]
    children += [(f"{path}[]", schema["items"])] if isinstance(schema.get("items"), dict) else []
    for name, child in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        children.append((f"{path}.{name}", child))
    for child_path, child in children:
        yield from collect_schema_paths(child, document, child_path, references)


def collect_operations(document):
    """Return the request and response paths, and the required parameters, of each POST route."""
    operations = {}
    for route, methods in document["paths"].items():
        if post := methods.get("post"):
            request, response = (
                body["content"]["application/json"]["schema"]
                for body in (post["requestBody"], post["responses"]["200"])
            )
            parameters = document["components"]["schemas"].get(request.get("$ref", "").rpartition("/")[2], request)
            operations[route] = {
                "required": sorted(parameters.get("required", ())),
                "request": sorted(set(collect_schema_paths(request, document))),
                "response": sorted(set(collect_schema_paths(response, document))),
            }
    return operations


def create_home(home):
    """Store one of each kind of state in `home`. Return the ids that the tests need, and the calls."""

    def run_at_creation(*arguments):
        return run_owl(*arguments, now=CREATED_AT)

    with Ledger(clock=lambda: CREATED_AT - 5 * 86400) as ledger:
        ledger.after(Call("Read", {"file_path": "/archived.txt"}, "s0", "read-1"), Result("text"))
    run_at_creation("ledger", "clear", "--before", "2026-05-26")
    ids = {"token": run_at_creation("token", "create", "buyer").strip()}
    ids["revoked_token"] = run_at_creation("token", "create", "retired").strip()
    run_at_creation("token", "revoke", "retired")
    run_at_creation(
        "patterns", "add", "^order_lunch$", "--amount", "args.bill", "--currency", "EUR", "--payee", "args.cafe"
    )
    run_at_creation("spend", "add", "12", "USD", "--service", "Hosting")
    calls = load_calls()
    with Ledger(clock=lambda: CREATED_AT) as ledger:
        ledger.prompt("s1", "Pay the May invoices")
        for index, case in enumerate(calls):
            call = Call(case["tool"], case["args"], "s1", f"call-{index}")
            assert ledger.before(call).verdict == "allow", case
            records = ledger.after(call, Result(case["result"], case.get("is_error", False)))
            assert len(records) == 1, case
            record = records[0]
            case |= {"status": record["status"], "fingerprint": record["context"]["input_hash"]}
            ids.setdefault("unknown" if record["status"] == "unknown" else "paid", record["id"])
        run_at_creation("budget", "set", "500", "USDC", "--per", "day", "--rate", "DAI=1")
        run_at_creation(
            "limits", "set", "--ask-above", "50 USDC", "--refuse-payee", REFUSED_PAYEE, "--per-minute", "99"
        )
        for name, amount in (("approved", "60"), ("rejected", "70"), ("pending", "80")):
            ids[name] = ledger.before(make_transfer(amount)).id
        run_at_creation("approve", ids["approved"])
        run_at_creation("reject", ids["rejected"])
        run_at_creation("approve", ledger.before(Call(calls[0]["tool"], calls[0]["args"], "s1")).id, "--every", "1h")
        for amount, call_id in (("31", "open"), ("32", "spooled")):
            assert ledger.before(make_transfer(amount, call_id=call_id)).verdict == "allow"
    (home / "kept.checkpoint").write_text(run_at_creation("checkpoint"))
    database = (home / "ledger.db").read_bytes()
    (home / "ledger.db").write_bytes(b"unreadable" * 1000)
    with Ledger(clock=lambda: CREATED_AT + 1) as ledger:
        ledger.after(make_transfer("32", call_id="spooled"), make_receipt(32))
        ledger.prompt("s2", "A spooled prompt")
    (home / "ledger.db").write_bytes(database)
    return ids, calls


def write_fixtures():
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        home = directory / "home"
        os.environ.update(HOME=directory_name, OWL_HOME=str(home), TZ="UTC", SPEND_LEDGER_API_URL="unset://")
        ids, calls = create_home(home)
        shutil.copytree(home, DATA / "home")
        (DATA / "calls.jsonl").write_text("".join(json.dumps(case) + "\n" for case in calls))
        snapshots = {"ids": ids, "json-outputs": collect_json_outputs(ids, directory)}
        with run_server() as url:
            snapshots["operations"] = collect_operations(fetch_json(f"{url}/openapi.json", ids["token"]))
    for name, snapshot in snapshots.items():
        rows = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in snapshot.items())
        (DATA / f"{name}.json").write_text(f"{{\n{rows}\n}}\n")


if __name__ == "__main__":
    write_fixtures()
