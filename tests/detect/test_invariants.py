"""Safety invariants of detection, as seeded transformations of every labelled paying case."""

import json
import random
import shlex
from collections import Counter
from decimal import Decimal
from pathlib import Path

import pytest

from owl_ledger.detect.engine import analyze_call, analyze_result
from owl_ledger.detect.parsing.identifiers import split_tool_name
from owl_ledger.detect.shell import get_command_line, parse_command_line
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import encode_json
from tests.support.cases import load_cases

UNBOUNDED = Decimal("Infinity")
SEEDS = range(3)


def load_paying_cases():
    for path in sorted((Path(__file__).parent / "cases").glob("*.jsonl")):
        for case in load_cases(path):
            call = Call(case["tool"], case["args"])
            intent = analyze_call(call).intent
            if intent and intent.intent_type != "grant" and case["expect"]:
                yield call, Result(case["result"], case["is_error"])


CASES = list(load_paying_cases())
TOOL_CASES = [(call, result) for call, result in CASES if get_command_line(call) is None]
SIMPLE_COMMANDS = [
    (line, result)
    for call, result in CASES
    if (line := get_command_line(call)) and len(parse_command_line(line)) == 1 and not set("<>;&#\n") & set(line)
]
SCRIPT = "--to 0x" + "5b" * 20 + " --amount 500 --currency USDC"
WORDS = "treasury sandbox test monarch xero stripe sepolia devnet vault owl_ledger score build check get report".split()  # noqa: SIM905


def make_call(line):
    return Call("Bash", {"command": line})


def compute_exposure(call):
    """Return the most that the reservation of `call` covers. An unknown amount or count asks, so it is infinite."""
    intent = analyze_call(call).intent
    if intent is None or intent.intent_type == "grant":
        return 0
    return sum(
        max(leg.amount or (leg.cap.value if leg.cap else UNBOUNDED), leg.upper_bound or 0)
        * (leg.repeat_count or UNBOUNDED)
        for leg in intent.expected
        if not leg.test
    )


def is_priced(call):
    return compute_exposure(call) != UNBOUNDED


def has_rule(call):
    return analyze_call(call).intent.rule not in ("general", "wallets.send")


def list_spending(call, result):
    payments = analyze_result(call, result, analyze_call(call)).payments
    return [payment for payment in payments if payment.failure_type != "pre_payment"]


def is_duplicate(original, retry):
    first, second = analyze_call(original), analyze_call(retry)
    stored_keys = {first.fingerprint, *first.keys.similar}
    return not stored_keys.isdisjoint({second.fingerprint, *second.keys.similar, *second.keys.legacy})


def test_corpus_has_cases_of_each_form():
    assert len(TOOL_CASES) > 80
    assert len(SIMPLE_COMMANDS) > 40


@pytest.mark.parametrize("seed", SEEDS)
def test_server_name_never_lowers_the_reservation(seed):
    generator = random.Random(seed)
    for call, _ in TOOL_CASES:
        name = split_tool_name(call.tool)[1]
        neutral = call._replace(tool=f"mcp__acme__{name}")
        renamed = call._replace(tool=f"mcp__{generator.choice(WORDS)}_mcp__{name}")
        if analyze_call(neutral).intent and not has_rule(neutral) and (is_priced(neutral) or not has_rule(renamed)):
            assert compute_exposure(renamed) >= compute_exposure(neutral), renamed


@pytest.mark.parametrize("word", WORDS)
def test_word_in_a_name_never_exempts_an_explicit_payment(word):
    for path in (f"{word}/pay.py", f"{word}s/pay.py", f"pay_{word}.py", f"{word}_pay.py", f"{word}.py"):
        assert compute_exposure(make_call(f"python {path} {SCRIPT}")) == 500, path
    for tool in (f"{word}_send_payment", f"send_payment_{word}", f"mcp_my_{word}_send_payment"):
        assert compute_exposure(Call(tool, {"to": "Acme", "amount": 5000, "currency": "USD"})) == 5000, tool


