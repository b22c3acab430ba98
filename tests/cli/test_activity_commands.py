import csv
import io
import json
from pathlib import Path

import apsw
import pytest

from owl_ledger import Result
from tests.support.agent import FakeClock, ScriptedAgent
from tests.support.cli import run_cli

OWL_ROWS = Path(__file__).parents[1] / "data/owl-ledger.sql"


def run_ledger_command(*words, exit_code=0):
    return run_cli("ledger", *words, exit_code=exit_code).stdout


def execute_owl_sql(home, sql):
    home.mkdir(exist_ok=True)
    connection = apsw.Connection(str(home / "ledger.db"))
    rows = connection.execute(sql).fetchall()
    connection.close()
    return rows


@pytest.fixture
def owl_database(home):
    execute_owl_sql(home, OWL_ROWS.read_text())


def test_empty_ledger_output():
    assert (run_ledger_command("list"), run_ledger_command("list", "--json")) == ("No ledger entries found\n", "[]\n")
    assert run_ledger_command("stats") == "Total: 0  Errors: 0\n"


def test_documented_commands_read_owl_database(owl_database):
    assert (
        run_ledger_command("list", "-t", "mp_token_swap", "-w", "main")
        == "2026-03-02T10:15:30.120Z   OK  mp_token_swap  main  solana\n"
    )
    assert [line.split("  ")[1] for line in run_ledger_command("list", "--status", "error").splitlines()] == [
        "ERR",
        "ERR",
    ]
    assert [
        len(run_ledger_command("list", *flags).splitlines())
        for flags in (["-s", "2026-03-21"], ["-n", "2"], ["-c", "base"])
    ] == [4, 2, 3]
    assert run_ledger_command("stats").startswith("Total: 15  Errors: 2\nBy tool:\n  mp_token_swap: 2\n")
    assert run_ledger_command("stats", "-s", "2026-03-21").endswith("By chain:\n  ethereum: 1\n")
    header, *rows = csv.reader(io.StringIO(run_ledger_command("export", "-f", "csv", "-s", "2026-03-01")))
    assert header == ["timestamp", "tool", "wallet", "chain", "status", "args", "result"]
    assert ({len(row) for row in rows}, len(rows), rows[3][2]) == ({7}, 13, "ops, eu")
    run_ledger_command("export", exit_code=1)


def test_owl_rows_are_merged_and_redacted(owl_database, home):
    stored = execute_owl_sql(home, "SELECT * FROM ledger")
    agent = ScriptedAgent(FakeClock("2026-03-21T09:02:00"))
    agent.run_call(agent.make_call("ours", {}), Result("ok"))
    agent.ledger.close()
    assert execute_owl_sql(home, "SELECT * FROM ledger") == stored
    execute_owl_sql(home, "INSERT INTO ledger (timestamp, tool) VALUES ('2026-04-01T00:00:00.000Z', 'later')")
    text = run_ledger_command("export", "-f", "json")
    rows = json.loads(text)
    assert [row["tool"] for row in rows[:5]] == ["later", "owl_ledger_stats", "owl_tunnel_approve", "ours", "mp_buy"]
    assert (len({row["id"] for row in rows}), "MADE-UP-TOKEN" in text) == (17, False)
    assert (home / "ledger.db").stat().st_mode & 0o777 == 0o600


def test_clear_validates_before_option(owl_database, home):
    for unreadable in ("whenever", ""):
        assert "not a date" in run_cli("ledger", "clear", "--before", unreadable, exit_code=2).stderr
    assert run_ledger_command("clear", "--before", "2026-03-01") == "Cleared entries before 2026-03-01\n"
    assert run_ledger_command("stats").startswith("Total: 13 ")
    assert (run_ledger_command("clear"), run_ledger_command("list")) == (
        "Ledger cleared\n",
        "No ledger entries found\n",
    )
    assert sum(len(path.read_bytes().splitlines()) for path in (home / "archive").iterdir()) == 15
    run_cli("verify")


def test_export_is_complete_and_escaped():
    agent = ScriptedAgent()
    for number in range(2100):
        agent.run_call(agent.make_call("search", {"n": number}), Result("ok"))
    agent.run_call(agent.make_call("=cmd\x1b[2J\nfake", {"wallet": "@a"}), Result("=SUM(1,2)"))
    agent.ledger.close()
    assert [len(json.loads(run_ledger_command("export", "-f", "json", *more))) for more in ([], ["-n", "7"])] == [
        2101,
        7,
    ]
    _, row = csv.reader(io.StringIO(run_ledger_command("export", "-f", "csv", "-n", "1")))
    assert (row[1][:5], row[2], row[6]) == ("'=cmd", "'@a", "'=SUM(1,2)")
    assert run_ledger_command("list", "-n", "1").endswith("OK  =cmd\\x1b[2J\\nfake  @a  -\n")
