"""The labelled calls: with rules, without them, and on tools that have none."""

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.rules import loader
from owl_ledger.model.call import Call
from tests.support.cases import CASES_DIRECTORY, check_case, count_passed_checks, load_cases
from tests.support.requirements import require_shared_directory

CASES_WITH_RULES = load_cases(CASES_DIRECTORY / "protocols.jsonl") + load_cases(CASES_DIRECTORY / "rails.jsonl")


@pytest.mark.parametrize("case", CASES_WITH_RULES, ids=lambda case: case["id"])
def test_rule_detection_matches_label(case):
    assert [measure for measure, passed in check_case(case) if not passed] == []


@pytest.mark.parametrize("name", ["recorded", "providers"])
def test_shared_calls_match_labels(name):
    cases = load_cases(require_shared_directory() / "cases" / f"{name}.jsonl")
    assert [(case["id"], measure) for case in cases for measure, passed in check_case(case) if not passed] == []


def test_call_labelled_as_visible_before_it_runs_has_an_intent():
    paying = [
        case
        for case in CASES_WITH_RULES
        if case["before"] and any(label["kind"] != "refund" for label in case["expect"])
    ]
    assert [case["id"] for case in paying if analyze_call(Call(case["tool"], case["args"])).intent is None] == []


def compute_pass_rate(counts, measure):
    return counts[measure][0] / counts[measure][1]


def test_heuristics_detect_tools_without_rules():
    counts = count_passed_checks(load_cases(CASES_DIRECTORY / "other-tools.jsonl"))
    assert compute_pass_rate(counts, "found") == compute_pass_rate(counts, "no wrong amount") == 1
    assert compute_pass_rate(counts, "amount exact") > 0.9
    assert compute_pass_rate(counts, "no false alarm") > 0.95


def test_heuristics_detect_apis_without_rules():
    counts = count_passed_checks(load_cases(CASES_DIRECTORY / "other-apis.jsonl"))
    assert {compute_pass_rate(counts, measure) for measure in ("found", "no wrong amount", "no false alarm")} == {1}


def test_tools_that_were_held_out_earlier_are_detected():
    counts = count_passed_checks(load_cases(CASES_DIRECTORY / "more-tools.jsonl"))
    assert compute_pass_rate(counts, "found") == compute_pass_rate(counts, "no wrong amount") == 1
    assert counts["amount exact"][0] >= 106
    assert compute_pass_rate(counts, "no false alarm") > 0.97


def test_held_out_score_is_at_least_as_documented():
    counts = count_passed_checks(load_cases(CASES_DIRECTORY / "held-out.jsonl"))
    failure_counts = {measure: total - passed for measure, (passed, total) in counts.items()}
    assert counts["found"][0] >= 20 and counts["amount exact"][0] >= 12
    assert failure_counts["no wrong amount"] <= 2 and failure_counts["no false alarm"] <= 2


def test_heuristics_detect_payments_with_rules_disabled(monkeypatch):
    monkeypatch.setattr(loader, "load_rules", lambda provider: ())
    counts = count_passed_checks(CASES_WITH_RULES)
    assert 0.9 < compute_pass_rate(counts, "found") < 1
    assert compute_pass_rate(counts, "no wrong amount") == 1
