"""`owl policy`: export, apply and test the policy as a TOML file."""

from typing import BinaryIO

import click

from owl_ledger.cli.output import add_json_option, print_bytes, print_json, print_line, print_table
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import InvalidInputError
lazy from owl_ledger.ledger.policy_apply import apply_policy, export_policy
lazy from owl_ledger.ledger.policy_file import MAX_FILE_BYTES, parse_policy
lazy from owl_ledger.ledger.policy_replay import replay_history
lazy from owl_ledger.ledger.queries import load_time_zone
lazy from owl_ledger.reports.filters import build_activity_query
lazy from owl_ledger.reports.formatting import VIOLATION_LABELS, format_local_time
lazy from owl_ledger.reports.spending import format_amounts

_add_file_argument = click.argument("file", type=click.File("rb"))


def _read_policy(file: BinaryIO) -> str:
    """Validate the file before the ledger is opened, and name it in any error."""
    try:
        text = file.read(MAX_FILE_BYTES * 4).decode("utf-8-sig")
        if not text.strip():  # More likely a failed export than a wish to remove every limit.
            raise InvalidInputError("The policy is empty. To remove every rule, apply a file with only `[limits]`.")
        parse_policy(text)
    except UnicodeDecodeError:
        raise InvalidInputError(f"{file.name} is not UTF-8 text, which TOML requires. Nothing was changed.") from None
    except InvalidInputError as error:
        raise InvalidInputError(f"{file.name}: {error} Nothing was changed.") from None
    return text


@click.group("policy")
def policy_group() -> None:
    """Keep budgets, limits and patterns in a file, and test it."""


@policy_group.command("export")
@click.pass_obj
def export_file(context: LedgerContext) -> None:
    """Print the policy as TOML.

    Example: owl policy export > policy.toml
    """
    print_bytes([export_policy(context).encode(errors="backslashreplace")])


@policy_group.command("apply")
@_add_file_argument
@click.option("--dry-run", is_flag=True, help="Show the difference, and change nothing.")
@add_json_option
@click.pass_obj
def apply_file(context: LedgerContext, file: BinaryIO, dry_run: bool, as_json: bool) -> None:
    """Make FILE the policy, in one signed entry.

    A budget, limit, pattern or recurring approval that FILE omits is removed.
    """
    changes = apply_policy(context, _read_policy(file), dry_run)
    if as_json:
        print_json({"changes": changes, "applied": bool(changes) and not dry_run})
        return
    for line in changes:
        print_line(line)
    print_line("The policy already matches." if not changes else "Nothing was changed." if dry_run else "Applied.")


@policy_group.command("test")
@_add_file_argument
@click.option("--since", metavar="DATE", help="Replay from this date on, with every budget unused.")
@add_json_option
@click.pass_obj
def replay_file(context: LedgerContext, file: BinaryIO, since: str | None, as_json: bool) -> None:
    """List the recorded calls that FILE would have stopped.

    Nothing is changed. Example: owl policy test policy.toml --since 2026-03-01
    """
    text, zone = _read_policy(file), load_time_zone(context)
    report = replay_history(context, text, build_activity_query(since, zone).since)
    if as_json:
        print_json(report)
        return
    rows = [
        (
            format_local_time(call["timestamp"], zone),
            "held" if call["verdict"] == "ask" else "blocked",
            *(call[key] for key in ("amount", "payee", "agent")),
            ", ".join(dict.fromkeys(VIOLATION_LABELS.get(code, code) for code in call["rules"])),
            next(iter(call["payments"]), call["tool"]),
        )
        for call in report["stopped"]
    ]
    if rows:
        print_table(("TIME", "DECISION", "AMOUNT", "PAYEE", "AGENT", "CAUSE", "PAYMENT"), rows, right=("AMOUNT",))
    if len(rows) < report["stopped_count"]:
        print_line(f"Only the first {len(rows):,} are listed.")
    amounts = f", which paid {format_amounts(report['totals'])}" if report["totals"] else ""
    print_line(
        f"This policy would have stopped {report['stopped_count']:,} of {report['calls']:,} paying calls{amounts}."
    )
    for code, count in report["by_cause"].items():
        print_line(f"  {VIOLATION_LABELS.get(code, code)}: {count:,}")
