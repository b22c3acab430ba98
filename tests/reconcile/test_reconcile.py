import json
from pathlib import Path

import pytest

from owl_ledger import Call, Ledger, Result
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.errors import InvalidInputError, UsageError
from tests.support.accounting import (
    count_entries,
    format_record_amount,
    has_valid_hash_chain,
    invoke_cli,
    load_payment,
    load_payments,
    log_dated_payment,
    run_reconcile,
)
from tests.support.builders import record_payment

DATA = Path(__file__).parent / "data"
STRIPE_HEADER = "created_utc,currency,gross,fee,reporting_category,source_id\n"
REPORT_LISTS = ("matched", "only_in_ledger", "only_in_statement", "ambiguous")


def count_findings(report):
    return [len(report[name]) for name in REPORT_LISTS]


@pytest.fixture
def statement_writer(tmp_path):
    def write_rows(*rows):
        path = tmp_path / "statement.csv"
        path.write_text("\n".join(["date,description,amount,currency,reference", *rows]))
        return path

    return write_rows


def test_nothing_changes_without_apply_and_apply_only_appends(statement_writer, home):
    unknown = log_dated_payment("12 USD", "2026-03-01", status="unknown")
    mistyped = log_dated_payment("4999 USD", "2026-01-10", confirmation_id="inv-0042")
    absent = log_dated_payment("7 USD", "2026-03-10", status="unknown")
    log_dated_payment("7 USD", "2026-04-20")
    log_dated_payment("7 USDC", "2026-03-10", "Feed", chain="base")
    path = statement_writer(
        "2026-03-02,ACME,-12,USD,", "2026-03-05,ACME,-49.99,USD,inv-0042", "2026-03-14,=New,-3,USD,r1"
    )
    file, entries = (home / "data/transactions.jsonl").read_bytes(), count_entries()

    report = run_reconcile(path)
    assert (count_findings(report), report["out_of_scope"], count_entries()) == ([2, 1, 1, 0], 1, entries)
    assert [item["corrections"] for item in report["matched"]] == [
        {"status": "confirmed"},
        {"amount": "49.99", "currency": "USD"},
    ]

    assert not run_reconcile(path, "--apply")["agrees"]
    assert (load_payment(unknown)["status"], load_payment(absent)["status"]) == ("confirmed", "unknown")
    assert (format_record_amount(load_payment(mistyped)), format_record_amount(load_payments()[-1])) == (
        "49.99 USD",
        "3 USD",
    )
    now, entries = (home / "data/transactions.jsonl").read_bytes(), count_entries()
    assert now.startswith(file)
    assert has_valid_hash_chain(now)
    assert (count_findings(run_reconcile(path, "--apply")), count_entries()) == ([3, 1, 0, 0], entries)
    with LedgerContext() as ledger:
        assert verify_ledger(ledger).problems == []


@pytest.mark.parametrize("path", sorted(DATA.glob("*.csv")), ids=lambda path: path.stem)
def test_every_statement_format_is_consistent_after_apply(path):
    first = run_reconcile(path, "--apply")
    assert len(load_payments()) == len(first["only_in_statement"]) > 0
    second_report = run_reconcile(path)
    assert (second_report["agrees"], count_findings(second_report)) == (True, [len(load_payments()), 0, 0, 0])


def test_income_is_ignored_and_refund_keeps_its_kind():
    report = run_reconcile(DATA / "bank.csv", "--apply")
    assert [item["description"] for item in report["ignored"]] == ["Salary"]
    assert [record.get("kind") for record in load_payments()] == [None, None, "refund"]


def test_debit_sign_is_inferred_from_recorded_payments(statement_writer):
    path = statement_writer("2026-03-02,Acme,12,USD,", "2026-03-03,Beta,8,USD,", "2026-03-04,Transfer,-500,USD,")
    with pytest.raises(InvalidInputError, match="--spent"):
        run_reconcile(path)
    assert count_findings(run_reconcile(path, "--spent", "positive")) == [0, 0, 2, 0]
    log_dated_payment("12 USD", "2026-03-02")
    assert count_findings(run_reconcile(path)) == [1, 0, 1, 0]


def test_ambiguous_rows_are_never_applied(statement_writer):
    ids = [log_dated_payment("5 USD", day, status="unknown") for day in ("2026-03-01", "2026-03-02")]
    report = run_reconcile(statement_writer("2026-03-02,Acme,-5,USD,"), "--apply")
    assert [item["id"] for item in report["ambiguous"][0]["payments"]] == ids
    assert [record["status"] for record in load_payments()] == ["unknown"] * 2


def test_record_from_previous_statement_does_not_match(statement_writer):
    run_reconcile(statement_writer("2026-03-31,Coffee,-5,USD,"), "--apply")
    assert count_findings(run_reconcile(statement_writer("2026-04-01,Coffee,-5,USD,"))) == [0, 0, 1, 0]


