import csv
import io
import json
import os
import subprocess
from pathlib import Path

from owl_ledger.ledger.records import build_record
from owl_ledger.model.call import Call, Result
from owl_ledger.web import process
from tests.support.builders import log_manual_payment
from tests.support.receiver import wait_until
from tests.support.requirements import require_available


def run_json_command(*arguments):
    return json.loads(subprocess.run(arguments, capture_output=True, check=True).stdout)


def test_report_routes_match_query_script(owner_client, context):
    log_manual_payment(context, "0.1 USD", "=SUM(1,2)", timestamp="2026-03-01T23:30:00Z")
    log_manual_payment(context, "0.2 USD", "Acme", timestamp="2026-03-02T10:00:00Z", status="pending")
    log_manual_payment(context, "5000 JPY", "Acme", timestamp="2026-04-02T10:00:00Z", context={"skill": "travel"})
    records = run_json_command("query-log.sh")
    assert owner_client.get("/api/transactions").json() == {"transactions": records, "count": 3}
    assert owner_client.get("/api/transactions?status=pending&service=ACM").json()["transactions"] == records[1:2]
    assert owner_client.get("/api/transactions?to=2020-01-01").text == '{"transactions":[],"count":0}'
    assert owner_client.get("/api/export?format=json&to=2026-03-01").json() == {"transactions": records[:1]}
    for period in ("daily", "weekly", "monthly"):
        assert owner_client.get(f"/api/summary/{period}").json() == run_json_command(
            "query-log.sh", "--summary", period
        )
    for by in ("by-service", "by-skill"):
        assert owner_client.get(f"/api/summary/{by}").json() == {"groups": run_json_command("query-log.sh", f"--{by}")}
    assert owner_client.get("/api/summary/by-tool").json()["groups"][0]["totals"] == {"USD": "0.3", "JPY": "5000"}
    assert owner_client.get("/api/verify").json() == {"valid": True, "brokenAt": None, "total": 3}
    assert owner_client.get("/api/balance").json()["balance"] is None
    export = owner_client.get("/api/export")
    assert (
        export.headers["content-disposition"]
        == f'attachment; filename="spend-ledger-{context.get_timestamp()[:10]}.csv"'
    )
    assert [row["service_name"] for row in csv.DictReader(io.StringIO(export.text))] == ["'=SUM(1,2)", "Acme", "Acme"]


def unpack_response(response):
    return response.status_code, response.json()


def test_post_transaction_validates_and_deduplicates(owner_client):
    body = {"service": {"name": "Acme"}, "amount": {"value": 0.1, "currency": "USD"}, "tx_hash": "0xabc"}
    status, created = unpack_response(owner_client.post("/api/transactions", json=body))
    assert (status, created["transaction"]["source"], created["transaction"]["amount"]["value"]) == (
        201,
        "manual",
        "0.1",
    )
    repeated = {"error": "duplicate transaction (same tx_hash or idempotency_key)"}
    assert unpack_response(owner_client.post("/api/transactions", json=body)) == (409, repeated)
    assert unpack_response(owner_client.post("/api/transactions", json=[])) == (
        400,
        {"error": "service.name or service.url required"},
    )
    assert unpack_response(owner_client.post("/api/transactions", content="{")) == (400, {"error": "invalid JSON"})
    assert unpack_response(owner_client.put("/api/transactions")) == (404, {"error": "not found"})
    assert owner_client.get("/api/transactions").json()["transactions"] == [created["transaction"]]


def test_tracked_tool_routes_add_and_remove_patterns(owner_client):
    status, created = unpack_response(owner_client.post("/api/tracked-tools", json={"tool_name_pattern": "a/b c"}))
    assert (status, created["submitted"]) == (201, False)
    assert created["tool"] == {
        "tool_name_pattern": "a/b c",
        "description": "",
        "category": None,
        "added_at": created["tool"]["added_at"],
    }
    assert owner_client.get("/api/tracked-tools").json() == {"tools": [created["tool"]]}
    for body, expected in (
        ({"tool_name_pattern": "a/b c"}, (409, {"error": "pattern already tracked"})),
        ({}, (400, {"error": "tool_name_pattern required"})),
        ({"tool_name_pattern": 7}, (400, {"error": "tool_name_pattern must be text"})),
    ):
        assert unpack_response(owner_client.post("/api/tracked-tools", json=body)) == expected
    assert unpack_response(owner_client.delete("/api/tracked-tools/a%2Fb%20c")) == (200, {"removed": "a/b c"})
    assert unpack_response(owner_client.delete("/api/tracked-tools/a%2Fb%20c")) == (404, {"error": "pattern not found"})
    unsubmitted = owner_client.post(
        "/api/tracked-tools", json={"tool_name_pattern": "pay_x", "send_to_maintainers": True}
    )
    assert (unsubmitted.status_code, unsubmitted.json()["submitted"]) == (201, False)


def test_activity_routes_match_export(owner_client, ledger):
    for number in range(60):
        ledger.after(Call(f"tool{number % 2}", {"chain": "base", "n": number}), Result("done", number == 3))
    rows = run_json_command("owl", "ledger", "export", "-f", "json")
    assert owner_client.get("/api/ledger").json() == rows[:50]
    assert owner_client.get("/api/ledger?limit=-1").json() == rows
    assert owner_client.get("/api/ledger?limit=0").json() == []
    assert owner_client.get("/api/ledger?status=error&tool=tool1").json() == [rows[-4]]
    counts = {"total": 60, "errors": 1, "by_tool": {"tool0": 30, "tool1": 30}, "by_chain": {"base": 60}}
    assert owner_client.get("/api/ledger/stats").json() == counts
    assert owner_client.get("/api/ledger/stats?since=2999-01-01").json()["total"] == 0


def test_aborted_export_closes_database(dashboard, owner_client, context):
    with context.open_transaction() as transaction:
        transaction.append_payments(
            [build_record(f"p{n}", transaction.timestamp, {"note": "x" * 4000}) for n in range(6000)]
        )
    descriptors = Path(f"/proc/{process.find_running_server(dashboard.home).pid}/fd")
    require_available(descriptors.is_dir(), "/proc")

    def is_open():
        return any(os.path.realpath(each) == context.home.database for each in descriptors.iterdir())

    with owner_client.stream("GET", "/api/transactions"):
        wait_until(is_open)
    wait_until(lambda: not is_open(), 10)