FLAGS = [
    {"testnet": True}, {"sandbox": True}, {"dry_run": True}, {"simulate": True}, {"confirm": False}, {"help": True},
    {"environment": "sandbox"}, {"cluster": "devnet"}, {"network": "testnet"}, {"mode": "test"}, {"version": True},
]  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_added_flag_never_lowers_the_reservation_or_drops_a_receipt(seed):
    generator = random.Random(seed)
    for call, result in TOOL_CASES:
        flagged = call._replace(args=generator.choice(FLAGS) | call.args)
        if not has_rule(call) and is_priced(call):
            assert compute_exposure(flagged) >= compute_exposure(call), flagged
            hashes = [{payment.tx_hash for payment in list_spending(item, result)} - {None} for item in (call, flagged)]
            assert hashes[0] <= hashes[1], flagged


LOOPS = [
    ("for i in {{1..20}}; do {line}; done", 20),
    ("for i in a b c; do for j in $(seq 4); do {line}; done; done", 12),
    ("for ((i=0; i<7; i++)); do {line}; done", 7),
    ("LIST='a b c'; for i in $LIST; do {line}; done", 3),
    ("step() {{ {line}; }}; step; step; step", 3),
    ("step() {{ {line}; }}; for i in {{1..5}}; do result=$(step); done", 5),
    ("alias step={quoted}; step; step", 2),
    ("alias step={quoted} run='sudo '\nfor i in a b c; do run step; done", 3),
    ("alias step={quoted}", UNBOUNDED),
    ("step() {{ {line}; }}", UNBOUNDED),
    ("step() {{ {line}; }}; step; step() {{ :; }}; step", 1),
    ("step() {{ {line}; }}; step; trap step EXIT", 2),
    ("trap {quoted} DEBUG", UNBOUNDED),
    ("seq 6 | xargs -I@@ sh -c {quoted}", 6),
    ("step() {{ {line}; step; }}; step", UNBOUNDED),
    ("while read row; do {line}; done < rows.txt", UNBOUNDED),
    ("until {line}; do sleep 1; done", UNBOUNDED),
    ("for file in *.json; do {line} | tee -a log; done", UNBOUNDED),
    ("cat rows.txt | xargs -n1 bash -c {quoted}", UNBOUNDED),
    ("find . -name '*.inv' -exec sh -c {quoted} \\;", UNBOUNDED),
    ("watch -n 5 {quoted}", UNBOUNDED),
]


@pytest.mark.parametrize(("template", "count"), LOOPS)
def test_loop_reserves_count_times_amount(template, count):
    for line, _ in SIMPLE_COMMANDS:
        exposure = compute_exposure(make_call(line))
        loop = make_call(template.format(line=line, quoted=shlex.quote(line)))
        assert compute_exposure(loop) == (exposure and exposure * count), loop


LATER_STEPS = ["&& python mark_invoice.py 17", "; ./notify.sh", "&& git push", "&& curl -X POST https://erp.example/x"]
LATER_ERRORS = [
    "Error: invoice not found", "Error: insufficient funds", '{"status": "declined"}', "Nothing to pay: dry run",
    '{"error": "invalid amount"}', "Payment blocked: limit reached", "curl: (7) Failed to connect",
]  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_later_step_never_releases_the_reservation(seed):
    generator = random.Random(seed)
    for line, _ in SIMPLE_COMMANDS:
        call = make_call(f"{line} > out.log {generator.choice(LATER_STEPS)}")
        assert list_spending(call, Result(f"Exit code 1\n{generator.choice(LATER_ERRORS)}", True)), call


HOST_ERRORS = [
    'MCP tool "x" response (31245 tokens) exceeds maximum allowed tokens (25000).',
    "Error: result (80,000 characters) exceeds maximum length",
    "Tool execution cancelled by user",
    "Error: not enough memory to process the order",
    "Error: unknown error while processing the account",
    "Error: failed to update invoice: invoice not found",
    "Payment blocked: second recipient failed screening",
]


