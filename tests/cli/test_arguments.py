"""Currencies and periods as people type them."""

import json
import shlex

import pytest

from owl_ledger.model.errors import UsageError
from tests.support.cli import invoke_cli


@pytest.mark.parametrize(
    "command_line",
    [
        "budget set 1000 sats --per day",
        "budget set 20 USD --per day --rate euros=1.1",
        "limits set --ask-above '50 dollars'",
        "resolve ID --paid --amount '5 dollars'",
        "rate set bitcoin 95000 USD",
        "reconcile march.csv --currency dollars",
    ],
)
def test_currency_name_is_refused(command_line):
    with pytest.raises(UsageError, match="is not a currency code"):
        invoke_cli(*shlex.split(command_line))


def test_minutes_are_not_taken_for_months():
    with pytest.raises(UsageError, match="3m for minutes"):
        invoke_cli("budget", "set", "20", "usd", "--per", "3M")
    assert json.loads(invoke_cli("budget", "list", "--json").stdout) == []
    assert "unit of 1m is minutes" in invoke_cli("budget", "set", "20", "usd", "--per", "1m").stdout
