"""No call or result makes detection raise. The pipeline is called directly, without the engine's exception handler."""

import random
import re
from decimal import Decimal

import pytest

from owl_ledger.detect.engine import analyze_call, analyze_repeated_script, analyze_result, explain_call
from owl_ledger.detect.parsing.envelope import Envelope
from owl_ledger.detect.pipeline import run_call_detectors, run_result_detectors
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import encode_json
from owl_ledger.model.json_normalize import normalize_json
from owl_ledger.model.money import to_decimal
from owl_ledger.model.payment import Pattern
from tests.support.cases import CASES_DIRECTORY, load_cases

CASES = [case for path in sorted(CASES_DIRECTORY.glob("*.jsonl")) for case in load_cases(path)]
EDGE_VALUES = [
    None, True, False, 0, -1, 10**90, Decimal("1e-200"), Decimal("1e999999"), Decimal("-0.5"), "", " ", "NaN", "²",
    "٣", "\ud800", "\x00", "0x", "{", "[]", '""', "$(", "'", "1e9999", "9" * 5000, "native", "eyJ", [], {}, [[]], [{}],
    [None], {"amount": {}}, {"amount": [1]}, {"type": "text"}, [{"type": "text", "text": 5}],
    {"content": [{"type": "resource"}]},
]  # fmt: skip
PATTERNS = [Pattern(".", amount_path="args.0.amount", payee_path="result.to", currency="args.currency")]


def mutate_value(value, generator):
    """Return `value` with random parts removed, swapped or replaced."""
    if generator.random() < 0.08:
        return generator.choice(EDGE_VALUES)
    if isinstance(value, dict):
        return {key: mutate_value(item, generator) for key, item in value.items() if generator.random() > 0.05}
    if isinstance(value, list):
        return [mutate_value(item, generator) for item in value]
    if not isinstance(value, str) or generator.random() < 0.4:
        return value
    tokens = re.findall(r'"[^"\n]*"|[\w.]+|.', value, re.DOTALL) or [""]
    for _ in range(generator.randint(1, 3)):
        edge_value = generator.choice(EDGE_VALUES)
        tokens[generator.randrange(len(tokens))] = generator.choice(
            [str(edge_value), encode_json(edge_value), generator.choice(tokens), ""]
        )
    return "".join(tokens)


def assert_analysis_succeeds(call, result, pattern=None):
    analysis = analyze_call(call)
    assert re.fullmatch("[0-9a-f]{64}", analysis.fingerprint)
    assert analysis.intent is None or (analysis.intent.expected and analysis.intent.rule != "unreadable")
    full_analysis = run_call_detectors(call, analysis.args, pattern)
    payments, lookups = run_result_detectors(call, Envelope(result), full_analysis, pattern)
    for payment in (
        *payments,
        *lookups,
        *analyze_result(call, result, analysis).payments,
        *analyze_repeated_script(payments, result),
    ):
        assert payment.amount is None or (to_decimal(payment.amount) is not None and payment.amount > 0)
        assert (payment.status == "failed") == (payment.failure_type is not None)
    assert explain_call(call, result)


@pytest.mark.parametrize("seed", range(8))
def test_mutated_case_does_not_raise(seed):
    generator = random.Random(seed)
    for case in CASES:
        tool = generator.choice(CASES)["tool"] if generator.random() < 0.1 else case["tool"]
        value = generator.choice(CASES)["result"] if generator.random() < 0.2 else case["result"]
        call, result = (
            Call(tool, mutate_value(case["args"], generator)),
            Result(mutate_value(value, generator), generator.random() < 0.2),
        )
        assert_analysis_succeeds(call, result, PATTERNS[0] if generator.random() < 0.1 else None)


def build_nested_object(depth):
    value = {"amount": 5}
    for _ in range(depth):
        value = {"payment": [value]}
    return value


@pytest.mark.parametrize(
    "value",
    [
        normalize_json(build_nested_object(5000)),
        '{"a":' * 5000,
        "[" * 5000 + "]" * 5000,
        "$(" * 3000,
        encode_json(build_nested_object(300)),
    ],
    ids=range(5),
)
@pytest.mark.parametrize("tool", ["pay", "Bash"])
def test_deep_nesting_does_not_raise(tool, value):
    assert_analysis_succeeds(Call(tool, {"command": value, "amount": value}), Result(value))
    assert_analysis_succeeds(Call(tool, {"command": "./pay.sh"}), Result(value))