def test_card_conversion_keeps_original_amount(statement_writer):
    paid = log_dated_payment("10 EUR", "2026-03-02", confirmation_id="inv-0042")
    assert run_reconcile(statement_writer("2026-03-02,Acme,-10.87,USD,inv-0042"), "--apply")["agrees"]
    assert format_record_amount(load_payment(paid)) == "10 EUR"


def test_a_reverted_token_transfer_is_marked_from_the_export_of_transactions():
    ids = [log_dated_payment("5 USDC", "2026-03-03", chain="base", tx_hash="0x" + pair * 32) for pair in ("B2", "C3")]
    run_reconcile(DATA / "etherscan-coins.csv", "--apply")
    assert [(format_record_amount(load_payment(item)), load_payment(item)["status"]) for item in ids] == [
        ("5 USDC", "confirmed"),
        ("5 USDC", "failed"),
    ]


def test_service_filter_limits_only_expected_payments(statement_writer):
    log_dated_payment("5 USD", "2026-03-02", "Other")
    log_dated_payment("6 USD", "2026-03-02", "Other")
    assert count_findings(run_reconcile(statement_writer("2026-03-02,Other,-5,USD,"), "--service", "acme")) == [
        1,
        0,
        0,
        0,
    ]


def test_invalid_row_aborts_apply(statement_writer):
    with pytest.raises(InvalidInputError, match="Line 3"):
        run_reconcile(statement_writer("2026-03-02,A,-5,USD,", "2026-03-03,B,five,USD,"), "--apply")
    assert load_payments() == []


def test_a_description_is_shown_as_text_and_stored_without_secrets(statement_writer):
    path = statement_writer("2026-03-02,\x1b[2JCard 4242 4242 4242 4242,-5,USD,")
    output = invoke_cli("reconcile", path, "--apply").stdout
    assert "Recorded from the statement" in output
    assert "\\x1b[2J" in output
    assert "4242 4242" not in load_payments()[0]["service"]["name"]


@pytest.mark.parametrize(
    "flags", [[], ["a.csv", "--rpc", "u"], ["a.csv", "--from", "soon"], ["a.csv", "--column", "x=y"]]
)
def test_invalid_flags_raise_usage_error(flags):
    with pytest.raises(UsageError):
        invoke_cli("reconcile", *flags)


def test_row_number_is_not_a_reference(tmp_path):
    log_dated_payment("9 USD", "2026-03-02", idempotency_key="1")
    (tmp_path / "numbered.csv").write_text("ID,date,description,amount,currency\n1,2026-03-02,Other,-5,USD")
    assert count_findings(run_reconcile(tmp_path / "numbered.csv")) == [0, 1, 1, 0]


@pytest.mark.parametrize("more", [{"chain": "stripe"}, {"chain": "base"}, {"tx_hash": "0xaa1"}])
def test_a_payment_in_the_statements_currency_is_not_recorded_again_for_its_chain(statement_writer, more):
    log_dated_payment("12 USD", "2026-03-02", **more)
    assert count_findings(run_reconcile(statement_writer("2026-03-02,Acme,-12,USD,"), "--apply")) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("reference", "matched"), [("pi_abc", 1), ("INV-7", 1), ("RE/2026/77", 1), ("inv-202677", 1), ("1234", 0)]
)
def test_a_reference_is_found_in_the_description_at_any_date(statement_writer, reference, matched):
    log_dated_payment("1200 USD", "2026-01-02", confirmation_id=reference)
    assert (
        count_findings(run_reconcile(statement_writer(f"2026-03-02,ACME {reference.upper()}.,-12,USD,")))[0] == matched
    )


def test_ignored_row_reports_line_number(statement_writer):
    path = statement_writer("2026-03-02,Acme,-12,USD,", "2026-03-03,Salary,900,USD,")
    assert "Ignored 1 row (line 3): money coming in." in invoke_cli("reconcile", path).stdout


@pytest.mark.parametrize(
    ("money", "service", "kind", "expected"),
    [
        ("499.90 USD", "Hetzner", "correction", "49.99 USD"),
        ("50 USDC", "Hetzner", "conversion", "50 USDC"),
        ("45 EUR", "Hetzner", "conversion", "45 EUR"),
        ("49.99 USD", "Server rent", "same_amount", "49.99 USD"),
    ],
)
def test_similar_row_changes_nothing_until_it_is_linked(statement_writer, store, money, service, kind, expected):
    payment_id = log_dated_payment(money, "2026-03-10", service, status="unknown")
    path = statement_writer("2026-03-10,HETZNER ONLINE GMBH,-49.99,USD,")
    entry_count = count_entries()
    assert [group["kind"] for group in run_reconcile(path, "--apply")["ambiguous"]] == [kind]
    assert count_entries() == entry_count
    assert f"--link 2={payment_id}" in invoke_cli("reconcile", path).stdout
    assert run_reconcile(path, "--link", f"2={payment_id}", "--apply")["agrees"]
    (record,) = load_payments()
    assert (format_record_amount(record), record["status"]) == (expected, "confirmed")
    assert record.get("billed_amount") == ({"value": "49.99", "currency": "USD"} if kind == "conversion" else None)
    entry_count = count_entries()
    assert [match["by"] for match in run_reconcile(path, "--apply")["matched"]] == ["link"]
    assert count_entries() == entry_count


