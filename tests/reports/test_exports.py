import csv
import io
import json
from datetime import UTC, date
from decimal import Decimal
from importlib.util import find_spec

import pytest
from python_calamine import load_workbook

from owl_ledger.reconcile.model import ParseOptions
from owl_ledger.reconcile.statements.reader import read_statement
from owl_ledger.reports import workbook
from tests.support.accounting import log_dated_payment
from tests.support.cli import invoke_cli
from tests.support.requirements import require_available

HOSTILE_NAMES = ["=1+1", "<r><t>x</t></r>", 'a "b" \\ <c> & d\ne', "half \ud83d 東京", "007"]
MARCH = ("--from", "2026-03-01", "--to", "2026-03-31")


@pytest.fixture(autouse=True)
def month_of_payments():
    invoke_cli("config", "set", "timezone", "Pacific/Honolulu")
    payments = {"499.9 USD": "04-01", "80 EUR": "03-15", "1500 JPY": "03-10", "0.001 USDC": "03-05", "2 1INCH": "03-03"}
    for (money, day), name in zip(payments.items(), HOSTILE_NAMES, strict=True):
        log_dated_payment(money, f"2026-{day}", name)
    log_dated_payment("5 USD", "2026-03-20", kind="refund")
    log_dated_payment("7 USD", "2026-03-21", status="unknown")
    log_dated_payment("? USD", "2026-03-22")
    log_dated_payment("9 USD", "2026-03-01")  # February 28 in Honolulu.


def export_month(format_name, *flags):
    return invoke_cli("spend", "export", "-f", format_name, *MARCH, *flags).stdout_bytes


def test_summary_statement_workbook_and_csv_have_one_total():
    total = Decimal(
        json.loads(invoke_cli("spend", "summary", *MARCH, "--in", "USD", "--json").stdout)["converted"]["total"]
    )
    assert f"<b>{total} USD" in invoke_cli("spend", "statement", "--month", "2026-03", "--in", "USD").stdout
    summary = (
        load_workbook(io.BytesIO(export_month("xlsx", "--in", "USD")))
        .get_sheet_by_name("Summary", load_merged_cells=False)
        .to_python()
    )
    assert [row[:3] for row in summary[1:3]] == [
        ["Spent, converted", float(total), "USD"],
        ["Not converted: no rate", 2, "1INCH"],
    ]
    rows = list(csv.DictReader(io.StringIO(export_month("csv", "--in", "USD").decode())))
    row_total = sum(Decimal(row["converted_amount"] or 0) for row in rows if row["counted_as"] == "spent")
    assert abs(row_total - total) <= Decimal("0.005")
    assert [row["date"] for row in rows] == sorted(row["date"] for row in rows)
    assert [row["amount"] for row in rows if row["kind"] == "refund"] == ["-5"]


def test_workbook_cells_are_typed_and_overflow_into_another_sheet(monkeypatch):
    monkeypatch.setattr(workbook, "MAX_SHEET_ROWS", 5)
    exported = load_workbook(io.BytesIO(export_month("xlsx")))
    rows = [
        row
        for name in ("Payments", "Payments 2")
        for row in exported.get_sheet_by_name(name, load_merged_cells=False).to_python()[1:]
    ]
    assert [(row[0], row[1].strip(), row[3]) for row in rows] == [
        (date(2026, 3, 2), "007", 2),
        (date(2026, 3, 4), "half \\ud83d 東京", 0.001),
        (date(2026, 3, 9), HOSTILE_NAMES[2], 1500),
        (date(2026, 3, 14), "<r><t>x</t></r>", 80),
        (date(2026, 3, 19), "Acme", -5),
        (date(2026, 3, 20), "Acme", 7),
        (date(2026, 3, 21), "Acme", ""),
        (date(2026, 3, 31), "=1+1", 499.9),
    ]


def test_beancount_accepts_the_journal_and_computes_the_net_expenses():
    require_available(find_spec("beancount"), "beancount")
    from beancount import loader

    entries, errors, _ = loader.load_string(export_month("beancount", "--in", "USD").decode())
    assert errors == []
    expenses = {}
    for posting in (posting for entry in entries for posting in getattr(entry, "postings", ())):
        if posting.account.startswith("Expenses"):
            expenses[posting.units.currency] = expenses.get(posting.units.currency, 0) + posting.units.number
    assert expenses == {"USD": Decimal("494.9"), "EUR": 80, "JPY": 1500, "USDC": Decimal("0.001"), "X1INCH": 2}


def test_ofx_round_trips_with_refunds_signed(tmp_path):
    def read_rows(*flags):
        (tmp_path / "march.ofx").write_bytes(export_month("ofx", *flags))
        rows = read_statement(tmp_path / "march.ofx", ParseOptions(zone=UTC), lambda _: False).rows
        return [(row.day.day, row.direction, f"{row.amount} {row.currency}") for row in rows]

    assert read_rows("--currency", "USD") == [(19, "refund", "5.00 USD"), (31, "out", "499.90 USD")]
    assert {money for _, _, money in read_rows()} == {"5.00 USD", "499.90 USD", "80.00 EUR", "1500 JPY", "0.001 USD"}
    assert [(day, money[-3:]) for day, _, money in read_rows("--in", "USD")] == [
        (day, "USD") for day in (4, 9, 14, 19, 31)
    ]
