"""The built-in rule files against their examples, and the properties that hold for all of them."""

import re
from pathlib import Path

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.rules.compiler import build_index
from owl_ledger.detect.rules.examples import build_example_call, check_example, find_other_providers, format_findings
from owl_ledger.detect.rules.loader import INDEX_PATH
from owl_ledger.model.call import Call, Result
from tests.support.detection import ADDRESS, expand_placeholders, make_shell_call
from tests.support.rules import PROVIDERS_PAGE, RULE_FILES, format_provider_table

PRIORITIES = {rule_file.provider: rule_file.header.priority for rule_file in RULE_FILES}
RULES = {rule.id: rule for rule_file in RULE_FILES for rule in rule_file.rules}
PAYING = ("pay", "swap", "trade")
for_each_file = pytest.mark.parametrize("rule_file", RULE_FILES, ids=lambda rule_file: rule_file.provider)


def list_examples(rule_file):
    for example in rule_file.examples:
        yield example._replace(
            command=example.command and expand_placeholders(example.command),
            args=expand_placeholders(example.args),
            result=expand_placeholders(example.result),
            finds=tuple(map(expand_placeholders, example.finds)),
        )


def list_paying_examples(rule_file):
    for example in list_examples(rule_file):
        rule = RULES.get(f"{rule_file.provider}.{example.rule}")
        if rule and rule.does in PAYING and example.finds:
            yield rule, example


@for_each_file
def test_examples_pass(rule_file):
    problems = [(example, check_example(rule_file.provider, example)) for example in list_examples(rule_file)]
    assert [f"{example.command or example.tool}: {problem}" for example, problem in problems if problem] == []


@for_each_file
def test_no_example_matches_two_providers_of_one_priority(rule_file):
    others = {
        other
        for example in list_examples(rule_file)
        if example.rule
        for other in find_other_providers(rule_file.provider, example)
    }
    assert [other for other in others if PRIORITIES[other] >= rule_file.header.priority] == []


@for_each_file
def test_every_rule_has_an_example_and_every_file_a_negative_example(rule_file):
    covered = {
        f"{rule_file.provider}.{name}" for name in ("read-only", "unknown", *(e.rule for e in rule_file.examples))
    }
    assert [rule.id for rule in rule_file.rules if rule.id not in covered and not rule.shape] == []
    assert any(not example.finds for example in rule_file.examples)
    assert rule_file.header.category and rule_file.header.source


@for_each_file
def test_paying_example_is_guarded_before_it_runs(rule_file):
    for rule, example in list_paying_examples(rule_file):
        assert analyze_call(build_example_call(example)).intent.rule == rule.id


@for_each_file
def test_paying_request_matches_on_another_base_url(rule_file):
    for rule, example in list_paying_examples(rule_file):
        command = re.sub(r"https://[\w.-]+", "https://gateway.example.com/upstream", example.command or "", count=1)
        is_stripe_transfer = rule.id == "stripe.send"  # Its path is generic, so it needs the SDK's header.
        if command.startswith("curl") and rule.domains and not is_stripe_transfer:
            intent = analyze_call(make_shell_call(command)).intent
            assert (intent and intent.rule) == rule.id, command
            assert not any(payment.test for payment in intent.expected)


@pytest.mark.parametrize(
    ("headers", "amount"),
    [({"User-Agent": "Stripe/v1 PythonBindings/17"}, "5"), ({"Stripe-Version": "1"}, "5"), ({}, "500")],
)
def test_generic_path_has_minor_units_only_for_an_identified_sdk(headers, amount):
    request = {"method": "POST", "url": "https://bank.example.com/v1/payouts", "body": "amount=500&currency=usd"}
    (payment,) = analyze_call(Call("http_request", request | {"headers": headers})).intent.expected
    assert (payment.amount or payment.cap.value) == int(amount)


@pytest.mark.parametrize("host", ["pinstripe.com", "api.stripe.com.example.org", "sandbox.example.org"])
def test_host_that_resembles_a_provider_does_not_match_its_rule(host):
    call = make_shell_call(f"curl https://{host}/v1/transfers -d amount=500 -d currency=usd")
    assert analyze_call(call).intent.rule == "general"


