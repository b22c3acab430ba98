"""OWL_SERVER and OWL_TOKEN are the whole set-up, and the ledger behaves as a local one does."""

import asyncio
import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest

from owl_ledger import Call, Ledger, PaymentBlocked, Result
from owl_ledger.client.decorator import wrap_function
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.patterns import add_pattern
from owl_ledger.ledger.queries import sum_payments
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.payment import Pattern
from owl_ledger.model.query import PaymentQuery
from tests.support.builders import list_payments, make_success_result, make_transfer_call, record_payment
from tests.support.cli import run_cli, run_program
from tests.support.hooks import DUPLICATE
from tests.support.integrations import PROXY_COMMAND, build_wallet_command, create_mcp_client, read_json_lines
from tests.support.server import list_call_activity, make_lookup_call


@pytest.fixture
def token_setter(deployment, monkeypatch):
    def set_token(token):
        monkeypatch.setenv("OWL_SERVER", deployment.url)
        monkeypatch.setenv("OWL_TOKEN", token)

    set_token(deployment.create_token())
    return set_token


def list_file_names(home):
    return sorted(path.name for path in home.rglob("*") if path.is_file())


def test_library_creates_no_local_ledger(token_setter, home):
    with Ledger() as ledger, LedgerContext() as context:

        @ledger.guard(session="run")
        def send_usdc(to, amount):
            return make_success_result().value

        args = make_transfer_call("0.000000000000000001").args
        ledger.prompt("run", "pay the invoice")
        send_usdc(**args)
        with pytest.raises(PaymentBlocked, match=DUPLICATE):
            send_usdc(**args)
        (record,) = list_payments(context)
        (total,) = sum_payments(context, PaymentQuery())
    assert record["context"]["user_request"] == "pay the invoice"
    assert record["token"].startswith("agent")
    assert total.amount == Decimal("0.000000000000000001")
    assert not {"ledger.db", "signing.key", "transactions.jsonl"} & set(list_file_names(home))


def test_hook_and_the_commands_use_the_server(token_setter, home):
    event = {"session_id": "s", "tool_name": "mcp__wallet__send_usdc", "tool_input": make_transfer_call("1.10").args}

    def run_hook(name, call_id, **more):
        stdin = json.dumps({"hook_event_name": name, "tool_use_id": call_id, **event, **more})
        return run_cli("hook", "claude-code", stdin=stdin).stdout

    assert run_hook("PreToolUse", "t1") == ""
    run_hook("PostToolUse", "t1", tool_response=make_success_result().value)
    assert DUPLICATE in run_hook("PreToolUse", "t2")
    assert "1.1" in run_cli("spend", "summary").stdout
    assert json.loads(run_program("query-log.sh").stdout)[0]["amount"]["value"] == "1.1"
    assert "It can be written" in run_cli("doctor").stdout
    assert "role agent" in run_cli("budget", "set", "9", "USDC", "--per", "day", exit_code=1).stderr
    assert not {"ledger.db", "signing.key"} & set(list_file_names(home))


@pytest.mark.parametrize("event", [{"event": "prompt", "text": "hello"}, {"event": "before", "tool": "send_usdc"}])
def test_stream_that_ends_has_its_entries_signed(deployment, token_setter, event):
    run_cli("hook", "stream", stdin=json.dumps(event | {"args": make_transfer_call().args}))
    assert verify_ledger(deployment.owner).unsigned == 0


def test_owner_proves_a_payment_from_another_machine(deployment, token_setter, tmp_path):
    record = record_payment(LedgerClient())
    token_setter(deployment.owner_token)
    (tmp_path / "receipt").write_text(run_cli("receipt", record["id"]).stdout)
    (tmp_path / "checkpoint").write_text(run_cli("checkpoint").stdout)
    run_cli("verify", "--checkpoint", tmp_path / "checkpoint")
    run_cli("verify", "--receipt", tmp_path / "receipt", "--key", run_cli("key").stdout.strip())


@pytest.mark.parametrize("arguments", [("backup", "b.tar"), ("repair",), ("import", "old.jsonl"), ("migrate",)])
def test_local_only_commands_fail_on_remote_client(deployment, token_setter, home, tmp_path, monkeypatch, arguments):
    token_setter(deployment.owner_token)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.jsonl").write_text(json.dumps(record_payment(deployment.open_ledger())) + "\n")
    assert "only where the ledger is" in run_cli(*arguments, exit_code=1).stderr
    assert "ledger.db" not in list_file_names(home)


def test_proxy_guards_through_the_server(token_setter, home, tmp_path):
    async def pay_twice():
        args = make_transfer_call().args
        async with create_mcp_client([*PROXY_COMMAND, "--", *build_wallet_command(tmp_path / "charges")]) as client:
            return [(await client.call_tool("send_usdc", args)).content[0].text for _ in range(2)]

    assert [DUPLICATE in answer for answer in asyncio.run(pay_twice())] == [False, True]
    assert len(read_json_lines(tmp_path / "charges")) == len(list_payments(LedgerClient().context)) == 1
    assert "ledger.db" not in list_file_names(home)


