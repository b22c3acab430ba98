"""`owl mcp`, driven by the official client."""

import csv
import io
import json
import re

import pytest
from mcp import Client

from owl_ledger import Call, Ledger, Result
from owl_ledger.hosts.mcp.pagination import MAX_PAGE_CHARACTERS
from owl_ledger.hosts.mcp.server import LedgerServer
from tests.support.builders import list_activity
from tests.support.cli import run_cli
from tests.support.hooks import PAID, TRANSFER, TX_HASH, read_amounts
from tests.support.integrations import PROXY_COMMAND, create_mcp_client

pytestmark = pytest.mark.anyio
PAYMENT = Call("send_usdc", TRANSFER, "s")


@pytest.fixture
async def client(ledger):
    async with Client(LedgerServer(ledger.context)) as connected:
        yield connected


async def call_text_tool(client, name, /, **arguments):
    result = await client.call_tool(name, arguments)
    (block,) = result.content
    assert not result.is_error and result.structured_content is None, block.text
    return block.text


async def fetch_all_pages(client, name, /, **arguments):
    """Follow the cursors to the last page."""
    found = []
    while True:
        page, *note = (await client.call_tool(name, arguments)).content
        found.append(page.text)
        if not note:
            return found
        cursor, limit = re.search(r'cursor="(.*)"(?: and limit=(\d+))?', note[0].text).groups()
        arguments |= {"cursor": cursor} | ({"limit": int(limit)} if limit else {})


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_ledger_tools_match_cli_output(ledger, mode):
    for number in range(25):
        args = {"wallet": "main" if number % 2 else "ops, eu", "chain": "base", "note": "é \ud800"}
        ledger.after(Call("mp_balance", args), Result("=1+1", is_error=number == 3))
    async with create_mcp_client(PROXY_COMMAND[:2], mode=mode) as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == [
            *(f"owl_ledger_{name}" for name in ("query", "stats", "export", "clear")),
            *(f"owl_spend_{name}" for name in ("list", "summary", "log", "verify", "budget")),
        ]
        for name, arguments, flags in (
            ("query", {}, "list --json"),
            ("query", {"wallet": "main", "limit": 3.0, "tool": None}, "list --json -w main -n 3"),
            ("query", {"status": "error", "limit": -1}, "list --json --status error"),
            ("stats", {"since": "2020-01-01"}, "stats --json"),
            ("export", {"format": "csv"}, "export -f csv"),
            ("export", {"format": "json", "limit": 2}, "export -f json -n 2"),
        ):
            assert (
                await call_text_tool(client, f"owl_ledger_{name}", **arguments) + "\n"
                == run_cli("ledger", *flags.split()).stdout
            )
        assert await call_text_tool(client, "owl_ledger_query", limit=0) == "[]"
        assert json.loads(await call_text_tool(client, "owl_spend_verify"))["valid"] is True


async def test_clear_archives_activity_and_keeps_payments(client, ledger, home):
    ledger.after(PAYMENT, Result(PAID))
    assert await call_text_tool(client, "owl_ledger_clear", before="2020-01-01") == "Cleared entries before 2020-01-01"
    assert len(list_activity()) == 1
    assert await call_text_tool(client, "owl_ledger_clear") == "Ledger cleared"
    (archive,) = (home / "archive").iterdir()
    assert list_activity() == [] and "send_usdc" in archive.read_text()
    assert read_amounts() == [("5", "confirmed")] and ledger.before(PAYMENT).verdict == "deny"


async def test_long_response_is_paginated(client, ledger):
    for number in range(1500):
        ledger.after(Call("read", {"n": number}), Result("x" * (1500 if number % 100 < 3 else 5)))
    as_json, as_csv = [await fetch_all_pages(client, "owl_ledger_export", format=form) for form in ("json", "csv")]
    assert len(as_csv) > 1 and max(map(len, as_json + as_csv)) <= MAX_PAGE_CHARACTERS
    expected = [f'{{"n":{number}}}' for number in reversed(range(1500))]
    assert [row["args"] for page in as_json for row in json.loads(page)] == expected
    assert [row["args"] for page in as_csv for row in csv.DictReader(io.StringIO(page))] == expected
    limited = await fetch_all_pages(client, "owl_ledger_query", limit=700)
    assert [row["args"] for page in limited for row in json.loads(page)] == expected[:700]


