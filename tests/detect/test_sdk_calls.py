"""A provider's request rule, applied to the tool, command or SDK method of the same endpoint."""

import pytest

from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.rules.endpoints import list_endpoints
from owl_ledger.model.call import Call
from tests.support.detection import make_shell_call, summarize_payments

TRANSFER = {"account_id": "account_1", "amount": 5000}
TRANSFER_RESULT = '{"id": "ach_transfer_1", "amount": 5000, "status": "pending_submission"}'
CREATE_TRANSFER = "client.achTransfers.create({ account_id: 'account_1', amount: 5_000, })"


def make_code_call(body):
    return Call("mcp__bank__execute", {"code": f"async function run(client) {{ {body} }}"})


def get_reserved_amount(call):
    (leg,) = analyze_call(call).intent.expected
    return leg.repeat_count and (leg.amount or (leg.cap and leg.cap.value))


@pytest.mark.parametrize(
    "call",
    [
        Call("mcp__increase__create_ach_transfers", TRANSFER),
        Call("createAchTransfer", TRANSFER),
        Call("mcp__increase__ach-transfers-create", {"request": {"createTransfer": TRANSFER}}),
        Call("mcp__increase__invoke_api_endpoint", {"endpoint_name": "create_ach_transfers", "args": TRANSFER}),
        make_code_call(f"return await {CREATE_TRANSFER};"),
        make_shell_call("increase ach-transfers create --account-id account_1 --amount 5000"),
        make_shell_call("""python -c 'print(client.ach_transfers.create(account_id="account_1", amount=5000))'"""),
    ],
)
def test_endpoint_has_one_amount_in_every_interface(call):
    assert get_reserved_amount(call) == 50
    assert summarize_payments(call, TRANSFER_RESULT) == ["pending 50 USD ach_transfer_1"]


@pytest.mark.parametrize(
    "call",
    [
        Call("mcp__increase__list_ach_transfers", {"account_id": "account_1"}),
        Call("mcp__increase__invoke_api_endpoint", {"endpoint_name": "list_ach_transfers", "args": {}}),
        Call("mcp__editor__save_snippet", {"code": f"await {CREATE_TRANSFER}"}),
        make_code_call("return client.achTransfers.list({ account_id: 'account_1' });"),
        make_code_call(f"// {CREATE_TRANSFER}\n"),
        make_shell_call("increase ach-transfers list --account-id account_1"),
    ],
)
def test_other_operation_is_not_guarded(call):
    assert analyze_call(call).intent is None


@pytest.mark.parametrize(
    "body",
    [
        f"for (const row of rows) await {CREATE_TRANSFER};",
        f"const pay = () => {CREATE_TRANSFER}; await pay(); await pay();",
        CREATE_TRANSFER.replace("5_000", "5_000 * count"),
        CREATE_TRANSFER.replace("amount: 5_000", "amount"),
    ],
)
def test_code_that_repeats_or_computes_a_payment_has_no_bound(body):
    assert get_reserved_amount(make_code_call(body)) is None


def test_later_statement_never_releases_the_reservation():
    call = make_code_call(f"await {CREATE_TRANSFER}; await client.accounts.retrieve('account_2');")
    assert summarize_payments(call, "Error: account not found", is_error=True) == ["unknown 50 USD"]


def test_provider_name_alone_never_lowers_an_amount():
    call = Call("mcp__stripe__create_payout", {"amount": 500, "currency": "usd"})
    assert get_reserved_amount(call) == 500
    assert summarize_payments(call, "Paid out $500.00") == ["unverified 500 USD"]
    result = '{"id": "po_1", "amount": 500, "currency": "usd", "status": "pending"}'
    assert summarize_payments(call, result) == ["pending 5 USD po_1"]


def test_collection_is_guarded_and_not_recorded():
    args = {"direction": "debit", "amount": 5000, "currency": "USD", "receiving_account_id": "a"}
    call = Call("mcp__modern_treasury__create_payment_orders", args)
    assert get_reserved_amount(call) == 5000
    assert summarize_payments(call, '{"id": "a-1042", "status": "approved"}') == []


def test_endpoints_are_listed_for_each_alternative():
    pattern = r"POST (/api)?/v\d/(payouts|orders/(?P<id>[^/]+)/pay)|GET /balances"
    assert list_endpoints(pattern) == (("pay", "order pay"), ("payout", "payout"))


def test_other_program_with_the_same_fields_does_not_reserve_minor_units():
    call = make_shell_call("cardctl cards create --type SINGLE_USE --spend-limit 25")
    assert get_reserved_amount(call) is None
    assert summarize_payments(call, '{"token": "a-1042", "spend_limit": 2500}') == ["pending 25 USD a-1042"]
