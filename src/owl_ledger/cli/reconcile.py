"""`owl reconcile`."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import date, tzinfo
from itertools import islice
from pathlib import Path
from typing import Any, Final

import click

from owl_ledger.cli.imports import format_count, show_progress
from owl_ledger.cli.output import add_json_option, print_bytes, print_line, print_table
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import parse_typed_currency
from owl_ledger.model.errors import UsageError
from owl_ledger.model.json_codec import encode_json
from owl_ledger.model.local_time import parse_local_timestamp, to_local_date
from owl_ledger.model.money import EXACT, ZERO, format_amount
lazy from owl_ledger.detect.registry.chains import normalize_address, resolve_chain
lazy from owl_ledger.reconcile.comparison import Comparison, Correction, classify_group, iterate_report_fields
lazy from owl_ledger.reconcile.ledger_items import ReconcileScope
lazy from owl_ledger.reconcile.model import LedgerItem, ParseOptions, RowMatch, SkippedRow, StatementRow, group_items
lazy from owl_ledger.reconcile.runner import reconcile_file, reconcile_node
lazy from owl_ledger.reconcile.saved_layouts import apply_saved_layout, save_layout
lazy from owl_ledger.reconcile.statements.vocabulary import COLUMN_LABELS, MEANINGS
lazy from owl_ledger.reports.export import encode_json_array

_MAX_ROWS: Final = 200
_MAX_REASONS: Final = 10
_MAX_LINE_NUMBERS: Final = 5
_ITEM_HEADER: Final = ("Where", "Date", "Amount", "Status", "What")
_LINK_EFFECTS: Final = {
    "correction": "corrects the amount",
    "conversion": "keeps the price, and notes the converted amount",
    "same_amount": "confirms that they are one payment",
}


@click.command("reconcile")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--rpc", metavar="URL", help="Ask this EVM or Solana node about each hash, in place of a file.")
@click.option("--wallet", metavar="ADDRESS", help="Your address. With --rpc, also list its ERC-20 transfers.")
@click.option("--chain", metavar="NAME", help="The chain that the export or the node is of.")
@click.option("--apply", is_flag=True, help="Settle and correct payments, and record the missing ones.")
@click.option(
    "--link", "links", metavar="LINE=ID", multiple=True, help="This row is that payment. LINE=new: it is another."
)
@click.option("--from", "starts", metavar="DATE", help="The first day, if not the statement's own.")
@click.option("--to", "ends", metavar="DATE", help="The last day.")
@click.option("--days", type=click.IntRange(0, 366), default=4, show_default=True, help="How far apart a match may be.")
@click.option("--service", default="", metavar="TEXT", help="Expect only this service's payments on the statement.")
@click.option("--currency", metavar="CODE", help="For rows that name none.")
@click.option(
    "--date-order", type=click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False), help="How to read 03/04/26."
)
@click.option("--decimal-mark", type=click.Choice([".", ","]), help="How to read 1.234.")
@click.option("--spent", type=click.Choice(["negative", "positive"]), help="The sign of money going out.")
@click.option("--column", "columns", metavar="ROLE=NAME", multiple=True, help="Name or number a column: amount=Total.")
@click.option("--meaning", "meanings", metavar="VALUE=MEANING", multiple=True, help="Define a value: Held=pending.")
@click.option("--encoding", default="utf-8-sig", metavar="NAME", help="If the file isn't UTF-8.")
@click.option("--sheet", metavar="NAME", help="The worksheet, if several have a statement.")
@click.option("--layout", metavar="NAME", help="Use the flags that were saved under this name.")
@click.option("--save-layout", "new_layout", metavar="NAME", help="Save the flags that describe the file.")
@add_json_option
@click.pass_obj
def reconcile_ledger(
    context: LedgerContext,
    /,
    file: Path | None,
    rpc: str | None,
    apply: bool,
    links: tuple[str, ...],
    starts: str | None,
    ends: str | None,
    days: int,
    service: str,
    layout: str | None,
    new_layout: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Compare the ledger with a statement or a chain.

    FILE is a statement as CSV, xlsx, OFX, QFX, CAMT.053 or MT940, or an export of Stripe, PayPal, Etherscan,
    Blockscout or Solscan. Exits 1 where anything differs. Nothing changes without --apply.

    \b
      owl reconcile march.csv
      owl reconcile march.csv --link 12=txn_1772439310_d46b --apply
      owl reconcile --rpc http://127.0.0.1:8545 --wallet 0x... --apply
    """
    zone = context.load_settings().zone
    first_day, last_day = _parse_date_option(starts, "--from", zone), _parse_date_option(ends, "--to", zone)
    if first_day and last_day and first_day > last_day:
        raise UsageError("--from is after --to.")
    scope = ReconcileScope(first_day, last_day, days, service, _split_assignments(links, "--link takes LINE=ID."), zone)
    options = _build_parse_options(zone=zone, **flags)
    options = apply_saved_layout(context.home, layout, options) if layout else options
    if file and not rpc:
        comparison = reconcile_file(context, file, options, scope, apply=apply)
    elif rpc and not file:
        with show_progress("Asking") as progress:
            comparison = reconcile_node(context, rpc, options, scope, apply=apply, progress=progress)
    else:
        raise UsageError("Give either a statement's file or --rpc URL.")
    if new_layout:
        save_layout(context.home, new_layout, options)
    if as_json:
        print_bytes(_encode_report(comparison))
    else:
        _print_comparison(comparison)
    if not comparison.is_consistent:
        raise click.exceptions.Exit(1)