async def test_logged_payments_are_listed_and_totalled_exactly(client):
    for amount, currency, day in (("0.1", "usd", "01"), ("0.2", "USD", "02"), ("5000", "JPY", "02")):
        await call_text_tool(
            client, "owl_spend_log", amount=amount, currency=currency, service="Shop", timestamp=f"2026-03-{day}"
        )
    listed = await fetch_all_pages(client, "owl_spend_list", limit=2)
    assert [[each["amount"]["value"] for each in json.loads(page)] for page in listed] == [["5000", "0.2"], ["0.1"]]
    for by, names in (("day", ["2026-03-02", "2026-03-01"]), ("month", ["2026-03"]), ("service", ["Shop"])):
        summary = json.loads(await call_text_tool(client, "owl_spend_summary", by=by))
        assert summary["totals"] == {"USD": "0.3", "JPY": "5000"}
        assert [group["name"] for group in summary["groups"]] == names
    summary = json.loads(await call_text_tool(client, "owl_spend_summary", by="week", until="2026-03-01"))
    assert [(group["name"], group["totals"]) for group in summary["groups"]] == [("week-2026-02-23", {"USD": "0.1"})]


async def test_logged_refund_does_not_restore_budget(client, ledger):
    run_cli("budget", "set", "20", "USDC", "--per", "month")
    ledger.after(PAYMENT, Result(PAID))
    await call_text_tool(client, "owl_spend_log", amount="5", currency="USDC", service="Shop", kind="refund")
    ledger.before(Call("send_usdc", {"to": "bob.eth", "amount": "2"}, "s"))
    run_cli("freeze")
    answer = json.loads(await call_text_tool(client, "owl_spend_budget"))
    assert answer["frozen"] and [(each["used"], each["held"], each["left"]) for each in answer["budgets"]] == [
        ("5", "2", "13")
    ]


async def test_report_runs_maintenance_first(client):
    with Ledger(clock=lambda: 1_700_000_000) as earlier:
        earlier.before(PAYMENT)
    assert [each["status"] for each in json.loads(await call_text_tool(client, "owl_spend_list"))] == ["unknown"]


MANUAL_PAYMENT = {"amount": "1", "currency": "USD", "service": "Shop"}


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("owl_ledger_clear", {"before": "whenever"}, "not a date"),
        ("owl_ledger_clear", {"purge": True}, "no argument 'purge'"),
        ("owl_ledger_query", {"since": "\0"}, "not a date"),
        ("owl_ledger_query", {"cursor": "next"}, "not the cursor"),
        ("owl_ledger_query", {"status": "fine"}, "status"),
        ("owl_ledger_export", {}, "format"),
        ("owl_spend_summary", {"from": "2026-01-01"}, "It takes: by, since"),
        ("owl_spend_summary", {"cursor": "-1"}, "not the cursor"),
        ("owl_spend_log", MANUAL_PAYMENT | {"amount": "-5"}, "-5"),
        ("owl_spend_log", MANUAL_PAYMENT | {"amount": "NaN"}, "NaN"),
        ("owl_spend_log", MANUAL_PAYMENT | {"service": " "}, "service is empty"),
        ("owl_spend_log", MANUAL_PAYMENT | {"tx_hash": TX_HASH}, "already has this tx_hash"),
    ],
)
async def test_invalid_arguments_return_error_without_writes(client, ledger, name, arguments, cause):
    ledger.after(PAYMENT, Result(PAID))
    result = await client.call_tool(name, arguments)
    assert result.is_error and cause in result.content[0].text
    assert (len(list_activity()), read_amounts()) == (1, [("5", "confirmed")])


async def test_tampered_ledger_fails_verification(client, ledger, home):
    ledger.after(PAYMENT, Result(PAID))
    ledger.close()
    file = home / "data/transactions.jsonl"
    file.write_text(file.read_text().replace('"value":"5"', '"value":"1"'))
    result = await client.call_tool("owl_spend_verify")
    assert result.is_error and '"valid": false' in result.content[0].text


async def test_corrupt_database_error_names_file(client, home):
    home.mkdir()
    (home / "ledger.db").write_bytes(b"This is not a database. " * 1000)
    result = await client.call_tool("owl_ledger_stats")
    assert result.is_error and "ledger.db" in result.content[0].text
