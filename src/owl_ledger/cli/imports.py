"""`owl import`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Final
lazy from dataclasses import asdict
lazy from tempfile import TemporaryDirectory

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line
from owl_ledger.ledger.context import LedgerContext
lazy from owl_ledger.importers.runner import import_paths
lazy from owl_ledger.importers.summary import ImportSummary
lazy from owl_ledger.store.search_index import update_search_index

_SOURCE_LABELS: Final = {
    "tracked-tools": ("Spend Ledger's tracked tools", "pattern"),
    "spend-ledger": ("Spend Ledger's log", "record"),
    "owl": ("OWL's ledger", "call"),
    "claude-code": ("Claude Code's transcripts", "call"),
    "openclaw": ("OpenClaw's transcripts", "call"),
}


@contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that draws a progress bar on stderr, if that is a terminal."""
    with ExitStack() as stack:
        bars: list[Any] = []

        def update_bar(step_count: int, total: int) -> None:
            if not bars:
                bars.append(stack.enter_context(click.progressbar(length=total, label=label, file=sys.stderr)))
            bars[0].update(step_count)

        yield update_bar if sys.stderr.isatty() else lambda step_count, total: None


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_import_summary(summary: ImportSummary, *, dry_run: bool = False) -> Iterator[str]:
    name, noun = _SOURCE_LABELS[summary.kind]
    files = f" in {summary.files:,} files" if summary.files > 1 else ""
    yield f"{summary.source}: {name}, {format_count(summary.read, noun)}{files}"
    payments_text = f", with {format_count(summary.payments, 'payment')}" if noun == "call" and summary.added else ""
    verb = "Would add" if dry_run else "Added"
    yield f"  {verb} {summary.added:,}{payments_text}; {summary.already_present:,} already here."
    if summary.for_review:
        yield f"  {summary.for_review:,} to look at: `owl spend review` says why."
    yield from (f"  {note}" for note in summary.notes)


@click.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Say what would be added, and add nothing.")
@click.option(
    "--accept-damage", is_flag=True, help="Go on past a broken chain, and leave out lines that can't be read."
)
@add_json_option
@click.pass_obj
def import_history(
    context: LedgerContext, paths: tuple[Path, ...], dry_run: bool, accept_damage: bool, as_json: bool
) -> None:
    """Bring in history from other tools.

    Takes Spend Ledger's transactions.jsonl and tracked-tools.json, OWL's ledger.db, and the transcripts of Claude Code
    and OpenClaw: files, or directories that hold them. A second run adds only what is new.

    \b
      owl import old/transactions.jsonl --dry-run
      owl import ~/.claude/projects ~/.openclaw
    """
    with ExitStack() as stack:
        if dry_run and not (os.path.exists(context.home.database) or context.home.location.database_url):
            temporary_directory = stack.enter_context(TemporaryDirectory())  # A dry run creates no home.
            context = stack.enter_context(closing(LedgerContext(temporary_directory)))
        progress = stack.enter_context(show_progress("Importing"))
        summaries = import_paths(context, paths, dry_run=dry_run, accept_damage=accept_damage, progress=progress)
        if not dry_run:
            update_search_index(context.home, context.db)
    if as_json:
        print_json({"dry_run": dry_run, "imports": [asdict(summary) for summary in summaries]})
        return
    for summary in summaries:
        for line in format_import_summary(summary, dry_run=dry_run):
            print_line(line)
