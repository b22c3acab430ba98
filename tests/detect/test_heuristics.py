"""Tools and scripts that have no rule."""

import json

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.rules import loader
from owl_ledger.model.call import Call
from owl_ledger.model.json_codec import decode_json
from tests.support.cases import CASES_DIRECTORY
from tests.support.detection import expand_placeholders, make_shell_call, run_detection, summarize_payments

USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
CORE_PROVIDERS = {"wallets", "solana", "cast", "stripe", "goat", "agentcash", "x402", "moonpay", "solana-agent-kit"}
SCRIPT_PAID = "Amount: 0.5 USDC\nTransaction confirmed"


@pytest.fixture(autouse=True)
def generic_rules_only(monkeypatch):
    """Disable the provider rules that would otherwise take these cases from the heuristics."""
    load_rules = loader.load_rules
    monkeypatch.setattr(loader, "load_rules", lambda name: load_rules(name) if name in CORE_PROVIDERS else ())


def parse_call(text):
    """`$ command`, or `tool {"json": "arguments"}`."""
    if text.startswith("$ "):
        return make_shell_call(text[2:])
    tool, _, args = text.partition(" ")
    return Call(tool, decode_json(expand_placeholders(args or "{}")))


def assert_payments(call, result, expected):
    assert summarize_payments(parse_call(call), result) == [
        expand_placeholders(payment) for payment in expected.split("; ") if payment
    ]


@pytest.mark.parametrize(
    ("call", "result", "expected"),
    [
        (
            'pay_vendor {"vendor": "Acme", "amount": 2500, "currency": "USD"}',
            '{"status": "paid", "id": "p1"}',
            "unverified 2500 USD p1",
        ),
        ('make_payment {"payee": "Ann", "amount": "€1.250,50"}', "Payment successful.", "unverified 1250.5 EUR"),
        (
            'create_payout {"account": "a", "amount_cents": 1999, "currency": "gbp"}',
            '{"id": "po1"}',
            "unverified 19.99 GBP po1",
        ),
        ('payouts_create {"amount": {"value": "10.00", "currency": "EUR"}}', '{"id": "po1"}', "unverified 10 EUR po1"),
        ('tip {"to": "ann", "amount": 21, "unit": "sats"}', "Tipped!", "unverified 0.00000021 BTC"),
        (
            'transfer_to_email {"email": "a@example.com", "amount": 3, "currency": "EUR"}',
            '{"ok": true}',
            "unverified 3 EUR",
        ),
        ('create_ach_transfer {"account_number": "1", "amount": "12.50"}', '{"id": "t1"}', "unverified 12.5 USD t1"),
        (
            'send_transaction {"to": "<address>", "value": "0x2386f26fc10000", "chainId": 137}',
            "<hash>",
            "unverified 0.01 POL polygon <hash>",
        ),
        (
            f'write_contract {{"address": "{USDC}", "functionName": "transfer", "args": ["<address>", "2500000"]}}',
            "<hash>",
            "unverified 2.5 USDC base <hash>",
        ),
        (
            'wallet {"action": "send", "to": "<address>", "amount": "1.5", "token": "DAI"}',
            "{'txHash': '<hash>', 'ok': True}",
            "unverified 1.5 DAI <hash>",
        ),
        (
            'run_action {"tool_slug": "WISE_CREATE_PAYMENT", "arguments": {"amount": 9.5, "currency": "EUR"}}',
            '{"successful": true, "data": {"id": 71}}',
            "unverified 9.5 EUR 71",
        ),
        (
            'withdraw {"coin": "USDT", "amount": "80", "address": "<address>", "network": "BSC"}',
            '{"id": "w1"}',
            "unverified 80 USDT bsc w1",
        ),
        (
            'send_payment {"payment_request": "<invoice>"}',
            '{"status": "complete"}',
            "unverified 0.000025 BTC lightning <payment-hash>",
        ),
        ("$ mcporter call bank.send_money to=ann amount=4.5 currency=EUR", "Sent.", "unverified 4.5 EUR"),
        ("$ wallet-cli send 2.5 SOL <pubkey>", "Signature: <signature>", "unverified 2.5 SOL solana <signature>"),
        (
            "$ gaiad tx bank send me cosmos1qypqxpq9qcrsszg2pvxq6rs0zqg3yyc5lzv7xu 1500000uatom -y",
            "code: 0\ntxhash: <txid>",
            "unverified 1.5 ATOM <txid>",
        ),
        ("$ make pay TO=ann AMOUNT=5.25 CURRENCY=USD", "Payment sent", "unverified 5.25 USD"),
        (
            "$ http POST https://bank.example.com/v1/transfers to=ann amount:=7.5 currency=CHF",
            '{"id": "t1", "state": "pending"}',
            "unverified 7.5 CHF t1",
        ),
        (
            '$ curl localhost:8080/pay -d \'{"to": "ann", "amount": 5, "currency": "USD"}\'',
            '{"ok": true}',
            "unverified 5 USD",
        ),
    ],
)
def test_amount_is_parsed_from_arguments(call, result, expected):
    assert analyze_call(parse_call(call)).intent.intent_type == "transfer"
    assert_payments(call, result, expected)


