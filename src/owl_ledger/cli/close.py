"""`owl close`, and the output of `owl verify --bundle`."""

import os
from typing import Final

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line, print_table
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import InvalidInputError, UsageError
from owl_ledger.model.json_codec import JsonObject
lazy from owl_ledger.ledger.month_close import reopen_month
lazy from owl_ledger.ledger.queries import iterate_payments, list_running_calls, load_time_zone
lazy from owl_ledger.model.local_time import get_month_range, to_local_date
lazy from owl_ledger.model.money import format_amount
lazy from owl_ledger.model.query import PaymentQuery
lazy from owl_ledger.model.record import SECONDARY_BUCKETS, get_service_name
lazy from owl_ledger.reports.bundle.verifier import verify_bundle
lazy from owl_ledger.reports.bundle.writer import close_with_bundle
lazy from owl_ledger.reports.conversion import describe_rates
lazy from owl_ledger.reports.formatting import format_record_amount
lazy from owl_ledger.reports.spending import format_amounts

_MAX_PRINTED_ITEMS: Final = 50


@click.command("close")
@click.argument("month")
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="The bundle.  [default: owl-MONTH.zip]")
@click.option("--in", "currency", metavar="CURRENCY", help="Also convert the total to this currency.")
@click.option("--with-prompts", is_flag=True, help="Include the requests and tool arguments behind payments.")
@click.option("--force", is_flag=True, help="Replace an existing file.")
@click.option("--reopen", is_flag=True, help="Unlock the month instead.")
@click.option("--reason", default="", help="Why the month is reopened; stored in the signed entry.")
@add_json_option
@click.pass_obj
def run_close(
    context: LedgerContext,
    /,
    month: str,
    output: str | None,
    currency: str | None,
    with_prompts: bool,
    force: bool,
    reopen: bool,
    reason: str,
    as_json: bool,
) -> None:
    """Lock a month and write its audit bundle.

    A closed month refuses manual entries and edits. A real payment that arrives late is recorded as an adjustment;
    close the month again for a bundle that includes it.

    \b
      owl close 2026-03 --in USD -o march.zip
      owl verify --bundle march.zip --key "$(owl key)"
      owl close 2026-03 --reopen --reason "missing invoice"
    """
    _, next_month = get_month_range(month)
    if reopen:
        if output or currency or with_prompts:
            raise UsageError("--reopen writes no bundle, so it takes only --reason.")
        reopen_month(context, month, reason)
        print_json({"month": month, "closed": False}) if as_json else print_line(f"Reopened {month}.")
        return
    path = output or f"owl-{month}.zip"
    if os.path.lexists(path) and not force:
        raise InvalidInputError(f"{path} exists already: give another name with -o, or --force to replace it.")
    totals = close_with_bundle(context, month, path, currency, include_prompts=with_prompts)
    unresolved = _list_unresolved(context, month)
    if as_json:
        print_json(
            {"month": month, "closed": True, "bundle": os.path.abspath(path), **totals, "unresolved": unresolved}
        )
        return
    print_line(f"Closed {month} and wrote {path}.")
    _print_totals(totals)
    if str(to_local_date(context.get_timestamp(), load_time_zone(context))) < next_month:
        print_line("The month has not ended: each further payment in it is recorded as an adjustment.")
    if unresolved:
        print_line(f"Unresolved: {len(unresolved)}. Decide each with `owl resolve ID`, then close the month again.")
        print_table(("ID", "Date", "Service", "Amount", "Why"), map(dict.values, unresolved[:_MAX_PRINTED_ITEMS]))  # type: ignore[arg-type]


def _list_unresolved(context: LedgerContext, month: str) -> list[JsonObject]:
    query, zone = PaymentQuery(*get_month_range(month)), load_time_zone(context)
    filters = {kind: {"review": kind} for kind in ("unknown", "unverified", "flagged")} | {
        "pending": {"status": "pending"}
    }
    items = [
        (record, record, kind)
        for kind, fields in filters.items()
        for record in iterate_payments(context, query._replace(**fields), oldest_first=True)
    ]
    items += [(call, leg, "running") for call in list_running_calls(context) for leg in call["legs"]]  # type: ignore[misc]
    return [
        {
            "id": entry["id"],
            "date": day,
            "service": get_service_name(payment),
            "amount": format_record_amount(payment),
            "why": kind,
        }
        for entry, payment, kind in items
        if (day := str(to_local_date(entry["timestamp"], zone))).startswith(month)
    ]


def _print_totals(totals: JsonObject) -> None:
    print_line(f"  Payments: {totals['count']}")
    print_line(f"  Spent: {format_amounts(totals['totals']) or 'nothing'}")
    for bucket in filter(totals.get, SECONDARY_BUCKETS):
        print_line(f"  Not in that total, {bucket}: {format_amounts(totals[bucket])}")
    if totals["unknown_amounts"]:
        print_line(f"  Payments of unknown amount: {totals['unknown_amounts']}")
    if converted := totals.get("converted"):
        print_line(f"  Total: {format_amount(converted['total'], converted['currency'])} {converted['currency']}")
        for line in describe_rates(converted):
            print_line(f"    {line}")


def print_verified_bundle(path: str, key: str, as_json: bool) -> None:
    bundle = verify_bundle(path, key)
    limitations = bundle.describe_limitations()
    if as_json:
        header = {"month": bundle.month, "closed_at": bundle.closed_at, "time_zone": bundle.time_zone}
        print_json({"valid": True, **header, "origin": bundle.origin, **bundle.totals, "not_proven": limitations})
        return
    click.secho("The bundle is valid.", fg="green", bold=True)
    print_line(f"  Month: {bundle.month} in {bundle.time_zone}, closed at {bundle.closed_at}")
    _print_totals(bundle.totals)
    print_line("It does not prove:")
    for limitation in limitations:
        print_line(f"  - {limitation}")
