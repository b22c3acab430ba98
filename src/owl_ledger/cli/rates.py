"""`owl rate`: the owner's exchange rates."""

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line, print_table
from owl_ledger.ledger import rates
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import parse_typed_currency


@click.group("rate")
def rate_commands() -> None:
    """Your own exchange rates, for totals with --in. They take precedence over the ECB's."""


@rate_commands.command("set", context_settings={"ignore_unknown_options": True})
@click.argument("currency")
@click.argument("rate")
@click.argument("quote")
@click.option("--date", default="", metavar="DATE", help="The first day of the rate. Without it, every day.")
@click.pass_obj
def set_rate(context: LedgerContext, currency: str, rate: str, quote: str, date: str) -> None:
    """State that one CURRENCY is worth RATE of QUOTE.

    Example: owl rate set BTC 95000 USD --date 2026-03-01
    """
    stated = rates.set_rate(context, parse_typed_currency(currency), rate, parse_typed_currency(quote), date)
    validity = f"from {stated['date']}" if date else "on every day without a dated rate"
    print_line(f"1 {stated['currency']} = {stated['rate']} {stated['quote']} {validity}.")


@rate_commands.command("list")
@add_json_option
@click.pass_obj
def list_rates(context: LedgerContext, as_json: bool) -> None:
    """Show your rates."""
    stated = rates.list_rates(context)
    if as_json:
        print_json(stated)
    elif stated:
        rows = ((rate["currency"], f"{rate['rate']} {rate['quote']}", rate["date"] or "every day") for rate in stated)
        print_table(("CURRENCY", "RATE", "FROM"), rows)
    else:
        print_line("No rates are set.")


@rate_commands.command("remove")
@click.argument("currency")
@click.option("--date", default="", metavar="DATE", help="Only the rate that starts on this day.")
@click.pass_obj
def remove_rates(context: LedgerContext, currency: str, date: str) -> None:
    """Remove a currency's rates."""
    print_line(f"Removed {rates.remove_rates(context, currency, date)}.")
