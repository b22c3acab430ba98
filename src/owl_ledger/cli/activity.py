"""`owl ledger`: every tool call, with OWL's flags and output."""

from itertools import chain

import click

from owl_ledger.cli.output import add_json_option, print_bytes, print_json, print_line
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.queries import get_activity_stats, iterate_activity, load_time_zone
from owl_ledger.reports.filters import build_activity_query
lazy from owl_ledger.ledger.archival import archive_activity
lazy from owl_ledger.reports.export import encode_json_array, export_activity_csv, export_activity_json

_since_option = click.option("-s", "--since", metavar="DATE", help="From this ISO date or time on.")


def _normalize_limit(limit: int | None) -> int | None:
    return None if limit is None or limit < 0 else limit


@click.group("ledger")
def ledger_group() -> None:
    """Every tool call: list, count, export or clear."""


@ledger_group.command("list")
@click.option("-n", "--limit", default=20, show_default=True, help="How many to show; -1 for all.")
@click.option("-t", "--tool", help="Only this tool.")
@click.option("-w", "--wallet", help="Only this wallet.")
@click.option("-c", "--chain", help="Only this chain.")
@_since_option
@click.option("--status", type=click.Choice(["ok", "error"], case_sensitive=False), help="Only this outcome.")
@add_json_option
@click.pass_obj
def list_calls(context: LedgerContext, /, limit: int, since: str | None, as_json: bool, **filters: str | None) -> None:
    """Show the latest calls, newest first.

    Example: owl ledger list -t mp_token_swap -w main
    """
    query = build_activity_query(since, load_time_zone(context), **filters)
    run_maintenance(context)
    rows = iterate_activity(context, query, limit=_normalize_limit(limit))
    if as_json:
        print_bytes(encode_json_array(rows))
        return
    row = None
    for row in rows:
        status = "ERR" if row["status"] == "error" else " OK"
        print_line("  ".join((row["timestamp"], status, row["tool"], row["wallet"] or "-", row["chain"] or "-")))
    if row is None:
        print_line("No ledger entries found")


@ledger_group.command("stats")
@_since_option
@add_json_option
@click.pass_obj
def show_stats(context: LedgerContext, since: str | None, as_json: bool) -> None:
    """Count calls and errors, by tool and by chain."""
    query = build_activity_query(since, load_time_zone(context))
    run_maintenance(context)
    counts = get_activity_stats(context, query.since)
    if as_json:
        print_json(counts)
        return
    print_line(f"Total: {counts['total']}  Errors: {counts['errors']}")
    for title, names in (("By tool:", counts["by_tool"]), ("By chain:", counts["by_chain"])):
        if names:
            print_line(title)
        for name, count in names.items():
            print_line(f"  {name}: {count}")


@ledger_group.command("export")
@click.option("-f", "--format", "form", type=click.Choice(["json", "csv"], case_sensitive=False))
@click.option("-n", "--limit", type=int, help="Only the newest so many. Without it, all.")
@_since_option
@add_json_option
@click.pass_obj
def export_calls(context: LedgerContext, form: str | None, limit: int | None, since: str | None, as_json: bool) -> None:
    """Print every call as JSON or CSV.

    Example: owl ledger export -f csv -s 2026-03-01
    """
    if form is None and not as_json:
        raise click.ClickException("Choose a format: -f json or -f csv.")
    query = build_activity_query(since, load_time_zone(context))
    run_maintenance(context)
    if form == "csv":
        print_bytes(chain(export_activity_csv(context, query, _normalize_limit(limit)), [b"\n"]))
    else:
        print_bytes(export_activity_json(context, query, _normalize_limit(limit)))


@ledger_group.command("clear")
@click.option("--before", metavar="DATE", help="Only calls before this ISO date or time.")
@click.option("--purge", is_flag=True, help="Keep no archive. For the owner alone.")
@add_json_option
@click.pass_obj
def clear_calls(context: LedgerContext, before: str | None, purge: bool, as_json: bool) -> None:
    """Move calls to an archive file. Payments, and what the guard remembers, stay."""
    result = archive_activity(context, before, purge)
    if as_json:
        print_json(result._asdict())
        return
    print_line(f"Cleared entries before {before}" if before else "Ledger cleared")
    if result.archive:  # On stderr, because programs parse OWL's single line of stdout.
        click.echo(f"{result.calls} calls were moved to {result.archive}", err=True)