def _parse_date_option(text: str | None, flag: str, zone: tzinfo | None) -> date | None:
    return to_local_date(parse_local_timestamp(text, flag, zone), zone) if text else None


def _split_assignments(assignments: tuple[str, ...], usage: str) -> tuple[tuple[str, str], ...]:
    pairs = tuple((key.strip(), value.strip()) for key, _, value in (text.partition("=") for text in assignments))
    if not all(map(all, pairs)):
        raise UsageError(usage)
    return pairs


def _build_parse_options(
    currency: str | None,
    columns: tuple[str, ...],
    meanings: tuple[str, ...],
    wallet: str | None,
    chain: str | None,
    **flags: Any,
) -> ParseOptions:
    column_usage = f"--column takes ROLE=NAME, where ROLE is one of {', '.join(COLUMN_LABELS)}."
    meaning_usage = f"--meaning takes VALUE=MEANING, where MEANING is one of {', '.join(MEANINGS)}."
    options = ParseOptions(
        currency=currency and parse_typed_currency(currency),
        columns=tuple((role.lower(), label) for role, label in _split_assignments(columns, column_usage)),
        meanings=tuple((value, meaning.lower()) for value, meaning in _split_assignments(meanings, meaning_usage)),
        wallet=wallet and normalize_address(wallet.strip()),
        chain=chain and (resolve_chain(chain) or chain.lower()),
        **flags,
    )
    if any(role not in COLUMN_LABELS for role, _ in options.columns):
        raise UsageError(column_usage)
    if any(meaning not in MEANINGS for _, meaning in options.meanings):
        raise UsageError(meaning_usage)
    return options


def _encode_report(comparison: Comparison) -> Iterator[bytes]:
    separator = "{"
    for key, value in iterate_report_fields(comparison):
        yield f'{separator}\n  "{key}": '.encode()
        if isinstance(value, Iterator):
            yield from (chunk.rstrip(b"\n").replace(b"\n", b"\n  ") for chunk in encode_json_array(value))
        else:
            yield encode_json(value).encode()
        separator = ","
    yield b"\n}\n"


