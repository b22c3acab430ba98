"""`owl spend`: list, total, add, edit and export payments."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Final

import click

from owl_ledger.cli.output import add_json_option, print_bytes, print_json, print_line, print_table
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.queries import iterate_jsonl_chunks, iterate_payments, load_time_zone
from owl_ledger.model.errors import LedgerError, UsageError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import format_amount
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import SECONDARY_BUCKETS, STATUSES, get_section, get_service_name
from owl_ledger.reports import spending
from owl_ledger.reports.filters import build_payment_query
from owl_ledger.reports.formatting import format_local_time, format_payee, format_record_amount, format_status
from owl_ledger.store.files import write_atomically
lazy from owl_ledger.ledger import editing
lazy from owl_ledger.ledger.manual_entry import log_payment, parse_typed_money, parse_typed_timestamp
lazy from owl_ledger.reports import export
lazy from owl_ledger.reports.conversion import describe_rates
lazy from owl_ledger.reports.review_queue import load_review_queue
lazy from owl_ledger.reports.statement import render_statement

_DEFAULT_ROW_COUNT: Final = 50
_PERIODS: Final = {"day": "daily", "week": "weekly", "month": "monthly"}
_GROUPS: Final = ("service", "skill", "tool", "agent", "payee")
_EXPORT_FORMATS: Final = ("csv", "json", "jsonl", "xlsx", "beancount", "ofx")
_add_output_option = click.option("-o", "--output", type=click.Path(dir_okay=False), help="Write this file instead.")
_add_conversion_option = click.option(
    "--in", "target_currency", metavar="CURRENCY", help="Also convert to this currency."
)


def _add_filter_options[F: Callable[..., Any]](command: F) -> F:
    for option in (
        click.option("--search", "text", metavar="TEXT", help="Part of a name, request, id or hash; or an amount."),
        click.option("--source", help="auto, manual, or where an import came from."),
        click.option("--tag", metavar="KEY[=VALUE]", help="Only payments with this tag."),
        click.option("--payee", help="Only this payee."),
        click.option("--session", help="Only this session."),
        click.option("--agent", help="Only this agent."),
        click.option("--tool", help="Only this tool."),
        click.option("--currency", help="Only this currency."),
        click.option(
            "--status",
            type=click.Choice(STATUSES, case_sensitive=False),
            metavar="STATUS",
            help=", ".join(STATUSES) + ".",
        ),
        click.option("--skill", help="Part of a skill's name."),
        click.option("--service", help="Part of a service's name or address."),
        click.option("--to", "ends", metavar="DATE", help="Up to and including this ISO date or time."),
        click.option("--from", "starts", metavar="DATE", help="From this ISO date or time, in the ledger's time zone."),
    ):
        command = option(command)
    return command


def _prepare_query(context: LedgerContext, filters: dict[str, Any]) -> PaymentQuery:
    query = build_payment_query(zone=load_time_zone(context), **filters)
    run_maintenance(context)
    return query


def write_output(chunks: Iterable[bytes], path: str | None) -> None:
    if path is None or (os.path.exists(path) and not os.path.isfile(path)):
        with click.open_file(path or "-", "wb") as stream:
            stream.writelines(chunks)
    else:
        try:
            write_atomically(path, chunks)
        except OSError as error:
            raise LedgerError(f"{path} can't be written: {error.strerror}.") from None
        click.echo(f"Wrote {path}", err=True)


@click.group("spend")
def spend() -> None:
    """Payments: list, total, add, edit, review and export."""


@spend.command("list")
@_add_filter_options
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), help=f"The newest so many. A table shows {_DEFAULT_ROW_COUNT}."
)
@add_json_option
@click.pass_obj
def list_payments(context: LedgerContext, /, limit: int | None, as_json: bool, **filters: str | None) -> None:
    """Show each payment once, newest first, with its amendments applied.

    Example: owl spend list --service stripe --from 2026-03-01
    """
    query = _prepare_query(context, filters)
    if as_json:
        print_bytes(export.encode_json_array(iterate_payments(context, query, newest_first=True, limit=limit)))
        return
    records = list(iterate_payments(context, query, newest_first=True, limit=limit or _DEFAULT_ROW_COUNT))
    if not records:
        print_line("No payments found.")
        return
    zone = load_time_zone(context)
    rows = (
        (
            record["id"],
            format_local_time(record.get("timestamp"), zone),
            _truncate_text(format_payee(record), 60),
            format_record_amount(record),
            format_status(record),
            _truncate_text(get_section(record, "context").get("user_request") or "", 40),
        )
        for record in records
    )
    print_table(("ID", "WHEN", "PAYEE", "AMOUNT", "STATUS", "REQUEST"), rows, right=("AMOUNT",))
    totals = spending.summarize_total(context, query)
    click.echo()
    if totals["count"] > len(records):
        print_line(f"The newest {len(records)} of {totals['count']} are shown; -n shows more. Over all of them:")
    _print_totals(totals)


def _truncate_text(text: object, max_length: int) -> str:
    line = " ".join(str(text).split())
    return line if len(line) <= max_length else f"{line[: max_length - 1]}…"


def _format_other_buckets(totals: JsonObject) -> list[tuple[str, str]]:
    sums: list[tuple[str, str]] = [
        (name, spending.format_amounts(totals[name])) for name in SECONDARY_BUCKETS if name in totals
    ]
    return sums + ([("no amount", str(totals["unknown_amounts"]))] if totals["unknown_amounts"] else [])


def _format_converted_total(converted: JsonObject) -> str:
    total = f"{format_amount(converted['total'], converted['currency'])} {converted['currency']}"
    return f"{total} + {spending.format_amounts(converted['unconverted'])}" if converted["unconverted"] else total


def _print_totals(totals: JsonObject) -> None:
    for name, text in (
        ("spent", spending.format_amounts(totals["totals"]) or "nothing"),
        *_format_other_buckets(totals),
    ):
        print_line(f"{name.capitalize()}: {text}")
    if converted := totals.get("converted"):
        print_line(f"Spent in {converted['currency']}: {_format_converted_total(converted)}")
        for line in describe_rates(converted):
            print_line(f"  {line}")


@spend.command("summary")
@click.option(
    "--by",
    "group_by",
    default="month",
    show_default=True,
    metavar="GROUP",
    help=", ".join([*_PERIODS, *_GROUPS]) + " or tag:KEY.",
)
@_add_conversion_option
@_add_filter_options
@add_json_option
@click.pass_obj
def print_summary(
    context: LedgerContext, /, group_by: str, target_currency: str | None, as_json: bool, **filters: str | None
) -> None:
    """Total what was spent, exactly and per currency. Periods are in the ledger's time zone.

    Example: owl spend summary --by service --from 2026-03-01 --in USD
    """
    if group_by not in (*_PERIODS, *_GROUPS) and not (group_by.startswith("tag:") and group_by != "tag:"):
        raise UsageError(f"--by is {group_by[:60]!r}: it must be {', '.join([*_PERIODS, *_GROUPS])} or tag:KEY.")
    query = _prepare_query(context, filters)
    report = (
        spending.summarize_periods(context, query, _PERIODS[group_by], target_currency)
        if group_by in _PERIODS
        else spending.summarize_groups(context, query, group_by, target_currency)
    )
    if as_json:
        print_json(report)
        return
    groups = sorted(report["periods"].items()) if isinstance(report, dict) else [(row["name"], row) for row in report]
    if not groups:
        print_line("No payments found.")
        return
    rows = (
        (
            _truncate_text(name, 44),
            totals["count"],
            spending.format_amounts(totals["totals"]),
            *([_format_converted_total(totals["converted"])] if target_currency else []),
            "; ".join(map(" ".join, _format_other_buckets(totals))),
        )
        for name, totals in groups
    )
    converted_header = [f"IN {target_currency.upper()}"] if target_currency else []
    print_table((group_by.upper(), "PAYMENTS", "SPENT", *converted_header, "BESIDE THAT"), rows, right=("PAYMENTS",))
    click.echo()
    _print_totals(spending.summarize_total(context, query, target_currency))


def _parse_tag_options(assignments: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in assignment for assignment in assignments):
        raise UsageError("--tag takes KEY=VALUE.")
    return {key.strip(): value for key, _, value in (assignment.partition("=") for assignment in assignments)}


@spend.command("add", context_settings={"ignore_unknown_options": True})  # So that -5 is rejected as an amount.
@click.argument("amount")
@click.argument("currency")
@click.option("--service", required=True, help="Who was paid.")
@click.option("--url", help="The service's address.")
@click.option("--payee", help="The recipient, if it is not the service.")
@click.option("--chain", help="Such as base or solana.")
@click.option("--date", metavar="DATE", help="When, as an ISO date or time. Without it, now.")
@click.option("--tx-hash", help="The transaction's hash. No other payment may have it.")
@click.option("--key", "idempotency_key", help="The idempotency key. No other payment may have it.")
@click.option("--confirmation-id", help="The provider's id.")
@click.option("--receipt-url", help="Where the receipt is.")
@click.option("--skill", help="The skill that paid.")
@click.option("--request", help="What it was for.")
@click.option("--tag", "tags", metavar="KEY=VALUE", multiple=True, help="Add a tag.")
@click.option("--status", type=click.Choice(STATUSES), default="confirmed", show_default=True)
@click.option("--kind", type=click.Choice(["payment", "swap", "refund"]))
@add_json_option
@click.pass_obj
def add_manual_payment(
    context: LedgerContext,
    /,
    amount: str,
    currency: str,
    date: str | None,
    tags: tuple[str, ...],
    as_json: bool,
    **fields: str | None,
) -> None:
    """Log a payment that no hook saw.

    Example: owl spend add 12.50 USD --service "Example Hosting"
    """
    money, parsed_tags = parse_typed_money(amount, currency), editing.validate_tags(_parse_tag_options(tags))
    sections = {
        "timestamp": date and parse_typed_timestamp(date, context.get_timestamp(), load_time_zone(context)),
        "service": {"url": fields.pop("url"), "name": fields.pop("service"), "category": None},
        "amount": {"value": amount.strip(), "currency": money.currency, "chain": fields.pop("chain")},
        "context": {
            "skill": fields.pop("skill"),
            "user_request": fields.pop("request"),
            **({"tags": parsed_tags} if parsed_tags else {}),
        },
    }
    record = log_payment(context, {**fields, **sections})
    if as_json:
        print_json(record)
    else:
        print_line(f"Logged {record['id']}: {format_record_amount(record)} to {get_service_name(record)}.")


@spend.command("edit")
@click.argument("payment_id", metavar="ID")
@click.option("--amount", default="", metavar='"AMOUNT CURRENCY"', help="The correct amount.")
@click.option("--date", default="", metavar="DATE", help="The correct ISO date or time.")
@click.option("--payee", default="", help="The correct recipient.")
@click.option("--tag", "tags", metavar="KEY=VALUE", multiple=True, help="Set a tag. KEY= removes it.")
@click.option("--note", help="A note to keep with the payment. An empty one removes it.")
@click.option("--reason", required=True, help="Why the payment is edited.")
@add_json_option
@click.pass_obj
def edit_payment(context: LedgerContext, /, tags: tuple[str, ...], as_json: bool, **fields: Any) -> None:
    """Correct a payment by appending an amendment. The original record stays.

    Example: owl spend edit txn_1772439310_d46b --amount "49.99 USD" --reason "Typo"
    """
    record = editing.edit_payment(context, tags=_parse_tag_options(tags), **fields)
    if as_json:
        print_json(record)
    else:
        local_time = format_local_time(record.get("timestamp"), load_time_zone(context))
        print_line(f"Amended {record['id']}: {format_record_amount(record)} to {format_payee(record)}, {local_time}.")


@spend.command("review")
@click.option("-n", "--limit", type=click.IntRange(1, 2000), default=200, help="The newest so many of each kind.")
@add_json_option
@click.pass_obj
def print_review_queue(context: LedgerContext, limit: int, as_json: bool) -> None:
    """List what waits for the owner, each with its commands."""
    run_maintenance(context)
    queue = load_review_queue(context, limit)
    if as_json:
        print_json(queue)
        return
    zone = load_time_zone(context)
    for item in queue:
        tool = f" through {item['tool']}" if item["tool"] else ""
        agent = f" by {item['agent']}" if item["agent"] else ""
        local_time = format_local_time(item["timestamp"], zone)
        print_line(f"{item['kind'].upper()}  {local_time}  {item['amount']} to {item['payee']}{tool}{agent}")
        for line in (item["why"], *(f"  {command}" for command in item["commands"])):
            print_line(f"  {line}")
        click.echo()
    kinds = [item["kind"] for item in queue]
    is_truncated = any(kinds.count(kind) >= limit for kind in set(kinds))
    print_line(f"{len(queue)} to review{', and there may be more' * is_truncated}." if queue else "Nothing needs you.")


@spend.command("export")
@click.option(
    "-f",
    "--format",
    "format_name",
    type=click.Choice(_EXPORT_FORMATS, case_sensitive=False),
    help="Without it, by the extension of -o, or else csv.",
)
@_add_conversion_option
@_add_filter_options
@_add_output_option
@add_json_option
@click.pass_obj
def export_payments(
    context: LedgerContext,
    /,
    format_name: str | None,
    target_currency: str | None,
    output: str | None,
    as_json: bool,
    **filters: str | None,
) -> None:
    """Export every payment, with its amendments applied.

    jsonl is data/transactions.jsonl as it was written, whole, and takes no filter.

    Example: owl spend export --from 2026-03-01 --to 2026-03-31 --in USD -o march.xlsx
    """
    query = _prepare_query(context, filters)
    if as_json and format_name not in (None, "csv", "json"):
        raise UsageError(f"--json conflicts with --format {format_name}.")
    extension = os.path.splitext(output or "")[1][1:].lower()
    format_name = "json" if as_json else format_name or (extension if extension in export.EXPORT_FORMATS else "csv")
    if format_name == "xlsx" and not output and sys.stdout.isatty():
        raise UsageError("A workbook is binary: give -o FILE.xlsx.")
    if format_name != "jsonl":
        write_output(export.export_payments(context, query, format_name, target_currency), output)
    elif target_currency or any(filters.values()):
        raise UsageError("jsonl is the whole hash chain, so it takes no filter and no --in.")
    else:
        write_output(iterate_jsonl_chunks(context), output)


@spend.command("statement")
@click.option("--month", required=True, metavar="YYYY-MM", help="In the ledger's time zone.")
@_add_conversion_option
@_add_output_option
@click.pass_obj
def write_statement(context: LedgerContext, month: str, target_currency: str | None, output: str | None) -> None:
    """Write a month's statement as one printable HTML page.

    Example: owl spend statement --month 2026-03 --in USD -o march.html
    """
    run_maintenance(context)
    write_output(render_statement(context, month, target_currency), output)
