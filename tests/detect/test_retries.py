"""A retry that changes a payee's spelling, a reference or an invocation is not a new payment."""

import pytest

from tests.support.scenarios import make_hash, make_receipt, make_shell_call, make_transfer

SCRIPT_OUTPUT = f"Payment confirmed: 5 USDC sent, tx {make_hash(1)}"


@pytest.mark.parametrize(
    ("field", "first", "second"),
    [
        ("order_id", "550e8400-e29b-41d4-a716-446655440000", "6fa459ea-ee8a-3ca4-894e-db77e160355e"),
        ("order_id", "order-1767225600123", "order-1767225699871"),
        ("reference", "attempt-1", "attempt-2"),
        ("memo", "INV-70", "INV-70-retry2"),
        ("to", "+1 (415) 555-0100", "+14155550100"),
        ("to", "Acme, Inc.", "ACME Inc"),
    ],
)
def test_retry_with_a_rewritten_field_is_blocked(scenario, field, first, second):
    scenario.assert_retry_blocked(make_transfer(**{field: first}), make_receipt(1), make_transfer(**{field: second}))


@pytest.mark.parametrize("memo", ["Invoices INV-801 and INV-802", "invoices 800, 801 & 802", "INV-801 + INV-802"])
def test_each_invoice_of_a_memo_is_blocked_in_a_new_session(scenario, memo):
    retry = make_transfer("2", memo="Invoice 802")
    scenario.assert_retry_blocked(make_transfer(memo=memo), make_receipt(1), retry, retry_session="s2")
    assert scenario.is_allowed(make_transfer("2", memo="Invoice 803"), "s2")


@pytest.mark.parametrize(
    "fields",
    [
        {"reference": "2027-0042"},
        {"memo": "#2027-0042"},
        {"memo": "PO-2027-0042 invoice"},
        {"memo": "Facture n° 2027-0042"},
        {"memo": "Rechnung Nr. 2027-0042"},
    ],
)
def test_reference_without_an_english_label_is_blocked_in_a_new_session(scenario, fields):
    retry = make_transfer("6", invoice_id="2027-0042")
    scenario.assert_retry_blocked(make_transfer(**fields), make_receipt(1), retry, retry_session="s2")


@pytest.mark.parametrize("fields", [{"invoiceId": 17}, {"memo": "For invoice 17, with thanks", "note": "x" * 400}])
def test_invoice_of_a_record_without_a_reference_is_found_in_its_arguments(scenario, monkeypatch, fields):
    with monkeypatch.context() as patch:  # Format 1 stored no reference.
        patch.setattr("owl_ledger.detect.pipeline.find_business_reference", lambda nodes: None)
        scenario.call_tool(make_transfer(**fields), make_receipt(1))
    assert "reference" not in scenario.list_payments()[0]
    assert not scenario.is_allowed(make_transfer(memo="INV-17"), "s2")
    assert scenario.is_allowed(make_transfer(memo="INV-18"), "s2")


def test_rejection_that_a_filter_prints_does_not_release_the_payment(scenario):
    call = make_shell_call("""npx awal send 5 a.eth | python3 -c 'import sys; sys.exit("invalid address")'""")
    scenario.assert_retry_blocked(call, "Exit code 1\ninvalid address", is_error=True)


@pytest.mark.parametrize(
    "fields", [{"invoice": {"number": "A77"}}, {"invoice_ids": ["A76", "A77"]}, {"vendor_invoice_number": "A77"}]
)
def test_nested_listed_or_qualified_invoice_is_blocked_in_a_new_session(scenario, fields):
    retry = make_transfer("6", invoice_id="A77")
    scenario.assert_retry_blocked(make_transfer(**fields), make_receipt(1), retry, retry_session="s2")


def test_purchase_with_a_new_request_uuid_is_blocked(scenario):
    first, second = (("purchase_item", {"sku": "A1", "request_uuid": uuid}) for uuid in ("u-1", "u-2"))
    scenario.assert_retry_blocked(first, "Error: timeout", second, is_error=True)


@pytest.mark.parametrize(
    ("command", "is_allowed"),
    [
        ("parallel -j2 python pay.py --to {} --amount 5 --currency USDC ::: a b c d e f", False),
        ("cat invoices | parallel 'python pay_invoice.py {}'", False),
        ("parallel python convert.py {} ::: a b", True),
        ("parallel wc -l ::: pay_invoice.py", True),
    ],
)
def test_script_that_parallel_runs_is_checked_against_the_budget(scenario, command, is_allowed):
    scenario.set_budget(20)
    assert scenario.is_allowed(make_shell_call(command)) == is_allowed


def test_retry_with_escapes_in_place_of_quotes_is_blocked(scenario):
    scenario.assert_retry_blocked(
        make_shell_call("python r.py 'a b'"), SCRIPT_OUTPUT, make_shell_call(r"python r.py a\ b")
    )


def test_module_is_identified_by_its_last_name(scenario):
    scenario.call_tool(make_shell_call("python -m jobs.settle 7"), SCRIPT_OUTPUT)
    assert not scenario.is_allowed(make_shell_call("python jobs/settle.py 7"))
    assert scenario.is_allowed(make_shell_call("python -m jobs.report 7"))


def test_retry_with_empty_standard_input_is_blocked(scenario):
    retry = make_shell_call("python job.py 3 </dev/null")
    scenario.assert_retry_blocked(make_shell_call("python job.py 3"), SCRIPT_OUTPUT, retry)