def _print_comparison(comparison: Comparison) -> None:
    statement, is_applied = comparison.statement, comparison.is_applied
    name = statement.name[0].upper() + statement.name[1:]
    print_line(f"{name}, {statement.first_day} to {statement.last_day}: {len(comparison.matched):,} matched.")
    if statement.is_sign_ambiguous:
        print_line("Negative amounts were read as money going out; --spent positive reverses that.")
    _print_section(
        "Corrected" if is_applied else "To correct",
        ("Payment", "Date", "Ledger", "Statement", "Service"),
        (_build_correction_cells(*pair) for pair in comparison.corrections),
    )
    title = "Recorded from the statement" if is_applied else "Only in the statement"
    _print_section(title, _ITEM_HEADER, map(_build_row_cells, comparison.only_in_statement))
    _print_section("Only in the ledger", _ITEM_HEADER, map(_build_payment_cells, comparison.only_in_ledger))
    _print_ambiguous_groups(comparison)
    questions = ((*_build_row_cells(row)[:3], row.description[:40], row.question) for row in comparison.questions)
    _print_section("Questions", ("Where", "Date", "Amount", "What", "Why it was left"), questions)
    _print_section("Fees, which are not recorded", _ITEM_HEADER, map(_build_row_cells, comparison.fees))
    for currency, fees in group_items(comparison.fees, lambda row: row.currency).items():
        total = ZERO
        for fee in fees:
            total = EXACT.add(total, fee.amount or ZERO)
        print_line(f"Fees in all: {format_amount(total, currency)} {currency}")
    _print_section("Not checked", ("Payment", "Why"), comparison.unchecked)
    print_line("")
    rows_by_reason = group_items(comparison.ignored, lambda row: row.reason)
    for rows in sorted(rows_by_reason.values(), key=len, reverse=True)[:_MAX_REASONS]:
        print_line(_format_ignored_rows(rows))
    if len(rows_by_reason) > _MAX_REASONS:
        print_line("Ignored more; --json lists them all.")
    if count := comparison.out_of_scope_count:
        print_line(f"Left out {format_count(count, 'payment')} of these dates that this source can't show.")
    print_line(_format_verdict(comparison))


def _print_ambiguous_groups(comparison: Comparison) -> None:
    groups = list(enumerate(comparison.ambiguous, start=1))
    rows = (
        (number, *cells)
        for number, group in groups
        for cells in (*map(_build_payment_cells, group.payments), *map(_build_row_cells, group.rows))
    )
    _print_section("Ambiguous", ("Group", *_ITEM_HEADER), rows)
    for number, group in groups[: _MAX_ROWS // 2]:
        if effect := _LINK_EFFECTS.get(classify_group(group)):
            row = group.rows[0]
            print_line(f"Group {number}: --link {row.line or row.references[0]}={group.payments[0].id} {effect}.")


def _format_ignored_rows(rows: list[SkippedRow]) -> str:
    lines = ", ".join(str(row.line) for row in rows[:_MAX_LINE_NUMBERS] if row.line)
    location = f" (line{'s' * (len(rows) > 1)} {lines}{', …' * (len(rows) > _MAX_LINE_NUMBERS)})" if lines else ""
    return f"Ignored {format_count(len(rows), 'row')}{location}: {rows[0].reason}."


def _format_verdict(comparison: Comparison) -> str:
    if comparison.is_consistent:
        return "The ledger agrees."
    if comparison.ambiguous:
        return "The ledger differs. Give --link LINE=ID for one payment, or --link LINE=new for another, with --apply."
    if not comparison.is_applied and (comparison.corrections or comparison.only_in_statement):
        return "The ledger differs. --apply makes the corrections, and records what is only in the statement."
    if comparison.only_in_ledger:
        return "The ledger differs. If a payment was never made, run `owl resolve ID --not-paid`."
    return "Not everything could be checked."


def _print_section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    rows = iter(rows)
    if first_rows := list(islice(rows, _MAX_ROWS)):
        print_line("")
        print_line(f"{title}:")
        print_table(header, first_rows, right=("Amount",))
    if remaining_count := sum(1 for _ in rows):
        print_line(f"And {remaining_count:,} more; --json lists them all.")


def _format_item_amount(item: StatementRow | LedgerItem, *, is_credit: bool) -> str:
    amount = "?" if item.amount is None else format_amount(item.amount, item.currency)
    return f"{'-' * is_credit}{amount} {item.currency or '?'}"


def _build_row_cells(row: StatementRow) -> tuple[object, ...]:
    location = f"line {row.line}" if row.line else next(iter(row.references), "")
    status = f"{row.outcome} (collected)" if row.category == "revenue" else row.outcome
    return location, row.day, _format_item_amount(row, is_credit=row.direction != "out"), status, row.description[:80]


def _build_payment_cells(item: LedgerItem) -> tuple[object, ...]:
    amount = _format_item_amount(item, is_credit=item.is_refund)
    return item.id, date.fromordinal(item.day), amount, item.status, item.service[:80]


def _build_correction_cells(match: RowMatch, correction: Correction) -> tuple[object, ...]:
    payment_id, day, amount, status, service = _build_payment_cells(match.payment)
    stated = _format_item_amount(match.row, is_credit=match.payment.is_refund) if correction.changes_amount else amount
    return payment_id, day, f"{amount}, {status}", f"{stated}, {correction.status or status}", service
