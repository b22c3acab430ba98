"""The owner's rule files, from draft to guarded call."""

import json

import pytest

from owl_ledger import Call, Ledger, Result
from owl_ledger.ledger.rule_files import load_user_rules
from owl_ledger.store.home import Home
from tests.support.cli import run_cli

RULE = """name = "Acme"
keywords = ["acme"]

[read_only]
server = 'acme'
tool = '{read}_\\w+'

[[rule]]
id = "widget"
tool = 'widget'
amount = ["call.basket.worth in minor"]
currency = ["EUR"]
confirmation = ["result.job"]
outcomes = [["paid", "result.job", ""], ["rejected", "text", '(a+)+b']]

[[example]]
tool = "mcp__acme__widget"
args = { basket = { worth = 1250 } }
result = '{"job": "j-17"}'
finds = ["paid 12.5 EUR j-17"]
"""
CALL = Call("mcp__acme__widget", {"basket": {"worth": 1250}}, "s1")


@pytest.fixture
def rule_path(home):
    (home / "rules").mkdir(parents=True, exist_ok=True)
    return home / "rules" / "acme.toml"


@pytest.fixture
def ledger():
    with Ledger() as ledger:
        yield ledger


def get_amount(records):
    return [(record["status"], record["amount"]["value"], record["amount"]["currency"]) for record in records]


def run_call(ledger, call, result):
    assert ledger.before(call).verdict == "allow"
    return ledger.after(call, Result(result))


def test_file_applies_to_a_running_process_until_it_is_removed(ledger, rule_path):
    assert run_call(ledger, CALL, {"job": "j-16"}) == []
    rule_path.write_text(RULE)
    assert get_amount(run_call(ledger, CALL, {"job": "j-17"})) == [("confirmed", "12.5", "EUR")]
    assert ledger.before(CALL).verdict == "deny"
    assert run_call(ledger, Call("mcp__acme__list_jobs", {}, "s1"), {}) == []
    assert get_amount(run_call(ledger, Call("mcp__acme__gadget", {}, "s1"), {})) == [("unknown", None, None)]
    rule_path.unlink()
    assert run_call(ledger, CALL._replace(args={"basket": {"worth": 1}}), {"job": "j-18"}) == []


def test_patterns_run_without_backtracking(ledger, rule_path):
    rule_path.write_text(RULE)
    assert get_amount(run_call(ledger, CALL, "a" * 5000 + "\ud800")) == [("unknown", "12.5", "EUR")]


def test_invalid_edit_retains_the_last_valid_version(ledger, rule_path):
    rule_path.write_text(RULE)
    assert load_user_rules(Home()).errors == ()
    rule_path.write_text(RULE.replace("call.basket", "cal.basket"))
    assert get_amount(run_call(ledger, CALL, {"job": "j-17"})) == [("confirmed", "12.5", "EUR")]
    assert f"{rule_path}:11: " in run_cli("patterns", "list").stdout
    assert f"{rule_path}:11: " in run_cli("patterns", "check", exit_code=1).stdout


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("call.basket.worth", "call.basket.total", "got ['paid ? EUR j-17']"),
        ('keywords = ["acme"]', 'keywords = ["other"]', "got []"),
        ("widget", "send_usdc", "also matches wallets"),
    ],
)
def test_check_reports_a_failing_or_overlapping_example(tmp_path, old, new, problem):
    (tmp_path / "acme.toml").write_text(RULE.replace(old, new))
    assert problem in run_cli("patterns", "check", str(tmp_path / "acme.toml"), exit_code=1).stdout


@pytest.mark.parametrize(
    "call",
    [
        Call("mcp__shop__makePrints", {"cart": {"totalCents": 1250}, "currency": "eur"}, "s1"),
        Call("Bash", {"command": "printshop reprint 4 --total-cents 1250 --currency EUR"}, "s1"),
        Call(
            "fetch", {"url": "https://api.shop.example/v1/jobs/4711/run", "body": {"cents": 1250, "unit": "EUR"}}, "s1"
        ),
    ],
)
def test_draft_from_a_logged_call_guards_the_next_one(ledger, call):
    run_call(ledger, call, {"job_id": "j-16"})
    (row,) = json.loads(run_cli("ledger", "list", "--json").stdout)
    assert (
        "Logged calls that match, of the last 5000: 1" in run_cli("patterns", "draft", str(row["id"]), "--save").stdout
    )
    run_cli("patterns", "check")
    assert "exists" in run_cli("patterns", "draft", str(row["id"]), "--save", exit_code=1).stderr
    call = call._replace(session="s2")
    assert get_amount(run_call(ledger, call, {"job_id": "j-17"})) == [("confirmed", "12.5", "EUR")]
    assert ledger.before(call).verdict == "deny"


def test_draft_reads_an_mcp_result_without_its_envelope():
    result = {"content": [{"type": "text", "text": '{"bookingRef": "BQ-1177", "billed": {"pence": 4799}}'}]}
    args = '{"totalPence": 4599, "ccy": "GBP"}'
    draft = run_cli("patterns", "draft", "mcp__florist__arrange", args, "--result", json.dumps(result)).stdout
    assert 'finds = ["paid 47.99 GBP BQ-1177"]' in draft


def test_draft_selects_an_amount_in_text_and_lists_unnamed_numbers():
    draft = run_cli("patterns", "draft", "spin_up", '{"hours": 3}', "--result", "You were billed $3.60.").stdout
    assert 'finds = ["paid 3.6 USD"]' in draft
    assert "Numbers: call.hours." in draft


def test_second_tool_of_a_provider_is_saved_to_its_own_file():
    for tool in ("arrange", "wrapGift"):
        saved = run_cli("patterns", "draft", f"mcp__florist__{tool}", '{"price": 3, "currency": "GBP"}', "--save")
    assert "florist-wrap-gift.toml" in saved.stderr
    run_cli("patterns", "check")