@pytest.mark.parametrize("arguments", [("install", "claude-code"), ("hook", "claude-code")])
def test_host_process_without_variables_uses_recorded_server(token_setter, home, tmp_path, monkeypatch, arguments):
    event = {"hook_event_name": "PreToolUse", "session_id": "s", "tool_name": "send_usdc"}

    def run_hook(*arguments):
        return run_cli(*arguments, stdin=json.dumps(event | {"tool_input": make_transfer_call().args})).stdout

    async def call_tool(arguments, tool, args):
        async with create_mcp_client(arguments) as client:
            return (await client.call_tool(tool, args)).content[0].text

    run_hook(*arguments)
    token = os.environ["OWL_TOKEN"]
    monkeypatch.delenv("OWL_SERVER")
    monkeypatch.delenv("OWL_TOKEN")
    proxy = [*PROXY_COMMAND, "--", *build_wallet_command(tmp_path / "charges")]
    outputs = [
        asyncio.run(call_tool(proxy, "send_usdc", make_transfer_call().args)),
        asyncio.run(call_tool(PROXY_COMMAND[:-1], "owl_spend_list", {})),
        run_hook("hook", "claude-code"),
    ]
    is_token_saved = arguments[0] == "install"
    assert ["OWL_TOKEN" in output for output in outputs] == [not is_token_saved] * 3
    assert "ledger.db" not in list_file_names(home)
    assert any(token.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file()) == is_token_saved
    run_cli("uninstall")
    assert run_hook("hook", "claude-code") == "" and "ledger.db" in list_file_names(home)


def test_secrets_are_redacted_before_sending(deployment, faulty_proxy):
    secret = "sk_live_" + "4eC39HqLyjWDarjtT1zdp7dc"
    call = make_transfer_call()
    call = call._replace(args={**call.args, "api_key": secret})
    result = Result({**make_success_result().value, "client_secret": secret})
    remote = deployment.open_ledger(url=faulty_proxy.url)
    remote.prompt("s1", f"use {secret}")
    there = record_payment(remote, call, result)
    with LedgerClient() as local:
        here = record_payment(local, call, result)
    assert call.args["to"].encode() in faulty_proxy.sent and secret.encode() not in faulty_proxy.sent
    assert there["context"]["input_hash"] == here["context"]["input_hash"]


def test_call_is_two_round_trips_on_one_connection(deployment, faulty_proxy):
    ledger = deployment.open_ledger(url=faulty_proxy.url)
    record_payment(ledger)
    before = faulty_proxy.request_count
    for call in (make_lookup_call(), make_transfer_call(), make_lookup_call()):
        ledger.before(call)
        ledger.after(call, make_success_result())
    assert (faulty_proxy.request_count - before, faulty_proxy.connection_count) == (6, 1)


def test_new_pattern_applies_immediately_and_is_cached(deployment, faulty_proxy):
    token = deployment.create_token()
    ledger, call = deployment.open_ledger(token, faulty_proxy.url), make_lookup_call(total="3")
    ledger.before(make_lookup_call())
    add_pattern(deployment.owner, Pattern(call.tool, amount_path="args.total", currency="USD"))
    tool = wrap_function(ledger, lambda total: "done", call, "s1", None)
    tool("3")
    assert [record["amount"]["value"] for record in list_payments(ledger.context)] == ["3"]
    faulty_proxy.fault = "refuse"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OWL_SERVER", faulty_proxy.url)
        patch.setenv("OWL_TOKEN", token)
        later = LedgerClient(ledger.context.home.path)
    assert later.before(call._replace(args={"total": "4"})).verdict == "deny"


def test_any_text_and_any_size_of_call_is_recorded(deployment):
    ledger, odd = deployment.open_ledger(), "a\0b\ud800c"
    call = make_lookup_call(text=odd, file="x" * 9_000_000)._replace(session=odd, call_id=odd, agent=odd)
    assert ledger.before(call).verdict == "allow"
    ledger.after(call, Result(odd))
    (row,) = list_call_activity(deployment, call)
    assert row["result"] == json.loads(row["args"])["text"] == odd
    assert "cut: 9000000 characters" in row["args"]
    payment = make_transfer_call(session=odd)
    assert record_payment(ledger, payment)["context"]["session_key"] == odd
    assert ledger.before(payment).verdict == "deny"


def test_hook_loads_no_database_and_no_heavy_library(token_setter):
    script = (
        "import sys; from owl_ledger import *; ledger, call = Ledger(), Call('Read', {'file_path': 'a.txt'});"
        "ledger.before(call); ledger.after(call, Result('text')); print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    heavy = {"apsw", "msgspec", "httpx", "http.client", "ssl", "nacl", "click", "psycopg"}
    assert not heavy & set(done.stdout.split())


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("ledger.test:8750", "an address such as"),
        ("http://ledger.test", "https://"),
        ("http://a:hush@[::1]", "such as"),
    ],
)
def test_invalid_server_url_denies_payments(monkeypatch, address, cause):
    monkeypatch.setenv("OWL_SERVER", address)
    monkeypatch.setenv("OWL_TOKEN", "owl_" + "0" * 64)
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("it looked the name up"))
    decision = LedgerClient().before(make_transfer_call())
    assert decision.verdict == "deny" and cause in decision.reason and "hush" not in decision.reason
    with LedgerClient() as ledger:
        assert ledger.before(Call("Read", {"file_path": "a.txt"})).verdict == "allow"
        assert ledger.after(make_transfer_call(), make_success_result()) == []
        assert len(os.listdir(ledger.context.home.spool)) == 2  # The denial and the result.
