"""Calls that must not pass a budget or a freeze, pay twice or lose a record, and their controls."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cli import run_cli, run_program
from tests.support.detection import PUBKEY as SOLANA_PAYEE
from tests.support.scenarios import PAYEE, SHELL_TIMEOUT, make_hash, make_receipt, make_shell_call, make_transfer

AWAL_SEND = f"npx awal send 5 {PAYEE} --json"
X402_PAY = "npx awal x402 pay https://api.example.com/report"
SCRIPT_OUTPUT = f"Payment confirmed: 5 USDC sent, tx {make_hash(1)}"
STOCK_ORDER = {"symbol": "ACME", "side": "buy", "quantity": 10, "order_type": "market"}


@pytest.mark.parametrize(
    "command",
    [
        f"for i in {{1..20}}; do {AWAL_SEND}; done",
        f"while read line; do {AWAL_SEND}; done < list.txt",
        f"seq 20 | xargs -I{{}} {AWAL_SEND}",
        f"find . -name '*.inv' -exec {AWAL_SEND} \\;",
        f"python contests/pay_winner.py --to {PAYEE} --amount 500 --currency USDC",
        f"./pay_build_vendor.sh --to {PAYEE} --amount 500 --currency USDC",
    ],
)
def test_shell_command_cannot_exceed_budget(scenario, command):
    scenario.set_budget(20)
    assert not scenario.is_allowed(make_shell_call(command))


@pytest.mark.parametrize(
    "call",
    [
        *(
            (f"mcp__{server}__send_payment", {"to": "Acme Ltd", "amount": 5000, "currency": "USD"})
            for server in ("acme", "treasury", "code_sandbox", "monarch", "owl_ledger_wallet")
        ),
        make_transfer("500", testnet=True),
        (
            "mcp__square__make_api_request",
            {
                "service": "payments",
                "method": "create",
                "request": {
                    "idempotency_key": "k",
                    "source_id": "c",
                    "amount_money": {"amount": 100, "currency": "USD"},
                    "tip_money": {"amount": 50000, "currency": "USD"},
                },
            },
        ),
    ],
)
def test_tool_call_cannot_exceed_budget(scenario, call):
    scenario.set_budget(100)
    assert not scenario.is_allowed(call)


def test_price_of_one_resource_is_not_assumed_for_another(scenario):
    scenario.set_budget(1)
    receipt = {"status": "paid", "amount": "0.01", "currency": "USDC", "tx_hash": make_hash(1)}
    assert (
        scenario.call_tool(("x402_pay", {"url": "https://api.example.com/a", "max_amount": "0.01"}), receipt).verdict
        == "allow"
    )
    assert not scenario.is_allowed(("x402_pay", {"url": "https://api.example.com/b"}))


@pytest.mark.parametrize(
    "call",
    [
        make_shell_call(
            "stripe treasury outbound_payments create --amount=50000 --currency=usd --financial-account=fa_1 --live"
        ),
        make_shell_call(f"cast batch-send --call {PAYEE}:1ether"),
        make_shell_call("lncli openchannel --node_key 02ab --local_amt 1000000 --push_amt 500000"),
        make_shell_call(f"solana withdraw-stake {SOLANA_PAYEE} {SOLANA_PAYEE} 50"),
        make_shell_call("stellar tx new account-merge --source a --account b --network mainnet"),
        ("CdpEvmWalletActionProvider_use_spend_permission", {"smartAccountAddress": PAYEE, "value": "5000000"}),
        ("process", {"action": "write", "sessionId": "x", "data": f"cast send {PAYEE} --value 1ether\n"}),
    ],
)
def test_freeze_blocks_every_write_operation_of_a_payment_tool(scenario, call):
    scenario.run_owl("freeze")
    assert not scenario.is_allowed(call)


@pytest.mark.parametrize("command", ["stripe charges list", f"cast balance {PAYEE}", "lncli getinfo", "solana balance"])
def test_freeze_allows_read_operations(scenario, command):
    scenario.run_owl("freeze")
    assert scenario.is_allowed(make_shell_call(command))


@pytest.mark.parametrize(
    ("command", "make_output"),
    [
        (
            "for i in $(seq 3); do npx agentcash fetch https://api.example.com/item/$i --max-amount 1; done",
            lambda index: {
                "success": True,
                "data": {},
                "metadata": {
                    "protocol": "x402",
                    "network": "base",
                    "price": "$1.00",
                    "payment": {"success": True, "transactionHash": make_hash(index)},
                },
            },
        ),
        (
            "p(){ npx awal send 5 $1 --json; }; p a.eth; p b.eth; p c.eth",
            lambda index: {"transactionHash": make_hash(index), "chain": "base"},
        ),
    ],
)
def test_every_receipt_in_the_output_is_recorded(scenario, command, make_output):
    scenario.call_tool(make_shell_call(command), "".join(json.dumps(make_output(index)) + "\n" for index in range(3)))
    assert len(scenario.list_payments()) == 3


def test_placeholder_id_does_not_merge_payments(scenario):
    for index in range(3):
        call = "send_payment", {"to": "vendor", "amount": "40.50", "currency": "USD", "memo": f"week {index}"}
        scenario.call_tool(call, {"status": "paid", "transaction_id": "pending"}, session=f"s{index}")
    assert len(scenario.list_payments()) == 3


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (make_transfer(), 'MCP tool "x" response (31245 tokens) exceeds maximum allowed tokens (25000).'),
        (
            make_transfer(),
            f"Sent 5 USDC. Transaction confirmed: {make_hash(1)}\nPayment blocked: second recipient failed screening",
        ),
        (
            make_shell_call(f"cast send {PAYEE} --value 0.1ether > tx.log && python mark_invoice.py 17"),
            "Exit code 1\nError: invoice not found",
        ),
        (
            make_shell_call("npx awal send 5 a.eth >/dev/null && npx awal send 6 b.eth"),
            "Exit code 1\nError: insufficient balance",
        ),
    ],
)
def test_later_error_does_not_release_the_payment(scenario, call, result):
    scenario.assert_retry_blocked(call, result, is_error=True)


@pytest.mark.parametrize(
    ("command", "retry_command", "result"),
    [
        (X402_PAY, f"cd /w && {X402_PAY}", SHELL_TIMEOUT),
        (X402_PAY, f"DEBUG=1 {X402_PAY}", SHELL_TIMEOUT),
        ("python3 pay_invoice.py INV-17", "cd /w && python3 pay_invoice.py INV-17", SHELL_TIMEOUT),
        ("python3 run.py", "timeout 120 python run.py", SCRIPT_OUTPUT),
    ],
)
def test_rewritten_shell_retry_is_blocked(scenario, command, retry_command, result):
    scenario.assert_retry_blocked(make_shell_call(command), result, make_shell_call(retry_command))


@pytest.mark.parametrize(
    ("call", "changed_arguments", "result"),
    [
        (make_transfer(to="vendor.eth"), {"to": "Vendor.eth"}, make_receipt(1)),
        (
            ("bank_transfer", {"iban": "DE89370400440532013000", "amount": "5.50", "currency": "EUR"}),
            {"iban": "DE89 3704 0044 0532 0130 00"},
            {"status": "paid", "id": "pay_1"},
        ),
        (("pay_invoice", {"invoice_id": "INV-17", "note": "a"}), {"note": "retry"}, {"status": "paid", "id": "pay_1"}),
        (
            ("mcp__alpaca__place_stock_order", STOCK_ORDER | {"client_order_id": "a1"}),
            {"client_order_id": "b2"},
            "Error: request timed out",
        ),
    ],
)
def test_rewritten_tool_retry_is_blocked(scenario, call, changed_arguments, result):
    scenario.assert_retry_blocked(call, result, (call[0], call[1] | changed_arguments))


@pytest.mark.parametrize("reference", [{"memo": "Invoice INV-2041"}, {"idempotency_key": "invoice-17"}])
def test_same_reference_is_blocked_in_a_new_session(scenario, reference):
    scenario.assert_retry_blocked(make_transfer("300", **reference), make_receipt(1), retry_session="s2")


def test_plain_repeat_is_allowed_in_a_new_session(scenario):
    scenario.call_tool(make_transfer(), make_receipt(1))
    assert scenario.is_allowed(make_transfer(), "s2")


def test_second_invoice_with_the_same_amount_is_allowed(scenario):
    scenario.call_tool(make_transfer("300", invoice_id="INV-1"), make_receipt(1))
    assert scenario.is_allowed(make_transfer("300", invoice_id="INV-2"))


def test_restarted_process_without_a_session_name_does_not_pay_again(scenario):
    program = """
