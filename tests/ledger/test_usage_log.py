import itertools
import json
import random
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest

from owl_ledger import Result
from owl_ledger.ledger import maintenance
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.settings_editor import set_setting
from owl_ledger.ledger.usage_logs import recorder, tailer
from owl_ledger.ledger.usage_logs.clawrouter import parse_lines
from owl_ledger.ledger.usage_logs.positions import LogPosition, get_usage_positions
from owl_ledger.ledger.usage_logs.recorder import _build_usage_record, record_usage
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.timestamps import DAY, format_timestamp
from owl_ledger.store.state import load_state
from tests.support.agent import TIMED_OUT
from tests.support.cli import run_cli

DATA = Result({"content": [{"type": "text", "text": '{"price": 189.42}'}]})
STOCK = {"model": "partner", "tier": "PARTNER", "partnerId": "stocks_us_price_EXMP"}


class FakeUsageLog:
    def __init__(self, agent):
        self.agent = agent
        self.directory = Path.home() / ".openclaw/blockrun/logs"
        self.directory.mkdir(parents=True)

    @property
    def path(self):
        return self.directory / f"usage-{self.agent.context.get_timestamp()[:10]}.jsonl"

    def make_line(self, cost=0.001, **fields):
        self.agent.advance_clock(0.25)
        entry = {
            "timestamp": format_timestamp(self.agent.clock()),
            "model": "example/small-1",
            "tier": "SIMPLE",
            "cost": cost,
        }
        entry |= {"baselineCost": 0.9, "savings": 0.953, "latencyMs": 240, **fields}
        return json.dumps(entry, separators=(",", ":")) + "\n"

    def append_text(self, text):
        with self.path.open("a") as file:
            file.write(text)

    def write_line(self, cost=0.001, **fields):
        self.append_text(self.make_line(cost, **fields))

    def import_amounts(self):
        run_maintenance(self.agent.context)
        return [record["amount"]["value"] for record in self.agent.list_payments()]


@pytest.fixture
def log(agent):
    return FakeUsageLog(agent)


def make_stock_call(agent, symbol="EXMP"):
    return agent.make_call("blockrun_stock_price", {"market": "us", "symbol": symbol})


def test_turn_imports_exact_costs_into_budget(agent, log):
    agent.set_budget("0.31 USDC")
    log.write_line(0.1)
    log.write_line(0, model="free/model")
    log.write_line(0.2, status="error")
    log.write_line(1e-7)
    agent.ledger.prompt("s1", "hello")
    assert [(each["amount"]["value"], each["status"], each["failure_type"]) for each in agent.list_payments()] == [
        ("0.1", "confirmed", None),
        ("0.2", "failed", "post_payment"),
        ("0.0000001", "confirmed", None),
    ]
    assert agent.probe_verdict(agent.make_transfer("0.01")) == "ask"
    assert verify_ledger(agent.context).valid


def test_unchanged_file_is_not_opened(agent, log, monkeypatch):
    log.write_line()
    log.append_text('{"timestamp":"20')
    log.import_amounts()
    monkeypatch.setattr(tailer, "_read_file", lambda *_: pytest.fail("a file was opened"))
    assert log.import_amounts() == ["0.001"]


def test_incomplete_line_is_deferred(log):
    line = log.make_line(0.5)
    log.append_text(line[:-1])
    assert log.import_amounts() == []
    log.append_text("\n")
    assert log.import_amounts() == log.import_amounts() == ["0.5"]


def test_identical_lines_are_separate_payments(log):
    line = log.make_line()
    log.append_text(line * 2)
    assert len(log.import_amounts()) == 2
    log.append_text(line)
    assert len(log.import_amounts()) == 3


def test_rotation_and_truncation_import_each_line_once(log):
    log.write_line(0.1)
    assert log.import_amounts() == ["0.1"]
    log.path.unlink()
    log.write_line(0.2)  # As long as the old file was.
    assert log.import_amounts() == ["0.1", "0.2"]
    log.write_line(0.3)
    log.path.rename(f"{log.path}.1")
    log.write_line(0.4)
    log.write_line(0.5)
    assert sorted(log.import_amounts()) == ["0.1", "0.2", "0.3", "0.4", "0.5"]
    log.path.write_text(log.path.read_text().splitlines(keepends=True)[-1] + log.make_line(0.6))
    assert sorted(log.import_amounts()) == ["0.1", "0.2", "0.3", "0.4", "0.5", "0.6"]


def test_invalid_lines_are_skipped_with_warning(log, capsys):
    bad = [
        "[1]\n",
        "{\n",
        "\n",
        log.make_line(-1),
        log.make_line("NaN"),
        log.make_line(timestamp="soon"),
        "x" * 600_000 + "\n",
    ]
    log.append_text(
        "".join(bad) + log.make_line(0.9)[:40] + log.make_line(0.1) + log.make_line(0.2).replace("\n", "\r\n")
    )
    assert log.import_amounts() == ["0.1", "0.2"]
    assert "skipped" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(5))