@pytest.mark.parametrize(
    ("call", "result", "expected"),
    [
        (
            'buy_domain {"name": "example.org"}',
            "Purchased example.org for $12.99. Your balance is $40.00.",
            "unverified 12.99 USD",
        ),
        (
            'pay_bill {"bill_id": "b-100"}',
            "**Amount:** 84.20 EUR\n**Fee:** 0.30 EUR\n**Status:** Paid",
            "unverified 84.2 EUR",
        ),
        (
            'purchase {"sku": "a", "quantity": 3}',
            '{"order_id": "o1", "price": 4.5, "quantity": 3, "currency": "USD"}',
            "unverified ? USD o1",
        ),
        (
            'place_order {"cart": "c"}',
            "Order #A-1042 placed. Subtotal: $20.00, total: $23.10",
            "unverified 23.1 USD A-1042",
        ),
        (
            'transfer {"to": "<address>", "amount": "3"}',
            "Sent 3 USDC on Base Sepolia. Tx: <hash>",
            "unverified 3 USDC base-sepolia <hash>",
        ),
        ('transfer {"to": "<address>", "amount": "3000000"}', "Sent 3.0 USDC. Tx: <hash>", "unverified 3 USDC <hash>"),
        ('create_charge {"amount": 2499, "currency": "usd"}', "Charged $24.99", "unverified 24.99 USD"),
        (
            'mcp__paystack__create_transfer {"recipient": "r", "amount": 500, "currency": "NGN"}',
            '{"data": {"amount": 50000, "id": 91, "status": "success"}}',
            "unverified 500 NGN 91",
        ),
        (
            'x402_fetch {"url": "https://example.com/a"}',
            '{"data": {"price": 99}, "payment": {"amount": "0.01", "asset": "USDC", "txHash": "<hash>"}}',
            "unverified 0.01 USDC <hash>",
        ),
        (
            'paid_request {"url": "https://example.com/a"}',
            "Paid $0.05 via x402 (tx <hash>)\n\nGold costs $2,400",
            "unverified 0.05 USDC <hash>",
        ),
    ],
)
def test_amount_is_parsed_from_result(call, result, expected):
    assert_payments(call, result, expected)


