"""`owl demo`, in a temporary home."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
lazy import shlex
lazy import shutil
lazy import socket
lazy from tempfile import TemporaryDirectory

import click

lazy from owl_ledger.cli.demo.sample_data import generate_sample_month
lazy from owl_ledger.cli.demo.scenario import run_scenario
lazy from owl_ledger.ledger.context import LedgerContext
lazy from owl_ledger.ledger.settings_editor import set_setting


@click.command("demo")
@click.option("--dashboard", is_flag=True, help="Go straight to the dashboard, on a month of made-up spending.")
@click.pass_context
def run_demo(context: click.Context, dashboard: bool) -> None:
    """Watch an agent pay, and be stopped. It needs no key.

    No money moves, nothing leaves this machine, and your own ledger is not touched.
    """

    def run_command(*arguments: str) -> object:
        return context.find_root().command.main(arguments, prog_name="owl", standalone_mode=False)

    for signal_number in (signal.SIGTERM, signal.SIGHUP):  # So that the home is removed, and the dashboard stopped.
        signal.signal(signal_number, lambda number, _: sys.exit(128 + number))
    if not dashboard:
        with _use_temporary_home():
            run_scenario(run_command)
        click.echo(f"\nTo guard your own agent: {_format_program_name()} install")
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            click.echo(
                f"To see the dashboard, on a month of made-up spending: {_format_program_name()} demo --dashboard"
            )
            return
        if not click.confirm("Open the dashboard, on a month of made-up spending?", default=True):
            return
    with _use_temporary_home():
        _load_sample_data()
        try:
            run_command("dashboard", "open")
            with suppress(KeyboardInterrupt):
                click.echo("Press Ctrl-C to stop it. The made-up ledger is then deleted.")
                signal.pause()
        finally:
            run_command("dashboard", "stop")


@contextmanager
def _use_temporary_home() -> Iterator[None]:
    """Point this process, and those it starts, away from the user's ledger and settings."""
    for name in [name for name in os.environ if name.startswith(("OWL_", "SPEND_LEDGER_")) and name != "OWL_DEBUG"]:
        del os.environ[name]
    with TemporaryDirectory(prefix="owl-demo-", ignore_cleanup_errors=True) as home:
        os.environ["OWL_HOME"] = home
        with LedgerContext() as context:
            set_setting(context, "clawrouter_log", False)
        yield


def _load_sample_data() -> None:
    with LedgerContext() as context:
        generate_sample_month(context)
    with socket.create_server(("127.0.0.1", 0)) as listener:  # The usual port is for the user's own dashboard.
        os.environ["SPEND_LEDGER_PORT"] = str(listener.getsockname()[1])


def _format_program_name() -> str:
    """How to run this `owl` again: after `make demo` it is not on the path."""
    if os.path.basename(sys.argv[0]) == "__main__.py":
        return shlex.join([sys.executable, "-m", "owl_ledger"])
    name = os.path.basename(sys.argv[0])
    path = shutil.which(name)
    return name if path and os.path.samefile(path, sys.argv[0]) else shlex.quote(sys.argv[0])