def test_random_read_boundaries_import_each_line_once(log, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(tailer, "BATCH_BYTES", 500)
    costs = [Decimal(rng.randrange(50)) / 1000 for _ in range(40)]
    copies = [rng.choice((1, 1, 3)) for _ in costs]
    text = "".join(log.make_line(float(cost)) * times for cost, times in zip(costs, copies, strict=True))
    for start, end in itertools.pairwise([0, *sorted(rng.sample(range(len(text)), 12)), len(text)]):
        log.append_text(text[start:end])
        amounts = log.import_amounts()
    assert sum(map(Decimal, amounts)) == sum(cost * times for cost, times in zip(costs, copies, strict=True))


def test_position_is_committed_with_records(agent, log, monkeypatch):
    log.write_line()
    with monkeypatch.context() as broken:
        broken.setattr(recorder, "load_state", lambda *_: 1 / 0)
        assert log.import_amounts() == []
    assert log.import_amounts() == ["0.001"]


@pytest.mark.parametrize("order", ["call, line", "line during the call", "line, call unreserved"])
def test_tool_call_and_log_line_are_one_payment(agent, log, order):
    agent.ledger.prompt("s1", "price of EXMP?")
    call = make_stock_call(agent)
    log.write_line(0.02)  # The model's own request.
    if order != "line, call unreserved":
        agent.ledger.before(call)
    log.write_line(0.001, **STOCK)
    if order != "call, line":
        log.import_amounts()
    agent.ledger.after(call, DATA)
    agent.ledger.after(call, DATA)  # Delivered twice.
    assert sorted(log.import_amounts()) == ["0.001", "0.02"]
    (record,) = agent.list_payments(tool="blockrun_stock_price")
    assert (record["amount"]["value"], record["context"]["user_request"]) == ("0.001", "price of EXMP?")
    assert agent.probe_verdict(call) == "deny"
    log.path.rename(f"{log.path}.1")  # So that it is read again.
    assert len(log.import_amounts()) == 2 and verify_ledger(agent.context).valid


def test_parallel_calls_match_lines_by_route(agent, log):
    calls = [
        make_stock_call(agent),
        agent.make_call("blockrun_image_generation", {"prompt": "an owl"}),
        make_stock_call(agent, "B"),
    ]
    for call in calls:
        agent.ledger.before(call)
    log.write_line(0.05, tier="IMAGE", model="example/painter")
    log.write_line(0.001, **STOCK)
    log.write_line(0.001, **STOCK)
    log.write_line(0.007, tier="PARTNER", partnerId="exa_search")
    for call in calls:
        agent.ledger.after(call, DATA)
    assert log.import_amounts() == ["0.001", "0.05", "0.001", "0.007"]


def test_line_does_not_match_call_outside_time_window(agent, log):
    agent.run_call(make_stock_call(agent), DATA)
    agent.advance_clock(DAY)
    log.write_line(0.001, **STOCK)
    assert log.import_amounts() == [None, "0.001"]


def test_line_sets_amount_but_not_status_of_timed_out_call(agent, log):
    agent.run_call(make_stock_call(agent), TIMED_OUT)
    log.write_line(0.001, **STOCK)
    assert log.import_amounts() == ["0.001"] and agent.list_payments()[0]["status"] == "unknown"


@pytest.mark.parametrize("cost", [5, 0.000001])
def test_line_cannot_lower_amount_of_cli_purchase(agent, log, cost):
    call = agent.make_call("Bash", {"command": "npx @blockrun/clawrouter phone numbers buy US"})
    agent.run_call(call, Result("\nBuying US number... ($5.00 / 30-day lease)\n\n  ✓ +12025550142\n"))
    log.write_line(cost, tier="PHONE", model="phone/numbers/buy", partnerId="phone_numbers_buy")
    assert log.import_amounts() == ["5"]


def test_manual_entry_with_same_key_does_not_suppress_line(agent, log):
    log.write_line(3)
    ((usage,), _) = parse_lines([log.path.read_bytes()])
    cheap = {"service": {"name": "ClawRouter"}, "amount": {"value": "0.01", "currency": "USDC"}, "usage_log": {}}
    log_payment(agent.context, cheap | {"idempotency_key": _build_usage_record(usage)["idempotency_key"]})
    record_usage(agent.context, "", "", LogPosition(), [usage._replace(cost=Decimal("0.02"))])
    assert log.import_amounts() == ["0.01", "0.02", "3"]


def test_record_usage_isolates_state_and_rejects_negative_cost(agent, log):
    ((usage,), _) = parse_lines([log.make_line().encode()])
    record_usage(agent.context, "frozen", "frozen", LogPosition(1), [])
    assert load_state(agent.context.db, "frozen") == {}
    agent.context.token_name = "another"
    assert get_usage_positions(agent.context, "frozen") == {}
    with pytest.raises(InvalidInputError):
        record_usage(agent.context, "", "", LogPosition(), [usage._replace(cost=Decimal(-1))])


def test_hook_imports_backlog_incrementally_newest_first(agent, log, monkeypatch):
    monkeypatch.setattr(maintenance, "_USAGE_LOG_TIMEOUT_SECONDS", 1e-9)
    monkeypatch.setattr(tailer, "BATCH_BYTES", 2000)
    log.append_text("".join(log.make_line() for _ in range(100)))
    agent.advance_clock(DAY)
    log.write_line(7)
    agent.ledger.prompt("s1", "hello")
    assert [record["amount"]["value"] for record in agent.list_payments()] == ["7"]
    agent.ledger.prompt("s1", "again")
    assert 1 < len(agent.list_payments()) < 30
    assert len(log.import_amounts()) == 101


def test_concurrent_reports_import_each_line_once(agent, log):
    log.append_text("".join(log.make_line() for _ in range(3000)))
    reports = [subprocess.Popen(["query-log.sh", "--summary", "daily"], stdout=subprocess.PIPE) for _ in range(3)]
    assert [json.loads(report.communicate()[0])["totals"] for report in reports] == [{"USDC": "3"}] * 3
    run_cli("verify")


def test_setting_disables_import(agent, log):
    set_setting(agent.context, "clawrouter_log", False)
    log.write_line()
    assert log.import_amounts() == []
