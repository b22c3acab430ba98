import json

import pytest

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import get_payment_details
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.errors import LedgerError
from tests.support.accounting import count_entries, load_payment, log_dated_payment
from tests.support.cli import invoke_cli


def summarize_by(group, *flags):
    rows = json.loads(invoke_cli("spend", "summary", "--by", group, "--json", *flags).stdout)
    return {
        name: row["totals"]["USD"]
        for name, row in (rows["periods"].items() if "periods" in rows else ((row["name"], row) for row in rows))
    }


def test_edit_appends_an_amendment_that_moves_totals_and_groups(store):
    payment_id = log_dated_payment("499.90 USD", "2026-03-02")
    invoke_cli("spend", "add", "1", "USD", "--service", "Beta", "--tag", "subproject=alpha", "--date", "2026-03-05")
    flags = (
        "--amount",
        "49.99 USD",
        "--date",
        "2026-04-01",
        "--payee",
        "Acme GmbH",
        "--tag",
        "project=alpha",
        "--note",
        "Invoice 7",
    )
    assert "49.99 USD" in invoke_cli("spend", "edit", payment_id, *flags, "--reason", "Typo").stdout
    assert summarize_by("month") == {"2026-03": "1", "2026-04": "49.99"}
    assert summarize_by("payee") == {"Acme GmbH": "49.99", "Beta": "1"}
    assert summarize_by("tag:project") == {"alpha": "49.99", "unknown": "1"}
    assert (
        summarize_by("service", "--tag", "project=alpha")
        == summarize_by("service", "--tag", "project")
        == {"Acme": "49.99"}
    )
    assert summarize_by("agent", "--search", "49.990") == {"unknown": "49.99"}
    invoke_cli("spend", "edit", payment_id, "--tag", "project=", "--reason", "Wrong project")
    assert (summarize_by("tag:project"), load_payment(payment_id)["memo"]) == ({"unknown": "50.99"}, "Invoice 7")
    with LedgerContext() as context:
        assert [entry["note"] for entry in get_payment_details(context, payment_id)["amendments"]] == [
            "Typo",
            "Wrong project",
        ]
        assert verify_ledger(context).problems == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--amount", "5 USD"], "changes nothing"),
        (["--amount", "5"], "with its currency"),
        (["--amount", "5 dollars"], "not a currency code"),
        (["--amount", "5 EUROS"], "not a currency code"),
        (["--amount", "12.345 JPY"], "no decimals"),
        (["--date", "2972-03-01"], "Check the year"),
        (["--tag", "a b=c"], "needs a key"),
        (["--note", "x", "--reason", " "], "needs a reason"),
    ],
)
def test_invalid_edit_reports_its_cause_and_appends_nothing(flags, cause):
    payment_id, entry_count = log_dated_payment("5 USD"), count_entries()
    with pytest.raises(LedgerError, match=cause):
        invoke_cli("spend", "edit", payment_id, "--reason", "Test", *flags)
    assert count_entries() == entry_count


def test_manual_entry_takes_the_tags_of_its_environment(monkeypatch):
    monkeypatch.setenv("OWL_TAGS", "run=7, project=alpha")
    invoke_cli("spend", "add", "1", "USD", "--service", "Acme", "--tag", "project=beta")
    assert (summarize_by("tag:run"), summarize_by("tag:project")) == ({"7": "1"}, {"beta": "1"})


def test_closed_month_refuses_edits_into_and_out_of_it(tmp_path):
    ids = [log_dated_payment("5 USD", day) for day in ("2026-03-02", "2026-04-02")]
    invoke_cli("close", "2026-03", "-o", tmp_path / "march.zip")
    for payment_id, day in zip(ids, ("2026-04-02", "2026-03-02"), strict=True):
        with pytest.raises(LedgerError, match="2026-03 is closed"):
            invoke_cli("spend", "edit", payment_id, "--date", day, "--reason", "Test")
