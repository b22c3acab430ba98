"""The interactive prompts of `owl install`. Without a terminal, they print the equivalent commands."""

import shlex
import sys
from collections.abc import Callable

import click

from owl_ledger.cli.arguments import parse_money_argument
from owl_ledger.cli.output import print_line
from owl_ledger.hosts.setup import spend_ledger
from owl_ledger.hosts.setup.installer import HostInstaller
from owl_ledger.hosts.setup.openclaw import OpenClawInstaller
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import get_policy, set_budget
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.policy import Budget
lazy from owl_ledger.alerts.destinations import add_destination
lazy from owl_ledger.cli.imports import format_import_summary
lazy from owl_ledger.importers.runner import import_paths
lazy from owl_ledger.ledger.patterns import set_community_feed


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty()


def replace_spend_ledger(host: HostInstaller) -> None:
    if (
        not isinstance(host, OpenClawInstaller)
        or not (installation := spend_ledger.find_installation(host))
        or not installation.is_enabled
    ):
        return
    print_line("Spend Ledger is installed in OpenClaw too.")
    if not _is_interactive():
        for file in installation.data_files:
            print_line(f"  To import its history: owl import {shlex.quote(str(file))}")
        print_line(f"  To disable it: openclaw plugins disable {spend_ledger.PLUGIN_NAME}")
        return
    if installation.data_files and click.confirm(
        f"Import {', '.join(map(str, installation.data_files))}?", default=True
    ):
        with LedgerContext() as context:
            for summary in import_paths(context, installation.data_files):
                for line in format_import_summary(summary):
                    print_line(line)
    if click.confirm("Disable Spend Ledger? Its files are kept.", default=True):
        spend_ledger.disable_plugin(host)


def prompt_initial_settings(context: LedgerContext) -> None:
    if context.server_url:
        print_line("Budgets and alerts are set on the team's server. Run `owl doctor` to check the connection.")
        return
    if not _is_interactive():
        print_line("Next: set a budget with `owl budget set 20 USD --per day`, then run `owl doctor`.")
        return
    settings = context.load_settings()
    if not get_policy(context).budgets:
        _prompt_until_valid("A daily budget, such as 20 USD", lambda answer: _set_daily_budget(context, answer))
    if not settings.alert_urls:
        _prompt_until_valid(
            "An address for alerts, such as ntfys://ntfy.sh/TOPIC", lambda url: add_destination(context, url)
        )
    if not settings.community_patterns and click.confirm("Fetch the community's list of paying tools every day?"):
        set_community_feed(context, True)
    print_line("Run `owl doctor` to check the installation.")


def _prompt_until_valid(question: str, apply_answer: Callable[[str], object]) -> None:
    while answer := click.prompt(f"{question} (Enter to skip)", default="", show_default=False).strip():
        try:
            apply_answer(answer)
        except InvalidInputError as error:
            print_line(error)
        else:
            return


def _set_daily_budget(context: LedgerContext, answer: str) -> None:
    budget = Budget(parse_money_argument(answer), "day")
    print_line(
        f"The budget is {set_budget(context, budget)}. A payment in a currency that it doesn't cover waits for you."
    )
