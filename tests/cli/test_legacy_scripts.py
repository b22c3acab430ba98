import json

import pytest

from tests.support.cli import run_program

EXAMPLE = {
    "service": {"url": "https://example.com/api", "name": "Example Service"},
    "amount": {"value": "0.05", "currency": "USDC", "chain": "base"},
    "tx_hash": "0xabc...",
    "idempotency_key": "req_123",
    "receipt_url": "https://example.com/receipts/xyz",
    "confirmation_id": "sub_1234",
    "context": {"skill": "research", "user_request": "find AAPL data", "input_hash": "a1b2c3"},
    "execution_time_ms": 450,
    "status": "confirmed",
}


def run_log_transaction(payment):
    return json.loads(run_program("log-transaction.sh", stdin=json.dumps(payment)).stdout)


def run_query_log(*flags):
    return json.loads(run_program("query-log.sh", *flags).stdout)


def test_a_payment_is_printed_listed_and_written_as_one_record(home):
    assert run_program("query-log.sh").stdout == "[]\n"
    process = run_program(
        "log-transaction.sh", json.dumps(EXAMPLE | {"status": "success", "source": "auto", "colour": "red"})
    )
    record = json.loads(process.stdout)
    context = dict.fromkeys(("session_key", "tool_name", "tool_args_summary")) | EXAMPLE["context"]
    generated = {"id": record["id"], "timestamp": record["timestamp"], "prev_hash": "sha256:genesis"}
    assert record == EXAMPLE | generated | {"context": context, "failure_type": None, "source": "manual"}
    assert process.stdout == json.dumps(record, indent=2) + "\n"
    assert run_program("query-log.sh").stdout == json.dumps([record], indent=2) + "\n"
    assert (home / "data/transactions.jsonl").read_text() == json.dumps(record, separators=(",", ":")) + "\n"
    assert run_query_log("--verify") == {"valid": True, "brokenAt": None, "total": 1}


def test_a_duplicate_prints_null_and_names_the_earlier_record():
    first = run_log_transaction(EXAMPLE)
    process = run_program("log-transaction.sh", stdin=json.dumps(EXAMPLE))
    assert (process.stdout, first["id"] in process.stderr, len(run_query_log())) == ("null\n", True, 1)


@pytest.mark.parametrize(
    ("amount_json", "stored"),
    [
        ("1.25", "1.25"),
        ("1e-7", "0.0000001"),
        ('"12.50"', "12.50"),
        ("0.1000000000000000000001", "0.1000000000000000000001"),
    ],
)
def test_an_amount_is_kept_as_exact_text(amount_json, stored):
    process = run_program("log-transaction.sh", f'{{"amount":{{"value":{amount_json},"currency":"ETH"}}}}')
    assert json.loads(process.stdout)["amount"]["value"] == stored


def test_missing_amount_and_control_characters_round_trip():
    name = "half \ud83d, NUL \0, 東京"
    assert run_log_transaction({"service": {"name": name}})["amount"]["value"] is None
    assert [record["service"]["name"] for record in run_query_log("--service", "東京")] == [name]
    assert run_query_log("--summary", "daily")["unknown_amounts"] == 1


INVALID_INPUTS = {
    "": "Usage",
    "{": "not valid JSON",
    "[]": "must be a JSON object",
    '{"amount": 5}': "amount must be a JSON object",
    '{"amount": {"value": NaN}}': "NaN",
    '{"amount": {"value": "NaN"}}': "amount.value",
    '{"amount": {"value": "-1"}}': "not negative",
    '{"amount": {"value": "1e999999999"}}': "digits",
    '{"amount": {"value": true}}': "amount.value",
    '{"timestamp": "soon"}': "not a date",
    '{"status": "great"}': "status",
    '{"tx_hash": ["a"]}': "tx_hash must be text",
    '{"context": ' + "[" * 100_000: "200 levels",
    " " * (32 * 1024 * 1024) + "{}": "32 MiB",
    b"\xff{}": "UTF-8",
}


@pytest.mark.parametrize(("text", "cause"), INVALID_INPUTS.items(), ids=range(len(INVALID_INPUTS)))
def test_invalid_input_reports_cause_without_writing(home, text, cause):
    assert cause in run_program("log-transaction.sh", stdin=text, exit_code=1).stderr
    assert not home.exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--help"], "Unknown option: --help"), (["--from"], "needs a value"), (["--to", "soon"], "not a date")],
)
def test_invalid_flags_report_cause(flags, cause):
    assert cause in run_program("query-log.sh", *flags, exit_code=1).stderr


def test_query_log_filters_and_summarizes():
    for timestamp, name, value, currency in [
        ("2026-03-01T23:59:59.999Z", "O'Brien", "0.1", "USD"),
        ("2026-03-02T00:30:00+02:00", "O'Brien", "0.2", "USD"),
        ("2026-03-02T00:00:00Z", "Zürich", "5000", "JPY"),
    ]:
        run_log_transaction(
            {"timestamp": timestamp, "service": {"name": name}, "amount": {"value": value, "currency": currency}}
        )
    assert [len(run_query_log(*flags)) for flags in (["--to", "2026-03-01"], ["--from", "2026-03-02"])] == [2, 1]
    assert [len(run_query_log("--service", name)) for name in ("o'brien", "ZÜRICH", "%")] == [2, 1, 0]
    dollars = {"total": 0.3, "count": 2, "currency": "USD", "totals": {"USD": "0.3"}, "unknown_amounts": 0}
    yen = {"total": 5000, "count": 1, "currency": "JPY", "totals": {"JPY": "5000"}, "unknown_amounts": 0}
    assert run_query_log("--summary", "weekly") == {
        "periods": {"week-2026-02-23": dollars, "week-2026-03-02": yen},
        "grand_total": None,
        "grand_count": 3,
        "totals": {"USD": "0.3", "JPY": "5000"},
        "unknown_amounts": 0,
    }
    assert run_query_log("--by-service") == [{"name": "Zürich", **yen}, {"name": "O'Brien", **dollars}]
    assert [(row["name"], row["total"], row["currency"]) for row in run_query_log("--by-skill")] == [
        ("unknown", None, None)
    ]


def test_verify_exits_1_on_a_broken_chain(home):
    for value in "123":
        run_log_transaction({"amount": {"value": value, "currency": "USD"}})
    file = home / "data/transactions.jsonl"
    file.write_text(file.read_text().replace('"value":"1"', '"value":"9"'))
    verdict = json.loads(run_program("query-log.sh", "--verify", exit_code=1).stdout)
    assert (verdict["valid"], verdict["total"]) == (False, 3)


def test_legacy_log_variable_prints_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("SPEND_LEDGER_LOG", str(tmp_path / "old.jsonl"))
    for arguments in (["query-log.sh"], ["log-transaction.sh", "{}"], ["owl", "spend", "list"]):
        assert "SPEND_LEDGER_LOG" in run_program(*arguments).stderr
