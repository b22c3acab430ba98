"""`owl policy export`, `apply` and `test`."""

import json
import re

import pytest

from owl_ledger import Call, ExpectedPayment, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.policy_apply import apply_policy, export_policy
from owl_ledger.ledger.policy_replay import replay_history
from owl_ledger.ledger.queries import get_entry_count
from owl_ledger.ledger.review import approve_call
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.timestamps import HOUR
from tests.support.agent import FakeClock
from tests.support.builders import log_manual_payment, make_address, make_transfer_call, record_payment
from tests.support.cli import run_cli
from tests.support.dashboard import populate_edge_cases

POLICY = """\
currencies = ["ACMECOIN"]

[settings]
timezone = "Asia/Tokyo"
repeat_tools = ["quote_*"]

[limits]
ask_above = ["50 USD"]
refused_payees = [
  "*.example.net",  # A comment with a ] in it.
  "Mallory",
]
per_minute = 30

[[budget]]
limit = "20 USD"
per = "24h"
rates = { EUR = 1.1, ACMECOIN = "0.5" }
assume = 0.10

[[budget]]
limit = "5 USDC"
per = "day"
agent = "Buyer-1"
swaps = false

[[pattern]]
tool_name_pattern = 'book_\\w+'
amount_path = "args.price"
currency = "USD"
"""


@pytest.fixture
def clock():
    return FakeClock("2026-03-10T22:00:00")


@pytest.fixture
def ledger(clock):
    with LedgerClient(clock=clock) as ledger:
        yield ledger


@pytest.fixture
def context(ledger):
    return ledger.context


def test_apply_is_one_entry_that_binds_and_round_trips(store, ledger, context):
    entry_count = get_entry_count(context)
    changes = apply_policy(context, POLICY, dry_run=True)
    assert '+ limits.refused_payees: "Mallory"' in changes and get_entry_count(context) == entry_count
    assert (apply_policy(context, POLICY), get_entry_count(context)) == (changes, entry_count + 1)
    assert (apply_policy(context, export_policy(context)), get_entry_count(context)) == ([], entry_count + 1)
    assert str(context.load_settings().zone) == "Asia/Tokyo"
    calls = (make_transfer_call("21"), make_transfer_call("6", agent="buyer-1"), Call("book_room", {"price": 25}))
    for call in calls:
        assert "would exceed the budget" in ledger.before(call).reason, call
    assert {change[0] for change in apply_policy(context, "[limits]")} == {"-"}
    assert (ledger.before(calls[0]).verdict, str(context.load_settings().zone)) == ("allow", "Asia/Tokyo")


def test_recurring_approval_moves_to_another_ledger(ledger, context, clock, tmp_path):
    call = make_transfer_call()
    approve_call(context, record_payment(ledger, call)["id"], every_seconds=HOUR)
    text = export_policy(context)
    assert 'every = "1h"' in text and apply_policy(context, text) == []
    with LedgerClient(tmp_path / "other", clock=clock) as other:
        apply_policy(other.context, text)
        for _ in range(3):
            record_payment(other, call)
            assert other.before(call).verdict == "deny"
            clock.seconds += HOUR
        apply_policy(other.context, "[limits]")
        assert other.before(call).verdict == "deny"


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("per_minute", "per_minit", 13, "Unknown key"),
        ("per_minute = 30", "per_minute = 0", 13, "from 1 to"),
        ("per_minute = 30", "per_minute = true", 13, "an integer"),
        ('"Mallory"', "7", 9, "list of quoted"),
        ("50 USD", "50 dollars", 8, "Unknown currency"),
        ("20 USD", "20 UDS", 16, "Unknown currency UDS"),
        ('"20 USD"', "20", 16, "amount and its currency"),
        ('"20 USD"', '"0 USD"', 15, "more than zero"),
        ("24h", "fortnight", 17, "not a period"),
        ("0.10", "nan", 19, "amount"),
        ('per = "day"\n', "", 21, "needs the key per"),
        ('"5 USDC"\nper = "day"\nagent = "Buyer-1"', '"5 USD"\nper = "24H"', 21, "repeats an earlier budget"),
        ("Asia/Tokyo", "Tokio", 4, "not a time zone"),
        ("timezone", "alert_urls", 4, "Unknown key"),
        ("[[pattern]]", "[pattern]", 27, "double brackets"),
        ("[limits]", "[limit]", 7, "Unknown key"),
        ("book_", "(", 27, "pattern"),
        ("swaps = false", "swaps false", 25, "not valid TOML"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_invalid_file_is_rejected_whole_with_its_line(context, old, new, line, cause, newline):
    entry_count = get_entry_count(context)
    with pytest.raises(InvalidInputError, match=cause) as error:
        apply_policy(context, POLICY.replace(old, new).replace("\n", newline))
    assert re.search(rf"[Ll]ine {line}\b", str(error.value)) and get_entry_count(context) == entry_count


def list_stopped(context, text):
    return [(call["amount"], call["rules"][0]) for call in replay_history(context, text)["stopped"]]


def test_replay_uses_historical_times_and_skips_stopped_payments(store, ledger, context, clock):
    log_manual_payment(context, "4 USDC")
    for amount in ("10", "9", "6", "3"):  # At 23:00, and then after midnight.
        clock.seconds += HOUR
        record_payment(ledger, make_transfer_call(amount))
    entry_count, budget = get_entry_count(context), '[[budget]]\nlimit = "20 USD"\nper = "{}"'
    assert list_stopped(context, budget.format("day")) == []
    assert list_stopped(context, budget.format("24h")) == [("9 USDC", "budget"), ("3 USDC", "budget")]
    in_tokyo = replay_history(context, budget.format("day") + '\n[settings]\ntimezone = "Asia/Tokyo"')
    assert (in_tokyo["calls"], in_tokyo["totals"], in_tokyo["by_cause"]) == (4, {"USDC": "12"}, {"budget": 2})
    assert get_entry_count(context) == entry_count


def test_replay_knows_only_what_the_guard_knew_before_each_call(ledger, context):
    receipt = f"Amount: 70 USDC\nTransaction confirmed\nTransaction hash: 0x{'7e' * 32}"
    record_payment(ledger, Call("Bash", {"command": "./nightly.sh"}, "s1"), Result(receipt))
    declaration = ExpectedPayment(amount="80", currency="USDC", payee=make_address())
    record_payment(ledger, Call("order_prints", {}, "s1", pays=declaration))
    ledger.after(Call("book_room", {"price": 90}, "s1"), Result("Room 4"))
    assert list_stopped(context, POLICY) == [("80 USDC", "budget"), ("90.00 USD", "budget")]


def test_replay_accepts_records_of_any_shape(home, context):
    populate_edge_cases(home)
    report = replay_history(context, POLICY)
    assert 0 < report["stopped_count"] < report["calls"]


def test_commands_name_the_file_and_print_changes(tmp_path):
    path = tmp_path / "policy.toml"
    for content, cause in ((b"", "empty"), (POLICY.encode("utf-16"), "UTF-8"), (b"[limit]", "policy.toml: Line 1")):
        path.write_bytes(content)
        assert cause in run_cli("policy", "apply", path, exit_code=1).stderr
    path.write_bytes(POLICY.encode("utf-8-sig"))
    assert json.loads(run_cli("policy", "apply", path, "--json").stdout)["applied"]
    exported = run_cli("policy", "export").stdout
    assert run_cli("policy", "apply", "-", stdin=exported).stdout == "The policy already matches.\n"
    assert "stopped 0 of 0" in run_cli("policy", "test", path).stdout