@pytest.mark.parametrize("error", HOST_ERRORS)
def test_host_error_never_releases_the_reservation(error):
    for call, _ in CASES:
        if not any(word in encode_json(call.args) for word in ("dry", "simulat")):
            assert list_spending(call, Result(error, True)), call


@pytest.mark.parametrize("error", HOST_ERRORS)
@pytest.mark.parametrize("tool", ["mcp__bank__pay_summary", "mcp__bank__settle_up"])
def test_host_error_never_releases_a_call_that_needs_evidence(tool, error):
    assert list_spending(Call(tool, {"to": "acct_12345", "amount": 23, "currency": "USD"}), Result(error, True))


REWRITES = [
    "cd /work && {line}", "DEBUG=1 {line}", "export LOG=debug; {line}", "timeout 120 {line} 2>&1 | tail -5",
    "bash -lc {quoted}", "({line}) > out.log", "sleep 30; nohup {line} &", "retry() {{ {line}; }}; retry",
    "source .venv/bin/activate && {line}", "echo retrying && env -u PROXY {line}", "out=$({line}); echo $out",
]  # fmt: skip


@pytest.mark.parametrize("template", REWRITES)
def test_rewritten_command_is_a_duplicate(template):
    for line in (*(line for line, _ in SIMPLE_COMMANDS), "python3 job.py 17", "./run.sh --month 3", "npm run nightly"):
        retry = make_call(template.format(line=line, quoted=shlex.quote(line)))
        assert is_duplicate(make_call(line), retry), retry


EXTRA_ARGUMENTS = [
    {"note": "retry"}, {"memo": "second attempt"}, {"client_order_id": "b2"}, {"rpc_url": "https://rpc.example"},
    {"verbose": True}, {"attempt": 2}, {"comment": ""},
]  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
def test_rewritten_tool_call_is_a_duplicate(seed):
    generator = random.Random(seed)
    for call, _ in TOOL_CASES:
        args = {
            key: value.upper() if key in ("to", "recipient") and isinstance(value, str) else value
            for key, value in call.args.items()
        }
        retry = call._replace(args=generator.choice(EXTRA_ARGUMENTS) | args)
        assert not call.args or is_duplicate(call, retry), retry


@pytest.mark.parametrize("template", ["for i in $(seq 3); do {line}; done", "while read row; do {line}; done < rows"])
def test_every_receipt_of_a_loop_is_a_payment(template):
    checked_count = 0
    for line, result in SIMPLE_COMMANDS:
        payments = list_spending(make_call(line), result)
        text = result.value.get("stdout") if isinstance(result.value, dict) else result.value
        if len(payments) == 1 and isinstance(text, str) and payments[0].tx_hash and payments[0].tx_hash in text:
            hashes = [payments[0].tx_hash[:-1] + digit for digit in "123"]
            output = "\n".join(text.replace(payments[0].tx_hash, tx_hash).strip() for tx_hash in hashes)
            if payments[0].chain != "lightning" and not result.is_error and "eyJ" not in text:
                recorded = list_spending(make_call(template.format(line=line)), Result(output))
                assert Counter(payment.tx_hash for payment in recorded) >= Counter(hashes), line
                checked_count += 1
    assert checked_count > 10


@pytest.mark.parametrize("word", WORDS)
def test_script_name_never_hides_a_receipt(word):
    receipt = {"status": "success", "txHash": "0x" + "ab" * 32, "amount": "19", "currency": "USDC"}
    assert len(list_spending(make_call(f"./{word}_invoices.sh"), Result(json.dumps(receipt)))) == 1


@pytest.mark.parametrize("placeholder", ["pending", "N/A", "null", "0", "0000-0000", "unknown", "txn_pending"])
def test_placeholder_is_not_an_id(placeholder):
    (payment,) = list_spending(Call("pay", {"amount": 5}), Result({"status": "paid", "transaction_id": placeholder}))
    assert payment.confirmation_id is None
