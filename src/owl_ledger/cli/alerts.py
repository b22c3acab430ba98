"""`owl alerts`, and the hidden `owl background` that sends them."""

import sys

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line, print_table
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import LedgerError
lazy from owl_ledger.alerts.destinations import add_destination, list_destinations, remove_destination, send_test_alert
lazy from owl_ledger.alerts.worker import run_worker
lazy from owl_ledger.ledger.maintenance import start_worker_if_due


@click.group("alerts")
def alerts_group() -> None:
    """Be told of blocks, held calls, budgets and each day's spending."""


@alerts_group.command("add")
@click.argument("url", required=False)
@click.pass_obj
def add_address(context: LedgerContext, url: str | None) -> None:
    """Send alerts to an apprise URL.

    Without URL it is read from standard input, which keeps its secret out of your shell's history.

    \b
      owl alerts add ntfys://my-secret-topic
      owl alerts add jsons://example.com/hooks/owl
    """
    if url in (None, "-"):
        url = click.prompt("URL", hide_input=True) if sys.stdin.isatty() else sys.stdin.readline()
    print_line(f"Alerts go to {add_destination(context, url or '')}. Try it with `owl alerts test`.")


@alerts_group.command("list")
@add_json_option
@click.pass_obj
def list_addresses(context: LedgerContext, as_json: bool) -> None:
    """Show each address, without its secret, and what waits for it."""
    rows = list_destinations(context)
    start_worker_if_due(context)
    if as_json:
        print_json(rows)
    elif rows:
        print_table(("ID", "ADDRESS", "WAITING", "LAST SENT", "ERROR"), (list(row.values()) for row in rows))
    else:
        print_line("No alerts are sent. Add an address with `owl alerts add URL`.")


@alerts_group.command("remove")
@click.argument("name", metavar="ID")
@click.pass_obj
def remove_address(context: LedgerContext, name: str) -> None:
    """Stop sending to an address."""
    print_line(f"Removed {remove_destination(context, name)}.")


@alerts_group.command("test")
@click.argument("name", metavar="[ID]", default="")
@click.pass_obj
def send_test_message(context: LedgerContext, name: str) -> None:
    """Send a message now, to one address or to all."""
    errors = send_test_alert(context, name)
    for address, error in errors.items():
        print_line(f"{address}: {f'not sent: {error}' if error else 'sent'}")
    if any(errors.values()):
        raise LedgerError("Not every address took the message.")


@click.command("background", hidden=True)
@click.pass_obj
def run_background_worker(context: LedgerContext) -> None:
    """Send the alerts that are due, and refresh the community's patterns."""
    if context.server_url:
        raise LedgerError("A team's server sends its own alerts. Run this there, without OWL_SERVER.")
    run_worker(context)