def test_row_linked_as_new_is_recorded_once(statement_writer):
    log_dated_payment("5 USD", "2026-03-10")
    path = statement_writer("2026-03-10,ACME,-7,USD,")
    run_reconcile(path, "--link", "2=new", "--apply")
    assert count_findings(run_reconcile(path, "--apply")) == [1, 1, 0, 0]
    for link, cause in (("9=new", "no such row"), ("2=txn_1", "no payment has this id")):
        with pytest.raises(UsageError, match=cause):
            run_reconcile(path, "--link", link)


def test_correction_to_an_uncovered_currency_keeps_the_budget_usage(tmp_path):
    invoke_cli("budget", "set", "100", "USD", "--per", "day")
    with Ledger() as ledger:
        call = Call("create_payment", {"amount": "60", "currency": "USD", "to": "acme"}, "s1")
        record = record_payment(ledger, call, Result({"status": "succeeded", "id": "pi_3AbcDefGhiJkl"}))
    (tmp_path / "stripe.csv").write_text(f"{STRIPE_HEADER}{record['timestamp']},gbp,45.00,0,charge,pi_3AbcDefGhiJkl")
    run_reconcile(tmp_path / "stripe.csv", "--apply")
    assert format_record_amount(load_payment(record["id"])) == "45 GBP"
    assert json.loads(invoke_cli("budget", "list", "--json").stdout)[0]["used"] == "60"


def test_stripe_revenue_fees_payouts_and_issued_refunds(tmp_path):
    ids = {
        name: log_dated_payment("50 USD", "2026-03-02", "Stripe", confirmation_id=name, status="pending")
        for name in ("re_1", "re_2", "po_1")
    }
    rows = (
        "990.00,29.01,charge,ch_1",
        "-50.00,0,refund,re_1",
        "-50.00,0,refund,re_2",
        "50.00,0,refund_failure,re_2",
        "-50.00,0,payout,po_1",
    )
    path = tmp_path / "stripe.csv"
    path.write_text(STRIPE_HEADER + "\n".join(f"2026-03-02 10:00:00,usd,{row}" for row in rows))
    report = run_reconcile(path, "--apply")
    assert (report["agrees"], [fee["amount"] for fee in report["fees"]]) == (True, ["29.01"])
    assert [load_payment(payment_id)["status"] for payment_id in ids.values()] == ["confirmed", "failed", "confirmed"]
    summary = json.loads(invoke_cli("spend", "summary", "--json").stdout)
    assert (summary["totals"], summary["collected"]) == ({"USD": "100"}, {"USD": "990"})


def test_unknown_status_is_a_question_until_a_saved_layout_defines_it(tmp_path):
    path = tmp_path / "bank.csv"
    path.write_text("When,Who,Cost,Status\n2026-03-02,A,-1,Posted\n2026-03-03,B,-2,Odd")
    flags = ("--column", "date=When", "--column", "amount=Cost", "--currency", "USD")
    report = run_reconcile(path, *flags, "--apply")
    assert (report["agrees"], [row["line"] for row in report["questions"]], len(load_payments())) == (False, [3], 1)
    run_reconcile(path, *flags, "--meaning", "odd=failed", "--save-layout", "mybank")
    assert run_reconcile(path, "--layout", "mybank")["agrees"]
    with pytest.raises(UsageError, match="mybank"):
        run_reconcile(path, "--layout", "other")


def test_rows_and_payments_share_the_ledger_time_zone(statement_writer):
    invoke_cli("config", "set", "timezone", "Pacific/Honolulu")
    log_dated_payment("5 USD", "2026-04-01")  # 23:00 on March 31 in Honolulu.
    path = statement_writer("2026-03-31,Acme,-5,USD,", "2026-03-31,Beta,-7,USD,", "2026-04-01T02:00:00Z,Gamma,-9,USD,")
    report = run_reconcile(path, "--days", "0", "--apply")
    assert (report["to"], count_findings(report)) == ("2026-03-31", [1, 0, 2, 0])
    assert [record["timestamp"] for record in load_payments()[1:]] == ["2026-03-31", "2026-04-01T02:00:00.000Z"]
