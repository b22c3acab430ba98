import json
from datetime import date
from decimal import Decimal

import pytest
from currency_converter import CurrencyConverter

from owl_ledger.model.errors import UsageError
from owl_ledger.reports.conversion import RateTable
from tests.support.accounting import log_dated_payment
from tests.support.cli import invoke_cli


def load_converted(currency):
    return json.loads(invoke_cli("spend", "summary", "--in", currency, "--json").stdout)["converted"]


def test_ecb_rates_agree_with_the_converter_library():
    converter = CurrencyConverter(
        decimal=True, fallback_on_missing_rate=True, fallback_on_missing_rate_method="last_known"
    )
    for currency, target in (("EUR", "USD"), ("JPY", "USD"), ("USD", "EUR"), ("GBP", "CHF")):
        for day, rate_date in (
            ("2026-03-13", "2026-03-13"),
            ("2026-03-15", "2026-03-13"),
            ("2015-01-01", "2014-12-31"),
        ):
            rate = RateTable(target).find_rate(currency, day)
            expected = converter.convert(1, currency, target, date.fromisoformat(day))
            assert (rate.value, rate.rate_date) == (pytest.approx(expected, rel=Decimal("1e-9")), rate_date)


@pytest.mark.parametrize(
    ("currency", "day"),
    [("BTC", "2026-03-13"), ("RUB", "2026-03-13"), ("EUR", "1995-01-01"), ("EUR", "2090-01-01"), ("EUR", "")],
)
def test_missing_or_stale_rate_is_not_estimated(currency, day):
    assert RateTable("USD").find_rate(currency, day) is None


def test_total_lists_what_has_no_rate_until_the_owner_sets_one(store):
    for money, day in (("10 USD", "01"), ("0.001 USDC", "01"), ("1 BTC", "02"), ("2 BTC", "20")):
        log_dated_payment(money, f"2026-03-{day}")
    log_dated_payment("99 USD", "2026-03-01", status="unknown")
    converted = load_converted("usd")
    assert (converted["total"], converted["unconverted"]) == ("10.001", {"BTC": "3"})
    invoke_cli("rate", "set", "BTC", "100", "USDC", "--date", "2026-03-10")
    converted = load_converted("USD")
    assert (converted["total"], converted["unconverted"]) == ("210", {"BTC": "1"})
    assert (
        "1 BTC = 100 USD (owner + dollar stablecoin at 1, 2026-03-10)"
        in invoke_cli("spend", "summary", "--in", "USD").stdout
    )
    invoke_cli("rate", "set", "BTC", "50", "USD")
    assert load_converted("USD")["total"] == "260"
    (group,) = json.loads(invoke_cli("spend", "summary", "--by", "service", "--in", "USD", "--json").stdout)
    assert group["converted"]["total"] == "260"
    assert load_converted("EUR")["unconverted"] == {}
    invoke_cli("rate", "remove", "BTC", "--date", "2026-03-10")
    assert load_converted("USD")["total"] == "160"


def test_owner_rate_takes_precedence_in_both_directions():
    rates = [{"currency": "EUR", "quote": "USD", "rate": "2", "date": "", "set_on": "2026-03-01"}]
    assert RateTable("USD", rates).find_rate("EUR", "2026-03-13").value == 2
    assert RateTable("EUR", rates).find_rate("USDC", "2026-03-13").value == Decimal("0.5")


def test_unknown_target_currency_is_refused():
    with pytest.raises(UsageError, match="not a known currency"):
        load_converted("dollars")