@pytest.mark.parametrize(
    ("call", "result", "expected"),
    [
        (
            'create_charge {"amount": 2499, "currency": "usd"}',
            '{"id": "c1", "amount": 2499, "status": "succeeded"}',
            "unverified ? USD c1",
        ),
        ('create_refund {"order": "o", "amount": 1200, "currency": "usd"}', "Refunded 1200 USD", "unverified ? USD"),
        ('transfer {"to": "<address>", "amount": "2500000", "token": "USDC"}', "<hash>", "unverified ? USDC <hash>"),
        ('transfer {"to": "<address>", "amount": "0.75"}', "<hash>", "unverified ? <hash>"),
        (
            'transfer {"to": "<address>", "amount_wei": "2500000", "token": "USDC"}',
            "<hash>",
            "unverified ? USDC <hash>",
        ),
        (
            'pay_lightning_address {"address": "a@example.com", "amount": 1000}',
            '{"status": "complete"}',
            "unverified ? BTC lightning",
        ),
        (
            'purchase {"item": "a", "max_price": 20, "currency": "USD"}',
            "Done. You may spend up to $20.",
            "unknown ? USD",
        ),
        ('buy_token {"token": "BONK", "amount": 5000}', "<signature>", "swap unverified ? solana <signature>"),
        (
            'place_order {"symbol": "AAPL", "side": "buy", "qty": 10, "limit_price": 190}',
            '{"id": "o1", "status": "accepted"}',
            "swap unverified ? o1",
        ),
        (
            'swap {"input_mint": "SOL", "output_mint": "USDC", "amount": 20, "swapMode": "ExactOut"}',
            "<signature>",
            "swap unverified ? SOL solana <signature>",
        ),
    ],
)
def test_ambiguous_amount_stays_unknown(call, result, expected):
    assert_payments(call, result, expected)


@pytest.mark.parametrize(
    ("result", "outcome"),
    [
        ("Error: insufficient funds", "rejected"),
        ('{"success": false, "message": "Card declined"}', "rejected"),
        ('{"status": "declined"}', "rejected"),
        ("ValueError: amount must be positive", "rejected"),
        ("HTTP error 401", "rejected"),
        ("Error: request timed out", "unknown"),
        ("Error: insufficient response before timeout", "unknown"),
        ("Error: something broke", "unknown"),
        ('{"status": "error"}', "unknown"),
        ("Request failed with status 502: invalid upstream", "unknown"),
        ("Error: exceeded 5 retries", "unknown"),
        ("Payment was not sent", "unknown"),
        ("Error: Book.invoke() got an unexpected keyword argument 'x'", "rejected"),
        ("", "unknown"),
        ("Payment confirmed.\nError: could not send the receipt", "lost"),
        ('{"error": null, "errors": [], "status": "ok"}', "unverified"),
        ("Please confirm this payment by calling again with confirm=true", None),
        ('{"id": "t1", "status": "open", "_links": {"checkout": {"href": "https://example.com"}}}', None),
        ("Duplicate payment blocked — identical payment to ann already executed at noon in this session", None),
    ],
)
def test_result_text_determines_outcome(result, outcome):
    assert_payments('send_money {"to": "ann", "amount": 5}', result, f"{outcome} 5" if outcome else "")


@pytest.mark.parametrize("result", ["Transfer 4711 failed due to risk.hold", "Transfer 4711 was not made"])
def test_id_in_failure_text_is_not_success(result):
    assert_payments('send_money {"to": "ann", "amount": 5}', result, "unknown 5 4711")


def test_host_error_flag_gives_unknown_outcome():
    call = parse_call('send_money {"to": "ann", "amount": 5}')
    assert summarize_payments(call, "it broke", is_error=True) == ["unknown 5"]
    assert [payment.is_unconfirmed_success for payment in run_detection(call, None).payments] == [True]
    assert [payment.is_unconfirmed_success for payment in run_detection(call, None, is_error=True).payments] == [False]


