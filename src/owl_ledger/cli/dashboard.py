"""`owl dashboard` and `dashboard.sh`, with Spend Ledger's messages."""

import os
import sys
from collections.abc import Sequence
lazy import webbrowser

import click

from owl_ledger.cli.output import add_json_option, print_json
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import LedgerError
from owl_ledger.store.home import Home
lazy from owl_ledger.ledger.tokens import list_tokens
lazy from owl_ledger.model.redact import sanitize_url
lazy from owl_ledger.web import process
lazy from owl_ledger.web.local_tokens import (
    OWNER_LINK_MINUTES,
    build_owner_link,
    build_view_link,
    load_or_create_tokens,
    replace_tokens,
)


def _start_and_print_link(home: Home) -> None:
    load_or_create_tokens(home)  # Fail on a corrupt token file before starting.
    server, is_new = process.start_server(home)
    click.echo(f"Dashboard {'started' if is_new else 'already running'} (PID {server.pid})")
    click.echo(build_view_link(home, server.port))


def _stop_and_print_result(home: Home) -> None:
    suffix = " (stale PID file)" if process.has_pid_file(home) else ""
    server = process.stop_server(home)
    click.echo(f"Dashboard stopped (PID {server.pid})" if server else f"Dashboard not running{suffix}")


def _print_status(home: Home, as_json: bool = False) -> None:
    server = process.find_running_server(home)
    link = server and build_view_link(home, server.port)
    if as_json:
        print_json({"running": server is not None, "pid": server and server.pid, "url": link})
    else:
        click.echo(f"Dashboard running (PID {server.pid})\n{link}" if server else "Dashboard not running")


def _print_view_link(home: Home) -> None:
    server = process.find_running_server(home)
    click.echo(build_view_link(home, server.port if server else process.read_configured_port()))


def _print_server_url(server: str) -> None:
    click.echo("This ledger is on a team's server, which serves its dashboard. Sign in there with your token.")
    click.echo(sanitize_url(server))


def run_dashboard_script(argv: Sequence[str]) -> int:
    action = {
        "start": _start_and_print_link,
        "stop": _stop_and_print_result,
        "status": _print_status,
        "url": _print_view_link,
    }.get(next(iter(argv), "") or "status")
    if action is None:
        click.echo("Usage: dashboard.sh {start|stop|status|url}", err=True)
        return 1
    context = LedgerContext()
    if context.server_url and action is not _stop_and_print_result:
        _print_server_url(context.server_url)
    else:
        action(context.home)
    return 0


@click.group("dashboard", invoke_without_command=True)
@click.pass_context
def dashboard_group(click_context: click.Context) -> None:
    """See and answer it all in your browser.

    It is served on 127.0.0.1, port 18920 or $SPEND_LEDGER_PORT. Begin with `owl dashboard open`.
    """
    if click_context.obj.server_url and click_context.invoked_subcommand not in ("stop", "reset"):
        _print_server_url(click_context.obj.server_url)
        click_context.exit()
    if click_context.invoked_subcommand is None:
        _print_status(click_context.obj.home)


@dashboard_group.command("open")
@click.pass_obj
def open_dashboard(context: LedgerContext) -> None:
    """Start it if need be, and sign in with full rights."""
    load_or_create_tokens(context.home)  # Fail on a corrupt token file before starting.
    link = build_owner_link(context.home, process.start_server(context.home)[0].port)
    click.echo(f"This link signs you in with full rights. It works for {OWNER_LINK_MINUTES} minutes; don't share it.")
    click.echo(link)
    # Without a display, `webbrowser` would start a text browser in this terminal.
    if sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"))):
        webbrowser.open(link)


@dashboard_group.command("start")
@click.pass_obj
def start_dashboard(context: LedgerContext) -> None:
    """Start it, and print a link that only views payments."""
    _start_and_print_link(context.home)


@dashboard_group.command("stop")
@click.pass_obj
def stop_dashboard(context: LedgerContext) -> None:
    """Stop it."""
    _stop_and_print_result(context.home)


@dashboard_group.command("status")
@add_json_option
@click.pass_obj
def show_status(context: LedgerContext, as_json: bool) -> None:
    """Say whether it is running."""
    _print_status(context.home, as_json)


@dashboard_group.command("url")
@click.pass_obj
def show_url(context: LedgerContext) -> None:
    """Print the link that only views payments."""
    _print_view_link(context.home)


@dashboard_group.command("reset")
@click.pass_obj
def reset_tokens(context: LedgerContext) -> None:
    """Replace the local tokens, which revokes old links and signs browsers out."""
    remedy = "To sign one out, run `owl token revoke NAME`."
    if context.server_url:
        raise LedgerError(
            f"Nobody was signed out: this ledger is on a team's server, which has its own tokens. {remedy}"
        )
    replace_tokens(context.home)
    click.echo(
        "The local tokens are replaced, and old links no longer work. Run `owl dashboard open` to sign in again."
    )
    has_ledger = context.home.location.database_url or os.path.exists(context.home.database)
    tokens = list_tokens(context) if has_ledger else []
    if names := [token.name for token in tokens if token.role != "agent" and not token.revoked]:
        raise LedgerError(
            f"These tokens are still signed in to the dashboard of `owl serve`: {', '.join(names)}. {remedy}"
        )
