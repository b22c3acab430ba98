"""Statements in subunits, and with a currency's name."""

import pytest

from owl_ledger.model.errors import InvalidInputError
from tests.support.accounting import run_reconcile


def reconcile_row(tmp_path, label, row):
    path = tmp_path / "statement.csv"
    path.write_text(f"date,description,{label},currency\n2026-03-14,Acme,{row}\n")
    return run_reconcile(path, "--column", f"amount={label}")["only_in_statement"]


@pytest.mark.parametrize(
    ("label", "row", "expected"),
    [
        ("amount", "-1500,sats", ("0.000015", "BTC")),
        ("amount", "-1500,GBp", ("15", "GBP")),
        ("amount", "-1500,gbp", ("1500", "GBP")),
        ("amount", "-15,Euro", ("15", "EUR")),
        ("amount_cents", "-1250,USD", ("12.5", "USD")),
        ("amountCents", "-1250,USD", ("12.5", "USD")),
        ("Amount (minor units)", "-1250,JPY", ("1250", "JPY")),
        ("Amount (dollars and cents)", "-12.50,USD", ("12.5", "USD")),
        ("Pounds/pence", "-12.50,GBP", ("12.5", "GBP")),
        ("Euro cents", "-1250,EUR", ("12.5", "EUR")),
        ("Amount (sats)", "-1500,BTC", ("0.000015", "BTC")),
        ("amountMsat", "-1500000,BTC", ("0.000015", "BTC")),
        ("Percents paid", "-1250,USD", ("1250", "USD")),
    ],
)
def test_amount_is_converted_to_major_units(tmp_path, label, row, expected):
    assert [(row["amount"], row["currency"]) for row in reconcile_row(tmp_path, label, row)] == [expected]


@pytest.mark.parametrize(
    ("label", "row", "cause"),
    [
        ("amount", "-15,Pesos", "not a currency code"),
        ("amount_minor", "-15,USDC", "not known for USDC"),
        ("amount_sats", "-15,USD", "not a unit of USD"),
    ],
)
def test_unknown_unit_is_refused(tmp_path, label, row, cause):
    with pytest.raises(InvalidInputError, match=f"Line 2.*{cause}"):
        reconcile_row(tmp_path, label, row)