@pytest.mark.parametrize(
    "call",
    [
        'send_invoice {"to": "ann", "amount": 5, "currency": "USD"}',
        'request_payment {"from": "ann", "amount": 5, "currency": "USD"}',
        'create_payment_link {"amount": 5, "currency": "USD"}',
        'estimate_transfer_fee {"to": "<address>", "amount": 5}',
        'add_expense {"vendor": "Acme", "amount": 5, "currency": "USD"}',
        'convert_currency {"amount": 5, "from": "USD", "to": "EUR"}',
        'set_budget {"amount": 5, "currency": "USD"}',
        'send_message {"to": "ann", "text": "Paid 5 USDC"}',
        'transfer_ownership {"to": "<address>"}',
        'swap_columns {"from": "a", "to": "b"}',
        'Task {"prompt": "pay Ann"}',
        'mcp__owl__owl_spend_add {"amount": 5, "currency": "USD", "payee": "ann"}',
        "$ owl spend list",
        "$ query-log.sh --by-service | jq .",
        "$ npm test -- payments",
        "$ go test ./pay/...",
        "$ forge test --match-test transfer",
        "$ python tests/test_pay.py",
        "$ python list_payments.py",
        "$ docker logs payments",
        "$ git log --grep 'send 5 USDC' | head",
        "$ ./pay.sh --help",
        "$ curl https://example.com/payments/1",
    ],
)
def test_non_payment_call_ignores_payment_text(call):
    assert analyze_call(parse_call(call)).intent is None
    assert run_detection(parse_call(call), SCRIPT_PAID).payments == ()


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        (SCRIPT_PAID, "unverified 0.5 USDC"),
        ("[12:00:01] Paid 500 KES to Ann", "unverified 500 KES"),
        ("Payment sent! tx: <hash>", "unverified ? <hash>"),
        ("{ amount: 5n, token: 'USDC', txHash: '<hash>' }", "unverified 5 USDC <hash>"),
        ("Payment(id='p77', amount=4.5, currency='EUR', status='succeeded')", "unverified 4.5 EUR p77"),
        (
            f"Sent 1 USDC: <hash>\nSent 2 USDC: 0x{'ab' * 32}",
            f"unverified 1 USDC <hash>; unverified 2 USDC 0x{'ab' * 32}",
        ),
        (f"Using key 0x{'ab' * 32}\n{SCRIPT_PAID}", "unverified 0.5 USDC"),
        ("Amount: 0.5 USDC\nTransaction not confirmed", ""),
        ("[dry run] would send\nAmount: 0.5 USDC", ""),
        ("Invoice 7: $30.00 paid\nInvoice 8: $12.00 open", ""),
        ("Balance: 12 USDC\nSync complete", ""),
        ("Received 5 USDC. Transaction confirmed", ""),
        ("Sent 1024 bytes to host, transfer complete", ""),
        ("Deployed. Transaction hash: <hash>\nTotal Paid: 0.0004 ETH (21000 gas * avg 2 gwei)", ""),
        ("Total cost: $0.42\nRun completed successfully", ""),
    ],
)
def test_script_output_is_parsed(output, expected):
    assert analyze_call(make_shell_call("python job.py")).intent is None
    assert_payments("$ python job.py", output, expected)


def test_script_with_payment_name_is_detected():
    assert_payments(
        "$ invoices/settle.sh 0xa1 0.5", f"{SCRIPT_PAID}\nTransaction hash: <hash>", "unverified 0.5 USDC <hash>"
    )
    assert_payments("$ ./pay.sh", "Exit code 1\nKeyError: 'receipt not found'", "unknown ?")


def test_each_command_has_separate_outcome():
    first, second = "solana transfer <pubkey> 1", "solana transfer <pubkey> 2"
    refusal = "Exit code 1\nError: insufficient funds"
    assert_payments(f"$ {first} && {second}", refusal, "rejected 1 SOL solana")
    assert_payments(
        f"$ {first}; {second}", "Signature: <signature>", "paid 1 SOL solana <signature>; unknown 2 SOL solana"
    )
    other = "4" * 88
    assert_payments(
        "$ cat payees | xargs -I{} solana transfer {} 1",
        f"Signature: <signature>\nSignature: {other}",
        f"paid 1 SOL solana <signature>; paid 1 SOL solana {other}",
    )


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda value: value,
        lambda value: json.dumps(value),
        lambda value: f"Here you are:\n```json\n{json.dumps(value, indent=2)}\n```",
        lambda value: repr(value),
        lambda value: [{"type": "text", "text": json.dumps(value)}],
        lambda value: {"content": [], "structuredContent": value},
        lambda value: json.dumps({"content": [{"type": "text", "text": json.dumps(value)}]}),
        lambda value: {"result": json.dumps(value)},
        lambda value: "\r\n".join(f"\x1b[32m{key}\x1b[0m: {item}" for key, item in value.items()),
    ],
)
@pytest.mark.parametrize("tool", ["buy", "mcp__shop__buy", "shop__buy", "mcp_my_shop_buy"])
def test_result_envelope_does_not_change_payment(tool, wrapped):
    result = wrapped({"order_id": "o1", "status": "paid", "total": "9.50", "currency": "USD"})
    assert summarize_payments(Call(tool, {"sku": "a"}), result) == ["unverified 9.5 USD o1"]