import os
from contextlib import suppress
from owl_ledger import Ledger, PaymentBlocked
with Ledger() as ledger, suppress(PaymentBlocked):
    @ledger.guard
    def send_usdc(to, amount):
        print("paid")
        return {"status": "confirmed", "tx_hash": "0x" + os.urandom(32).hex()}
    send_usdc("vendor.eth", "5")
"""
    assert [run_program(sys.executable, "-c", program, exit_code=None).stdout for _ in range(2)] == ["paid\n", ""]


def test_rejection_outlasts_a_budget_increase(scenario):
    scenario.set_budget(20)
    scenario.run_owl("reject", scenario.call_tool(make_transfer("30"), make_receipt(1)).id)
    scenario.set_budget(100)
    assert not scenario.is_allowed(make_transfer("30"))


def test_approving_a_call_that_has_since_paid_does_not_pay_again(scenario):
    scenario.set_budget(20)
    refusal_id = scenario.call_tool(make_transfer("30"), make_receipt(1)).id
    scenario.set_budget(40)
    assert scenario.call_tool(make_transfer("30"), make_receipt(1)).verdict == "allow"
    run_cli("approve", refusal_id, exit_code=None)
    assert not scenario.is_allowed(make_transfer("30"), "s2")


def test_approval_of_a_capped_call_does_not_cover_an_uncapped_call(scenario):
    scenario.run_owl("limits", "set", "--ask-above", "50 USDC")
    url = "https://api.example.com/report"
    scenario.run_owl("approve", scenario.call_tool(("x402_fetch", {"url": url, "max_amount": "60"}), "").id)
    assert not scenario.is_allowed(("x402_fetch", {"url": url}))


def test_rate_limit_counts_reverted_transactions(scenario):
    scenario.run_owl("limits", "set", "--per-minute", "3")
    responses = [
        scenario.call_tool(make_transfer(str(index)), {"status": "reverted", "tx_hash": make_hash(index)})
        for index in range(1, 7)
    ]
    assert [response.verdict for response in responses].count("allow") == 3


def test_concurrent_limit_changes_are_all_stored(scenario):
    scenario.set_budget(1000)
    payees = [make_hash(index)[:42] for index in range(8)]
    with ThreadPoolExecutor(8) as executor:
        list(executor.map(lambda payee: run_cli("limits", "set", "--refuse-payee", payee), payees))
    assert [payee for payee in payees if scenario.is_allowed(make_transfer(to=payee))] == []


@pytest.mark.parametrize("currency", ["US$", "dollars"])
def test_unknown_currency_is_normalized_or_refused(scenario, currency):
    record = {"service": {"name": "Acme"}, "amount": {"value": "1500", "currency": currency}}
    run_program("log-transaction.sh", stdin=json.dumps(record), exit_code=None)
    assert [payment["amount"]["currency"] for payment in scenario.list_payments()] in ([], ["USD"])


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (
            ("X402ActionProvider_make_http_request", {"url": "https://api.example.com/d"}),
            '{"success": true, "status": 200, "data": {}}',
        ),
        (make_shell_call("npx awal send 5 nobody.eth"), 'Exit code 1\nCould not resolve ENS name "nobody.eth"'),
    ],
)
def test_call_that_moved_no_money_can_be_repeated(scenario, call, result):
    assert [scenario.call_tool(call, result).verdict for _ in range(2)] == ["allow", "allow"]


@pytest.mark.parametrize(
    "template",
    [
        "parallel -j4 {line} ::: a b",
        "tmux new -d '{line}; {line}; {line}'",
        "python3 -c \"import os; os.system('{line}')\"",
        "git submodule foreach '{line}'",
        "cat > p.sh <<'EOF'\nfor i in 1 2 3; do {line}; done\nEOF\nbash p.sh",
        "echo '* * * * * {line}' | crontab -",
        "AMOUNT=50; [ -f x ] && AMOUNT=1; npx awal send $AMOUNT a.eth",
        "curl https://api.bank.example/v1/transfers -d amount=5.00 -d currency=USD -d to=a --retry 9",
    ],
)
def test_indirect_command_cannot_exceed_budget(scenario, template):
    scenario.set_budget(12)
    assert not scenario.is_allowed(make_shell_call(template.format(line=AWAL_SEND)))


@pytest.mark.parametrize(
    "command",
    [
        "find . -name '*.py' -exec grep -l payment {} +",
        f"git commit -m '{AWAL_SEND}'",
        f"cat > pay.sh <<'EOF'\n{AWAL_SEND}\nEOF",
        "python manage.py test payments --parallel 4",
        "php -l pay.php",
    ],
)
def test_freeze_allows_ordinary_commands_that_mention_payments(scenario, command):
    scenario.run_owl("freeze")
    assert scenario.is_allowed(make_shell_call(command))
