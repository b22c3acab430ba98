import csv
import io
import json
import shlex
import time

import pytest

from tests.support.agent import BOB, TIMED_OUT, ScriptedAgent
from tests.support.builders import make_address
from tests.support.cli import run_cli, run_program


def run_command_line(line, exit_code=0):
    process = run_cli(*shlex.split(line), exit_code=exit_code)
    return process.stderr if exit_code else process.stdout


@pytest.fixture
def agent():
    agent = ScriptedAgent(time.time)
    yield agent
    agent.ledger.close()


def test_tables_show_exact_totals_per_currency():
    assert run_command_line("spend list") == "No payments found.\n"
    for line in (
        "0.1 USD --service 'A [/b]'",
        "0.2 usd --service 'A [/b]'",
        "5000 JPY --service B --status unverified",
    ):
        run_command_line(f"spend add {line}")
    assert run_command_line("spend list").endswith("Spent: 0.30 USD\nUnverified: 5000 JPY\n")
    assert "The newest 1 of 3" in run_command_line("spend list -n 1")
    assert run_command_line("spend summary --by service").splitlines()[1].split() == [
        "A",
        "[/b]",
        "2",
        "0.30",
        "USD",
        "-",
    ]
    assert [
        record["amount"]["value"] for record in json.loads(run_command_line("spend list --json --currency usd"))
    ] == [
        "0.2",
        "0.1",
    ]


def test_review_queue_commands_resolve_their_items(agent):
    agent.run_call(agent.make_transfer())
    agent.ledger.before(agent.make_transfer(memo="again"))
    agent.run_call(agent.make_transfer(to=BOB), TIMED_OUT)
    run_command_line("spend add 1 USD --service Maybe --status unverified")
    queue = json.loads(run_command_line("spend review --json"))
    assert [item["kind"] for item in queue] == ["held", "unknown", "unverified"]
    for item in queue:
        assert item["commands"][0] in run_command_line("spend review")
        run_program(*shlex.split(item["commands"][0]))
    assert run_command_line("spend review") == "Nothing needs you.\n"
    assert agent.get_totals()["totals"] == {"USDC": "10", "USD": "1"}
    assert agent.probe_verdict(agent.make_transfer(memo="again")) == "allow"


def test_bulk_resolve_applies_filters():
    for service, date in (("Feed", "2026-02-01"), ("Feed", "2026-03-01"), ("Other", "2026-02-01")):
        run_command_line(f"spend add 1 USD --service {service} --date {date} --status unknown")
    assert run_command_line("resolve --service feed --before 2026-03-01 --not-paid").endswith("Resolved 1.\n")
    assert len(json.loads(run_command_line("spend review --json"))) == 2


def test_policy_commands_change_decisions(agent):
    run_command_line("budget set 10 usd --per month --rate USDC=1")
    agent.run_call(agent.make_transfer("4"))
    agent.ledger.before(agent.make_transfer("1"))
    assert run_command_line("budget list").splitlines()[1].split()[5:8] == ["4", "1", "5"]
    run_command_line(f"limits set --refuse-payee {BOB} --ask-above '2 USD'")
    assert [
        agent.probe_verdict(agent.make_transfer(*arguments)) for arguments in (("1", BOB), ("3", make_address()))
    ] == [
        "deny",
        "ask",
    ]
    run_command_line(f"limits unset --payee {BOB} --ask-above")
    run_command_line("budget remove usd:month")
    assert "ClawRouter" in run_command_line("freeze")
    assert agent.probe_verdict(agent.make_transfer("50", BOB)) == "deny"
    run_command_line("unfreeze")
    assert agent.probe_verdict(agent.make_transfer("50", BOB)) == "allow"


@pytest.mark.parametrize(
    ("line", "exit_code", "cause"),
    [
        ("budget set -5 USD --per day", 2, "not negative"),
        ("budget set 0 USD --per day", 2, "more than zero"),
        ("budget set NaN USD --per day", 2, "must be a number"),
        ("budget set 5 USD --per fortnight", 2, "fortnight"),
        ("budget set 5 USD --per day --rate USDC", 2, "USDC=1"),
        ("budget set 5 5 --per day", 2, "not a currency"),
        ("budget remove usd:day", 1, "No budget"),
        ("spend add -1 USD --service A", 2, "not negative"),
        ("spend list --from soon", 2, "not a date"),
        ("spend summary --from 2027-02-01 --to 2027-01-01", 2, "is after the last date"),
        ("spend statement --month March", 2, "2026-03"),
        ("resolve txn_1", 2, "--paid"),
        ("resolve --paid", 2, "an ID"),
        ("resolve txn_1 --paid", 1, "No payment"),
        ("resolve txn_1 --paid --amount 5", 2, "5 USDC"),
        ("approve call_1 --every often", 2, "1h"),
    ],
)
def test_invalid_input_reports_cause(line, exit_code, cause):
    assert cause in run_command_line(line, exit_code)


def test_csv_export_applies_amendments_and_escapes_formulas(tmp_path):
    record = json.loads(run_command_line("spend add 1 ETH --service '=SUM(1,\"2\")' --status unknown --json"))
    run_command_line(f"resolve {record['id']} --paid --amount '0.000000000000000001 ETH'")
    run_command_line(f"spend export -o {tmp_path}/out.csv")
    text = (tmp_path / "out.csv").read_text()
    assert text.startswith("id,timestamp,service_name,service_url,amount,currency,chain,tx_hash,receipt_url,")
    (row,) = csv.DictReader(io.StringIO(text))
    assert (row["service_name"], row["amount"], row["status"]) == ('\'=SUM(1,"2")', "0.000000000000000001", "confirmed")
    assert json.loads(run_command_line("spend export -f json --status unknown")) == []


def test_statement_uses_ledger_time_zone_with_valid_checkpoint(home, tmp_path):
    run_command_line("spend add 2 EUR --service '<script>' --date 2026-02-28T23:30:00Z")
    run_command_line("spend add 3 EUR --service Doubt --date 2026-03-10 --status unknown")
    run_command_line("spend add 40 EUR --service April --date 2026-03-31T22:30:00Z")
    (home / "config.toml").write_text('timezone = "Europe/Berlin"')
    page = run_command_line("spend statement --month 2026-03")
    assert ("<script>" in page, "&lt;script&gt;" in page, "April" in page) == (False, True, False)
    assert "<b>2.00 EUR</b>" in page
    assert "Doubt" in page.split("Unresolved")[1].split("Each payment")[0]
    (tmp_path / "kept").write_text(page.split("<pre>")[1].split("</pre>")[0])
    run_command_line(f"verify --checkpoint {tmp_path}/kept")
