"""Detection against labelled calls, for the tests and the benchmark."""

from decimal import Decimal
from pathlib import Path

from owl_ledger.detect.engine import analyze_call, analyze_result
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import decode_json

CASES_DIRECTORY = Path(__file__).parents[1] / "detect" / "cases"
_OUTCOMES = {"confirmed": "paid", "unverified": "paid", "pending": "paid", "post_payment": "failed_after"}


def load_cases(path):
    return [decode_json(line) for line in path.read_bytes().splitlines()]


def check_case(case):
    """Yield (measure, passed) for each property of the label."""
    call = Call(case["tool"], case["args"])
    payments = analyze_result(call, Result(case["result"], case["is_error"]), analyze_call(call)).payments
    actual = [payment for payment in payments if payment.failure_type != "pre_payment"]
    expected = [label for label in case["expect"] if label["outcome"] != "failed_before"]
    yield "no false alarm", len(actual) <= len(expected)
    for index, label in enumerate(expected):
        payment = actual[index] if index < len(actual) else None
        yield "found", payment is not None
        if payment is not None:
            yield "amount exact", _has_same_amount(label, payment)
            yield "no wrong amount", payment.amount is None or _has_same_amount(label, payment)
            yield "details right", _has_same_details(label, payment)


def _has_same_amount(label, payment):
    if label["amount"] is None:
        return payment.amount is None
    return payment.amount == Decimal(label["amount"]) and label["currency"] in (None, payment.currency)


def _has_same_details(label, payment):
    outcome = payment.failure_type or payment.status
    references = [text.lower() for text in (payment.tx_hash, payment.confirmation_id) if text]
    return (
        payment.kind == label["kind"]
        and _OUTCOMES.get(outcome, outcome) == _OUTCOMES.get(label["outcome"], label["outcome"])
        and label["chain"] in (None, payment.chain)
        and (label["ref"] is None or label["ref"].lower() in references)
    )


def count_passed_checks(cases):
    """{measure: [passed, total]}"""
    counts = {}
    for case in cases:
        for measure, passed in check_case(case):
            count = counts.setdefault(measure, [0, 0])
            count[0] += passed
            count[1] += 1
    return counts