@pytest.mark.parametrize(
    ("call", "result", "expected"),
    [
        (
            'get_transaction_receipt {"hash": "<hash>"}',
            '{"transactionHash": "<hash>", "status": "0x0"}',
            "earlier rejected ? <hash>",
        ),
        ('get_payment {"id": "p1"}', '{"status": "success", "data": {"id": "p1", "status": "pending"}}', ""),
        ('get_payment {"id": "p1"}', '{"status": "error", "id": "p1"}', ""),
        ("$ curl https://bank.example.com/transfers/t1", '{"id": "t1", "state": "COMPLETED"}', "earlier paid ? t1"),
    ],
)
def test_lookup_reports_final_status(call, result, expected):
    assert_payments(call, result, expected)


def test_lookup_count_is_bounded():
    rows = [{"id": f"p{number}", "status": "paid"} for number in range(500)]
    assert len(run_detection(Call("list_payments", {}), rows).lookups) == 100


@pytest.mark.parametrize("call", ['checkout {"branch": "main"}', 'mcp__db__commit_transaction {"id": 4}'])
def test_payment_keyword_without_payment_arguments_is_ignored(call):
    assert analyze_call(parse_call(call)).intent is None
    assert_payments(call, '{"id": 4, "status": "success"}', "")


def test_unconfirmed_call_is_recorded_only_with_evidence():
    call = 'send_usdc {"to": "<address>", "amount": 5, "confirm": false}'
    assert analyze_call(parse_call(call)).intent is not None
    assert_payments(call, '{"id": "preview_1", "status": "ok"}', "")
    assert_payments(call, "<hash>", "paid 5 USDC <hash>")


def load_case_lines(name):
    return [
        line.split(" ==> ") for line in (CASES_DIRECTORY / name).read_text().splitlines() if not line.startswith("#")
    ]


@pytest.mark.parametrize("parts", load_case_lines("non-payments.txt"), ids=lambda parts: parts[0][:50])
def test_non_payment_case_records_nothing(parts):
    call, result = (*parts, "ok")[:2]
    assert run_detection(parse_call(call), result.replace("⏎", "\n")).payments == ()


@pytest.mark.parametrize("parts", load_case_lines("shapes.txt"), ids=lambda parts: parts[0][:50])
def test_short_form_case_matches_label(parts):
    call, result, expected = parts
    assert_payments(call, result.replace("⏎", "\n"), "" if expected == "nothing" else expected)


def test_allowance_is_classified_as_grant():
    call = parse_call('approve_token {"spender": "<address>", "amount": 5}')
    assert analyze_call(call).intent.intent_type == "grant"
    assert summarize_payments(call, "<hash>") == []


@pytest.mark.parametrize(
    ("extra_fields", "upper_bound"), [({"fee": 15}, 25), ({"tax": "2.00", "shipping": 3}, 15), ({"count": 4}, 40)]
)
def test_added_costs_and_count_raise_upper_bound(extra_fields, upper_bound):
    call = Call("send_payment", {"to": "Acme", "amount": 10, "currency": "USD", **extra_fields})
    assert analyze_call(call).intent.expected[0].upper_bound == upper_bound


@pytest.mark.parametrize(
    "call",
    [
        "$ python pay.py run",
        "$ python pay_invoice.py input",
        "$ ./pay_rent.sh",
        "$ node send_payout.js 3",
        'Task {"to": "Acme", "amount": 10, "currency": "USD"}',
    ],
)
def test_ambiguous_payment_name_is_guarded(call):
    assert analyze_call(parse_call(call)).intent is not None


@pytest.mark.parametrize("call", ["$ trello cards create --limit 5", "$ python manage.py makemigrations payments"])
def test_non_payment_command_is_not_guarded(call):
    assert analyze_call(parse_call(call)).intent is None
