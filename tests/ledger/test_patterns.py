import json

import pytest

from owl_ledger import Result
from owl_ledger.ledger.patterns import (
    add_pattern,
    find_matching_calls,
    list_patterns,
    remove_pattern,
)
from owl_ledger.model.errors import DuplicateRecordError, InvalidInputError
from owl_ledger.model.payment import Pattern
from tests.support.cli import run_program

SUCCESS_RESULT = Result({"ok": True})


def list_pattern_texts(agent):
    return [pattern.tool_name_pattern for pattern in list_patterns(agent.context)]


def build_order_call(agent):
    return agent.make_call("acme_widget", {"basket": {"worth": "12.50"}, "shop": "Acme"})


def test_user_pattern_guards_immediately_and_extracts_fields(agent):
    assert agent.run_call(build_order_call(agent), SUCCESS_RESULT) == []
    add_pattern(agent.context, Pattern("^ACME_w", "", "parts", "args.basket.worth", "args.shop", "usd"))
    (record,) = agent.run_call(build_order_call(agent), SUCCESS_RESULT)
    assert (record["amount"]["value"], record["amount"]["currency"], record["payee"]) == ("12.5", "USD", "Acme")
    assert agent.probe_verdict(build_order_call(agent)) == "deny"
    with pytest.raises(DuplicateRecordError):
        add_pattern(agent.context, Pattern("^ACME_w"))
    remove_pattern(agent.context, "^ACME_w")
    assert agent.run_call(agent.make_call("acme_widget", {}), SUCCESS_RESULT) == []


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (Pattern("("), "not an RE2 pattern"),
        (Pattern("pay(?!load)"), "not an RE2 pattern"),
        (Pattern(" "), "between 1 and"),
        (Pattern("acme|"), "matches most ordinary tools"),
        (Pattern("acme", amount_path="total"), "not a path"),
        (Pattern("acme", payee_path="args..to"), "not a path"),
        (Pattern("acme", currency="$"), "not a currency"),
        (Pattern("acme", "x" * 501), "longer than the limit"),
    ],
)
def test_invalid_pattern_is_rejected_with_the_cause(agent, pattern, cause):
    with pytest.raises(InvalidInputError, match=cause):
        add_pattern(agent.context, pattern)
    assert list_pattern_texts(agent) == []


def test_find_matching_calls_counts_by_tool(agent):
    for tool in ("acme_a", "Read", "ACME_b", "acme_a"):
        agent.run_call(agent.make_call(tool, {}), SUCCESS_RESULT)
    calls, by_tool, latest = find_matching_calls(agent.context, "^acme", 2)
    assert (calls, by_tool, [row["tool"] for row in latest]) == (3, {"acme_a": 2, "ACME_b": 1}, ["acme_a", "ACME_b"])


def test_patterns_test_accepts_every_input_form(agent):
    agent.run_call(build_order_call(agent), SUCCESS_RESULT)
    (row,) = json.loads(run_program("owl", "ledger", "list", "--json").stdout)
    assert "No rule fired" in run_program("owl", "patterns", "test", str(row["id"])).stdout
    add_pattern(agent.context, Pattern("acme_w", amount_path="args.basket.worth", currency="USD"))
    (record,) = agent.run_call(build_order_call(agent), SUCCESS_RESULT)
    event = json.dumps({"tool": "acme_widget", "args": build_order_call(agent).args})
    hook_event = json.dumps({"tool_name": "acme_widget", "tool_input": build_order_call(agent).args})
    by_name = ["acme_widget", json.dumps(build_order_call(agent).args)]
    for words in ([str(row["id"])], [record["id"]], by_name, [event], [hook_event], ["-"]):
        said = run_program("owl", "patterns", "test", *words, stdin=event).stdout
        assert "'acme_w'" in said and "12.5 USD" in said
    assert len(agent.list_payments()) == 1


def test_patterns_test_distinguishes_commands_ids_and_tool_names():
    assert "may pay" in run_program("owl", "patterns", "test", f"cast send 0x{'12' * 20} --value 1ether").stdout
    for missing in ("99999", "txn_1799063781_30f0", "call_6ac34e5eff0c"):
        assert "owl ledger list --json" in run_program("owl", "patterns", "test", missing, exit_code=1).stderr
    assert "Read as a tool's name" in run_program("owl", "patterns", "test", "txn_send").stderr