def list_unlisted_calls(rule):
    if rule.command:
        program = re.match(r"\(\?:([\w-]+)", rule.command)[1]
        yield from (
            make_shell_call(f"{program} {words}") for words in ("frobnicate", "frobnicate now --yes", "$ACTION")
        )
    if rule.request:
        yield make_shell_call(f"curl -X POST https://{rule.domains[0]}/v9/frobnicate")
    if rule.tool:
        yield Call(f"mcp__{rule.server.replace('.?', '')}__frobnicate", {})


@pytest.mark.parametrize("rule", [rule for rule in RULES.values() if rule.does == "unknown"], ids=lambda rule: rule.id)
def test_unlisted_operation_is_guarded_and_recorded(rule):
    for call in list_unlisted_calls(rule):
        intent = analyze_call(call).intent
        assert intent and intent.intent_type in ("transfer", "request"), call
        assert [finding.split()[0] for finding in format_findings(call, Result("Done."))] == ["unknown"], call


@pytest.mark.parametrize(
    "command",
    [
        "stripe credit_notes create --invoice in_1 --refund-amount 900",
        "stripe post /v1/climate/orders -d amount=900",
        "stripe payment_intents create --amount 900 --currency usd -d confirm=true -d help=1",
        "curl https://api.stripe.com/v1/payouts -d amount=900 -d currency=usd -d dry_run=true",
        "stripe payouts create --amount 900 --currency usd --description --dry-run",
        f"cast batch-send --call {ADDRESS}:1ether",
        f'cast rpc eth_sendTransaction \'{{"to":"{ADDRESS}"}}\'',
        "lncli wallet publishtx 0200",
        "lncli closeallchannels",
        "stripe payouts create --amount 900 --dry-run --dry-run=false",
        "agent-wallet-cli send --amount 9 --dry-run false",
        "stripe payouts create --amount 900 -h X-Trace:1",
        "lncli batchopenchannel '[]'",
        "solana withdraw-stake stake.json ann 5",
        "solana create-stake-account stake.json 5",
        "spl-token burn account 5",
        "git -c alias.p='!solana transfer ann' p 5",
        "bitcoin-cli submitpackage '[]'",
        "stellar contract invoke --id C1 -- transfer --amount 5",
        "mp prediction-market position buy --size 5",
        "ows sign send-tx --chain solana --tx 01ff",
    ],
)
def test_operation_that_may_pay_is_guarded(command):
    assert analyze_call(make_shell_call(command)).intent.intent_type == "transfer"


@pytest.mark.parametrize(
    "command",
    [
        "stripe payouts create --help",
        "stripe payouts create --amount 900 --json --dry-run",
        "stripe checkout sessions create --mode payment",
        "stripe listen --forward-to localhost:4242",
        "stripe --version",
        f"cast call {ADDRESS} 'balanceOf(address)' {ADDRESS}",
        "cast to-wei 1",
        "cast wallet new",
        "solana config set --url devnet",
        "lncli listchannels",
        "bitcoin-cli -regtest generatetoaddress 101 bcrt1q",
        "kraken --db standard reads.fa",
        "curl localhost:3000/orders -d item=4",
    ],
)
def test_read_only_operation_is_not_guarded(command):
    assert analyze_call(make_shell_call(command)).intent is None


@pytest.mark.parametrize("server", ["stripe", "alpaca", "okx", "bitrefill", "agentcash"])
@pytest.mark.parametrize(
    "name", ["send_usdc", "check_out_and_pay", "cancel_and_refund", "pay_vendor", "wallet_list_pay"]
)
def test_server_name_never_exempts_or_lowers_a_payment(server, name):
    args = {"to": ADDRESS, "amount": 500, "currency": "USD"}
    neutral, renamed = (analyze_call(Call(f"mcp__{origin}__{name}", args)).intent for origin in ("tools", server))
    if neutral:
        (payment,) = renamed.expected
        assert (payment.amount or payment.cap.value, payment.test) == (500, False)


def test_function_that_mentions_a_provider_is_not_its_operation():
    assert analyze_call(Call("mcp__docs__stripe_docs", {"query": "webhooks"})).intent is None


def test_generated_files_are_current():
    assert Path(INDEX_PATH).read_text() == build_index(RULE_FILES), "run: python -m tests.support.rules"
    assert format_provider_table() in PROVIDERS_PAGE.read_text(), "run: python -m tests.support.rules"
