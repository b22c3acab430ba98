"""`owl mcp` and `owl mcp proxy`."""

import sys
from contextlib import suppress

import click

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import LedgerError, UsageError
from owl_ledger.store.binding import bind_server
from owl_ledger.store.home import Home
lazy from owl_ledger.client.ledger_client import LedgerClient
lazy from owl_ledger.hosts.mcp.proxy import run_http_proxy, run_proxy
lazy from owl_ledger.hosts.mcp.server import LedgerServer


@click.group("mcp", invoke_without_command=True)
@click.pass_context
def serve_mcp(context: click.Context) -> None:
    """Serve the ledger's tools over MCP, or guard an MCP server.

    With no command, it serves the tools on stdin and stdout.
    """
    with suppress(OSError, LedgerError):  # A read-only home still serves reports.
        bind_server(Home())
    if context.invoked_subcommand is None:
        if sys.stdin.isatty():
            click.echo(
                "Waiting for an MCP client. Name `owl mcp` in your client's settings, and it starts this.", err=True
            )
        LedgerServer(context.with_resource(LedgerContext())).run()


@serve_mcp.command("proxy", context_settings={"allow_interspersed_args": False})
@click.option("--session", help="Runs with the same name are one session. Without it, each run is its own.")
@click.option("--url", help="The streamable HTTP endpoint of a remote server, in place of COMMAND.")
@click.option("--header", "headers", multiple=True, help='For --url: "Name: value". ${VARIABLE} is expanded.')
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def proxy_server(session: str | None, url: str | None, headers: tuple[str, ...], command: tuple[str, ...]) -> None:
    """Guard and log the tool calls of an MCP server, local or remote.

    \b
      owl mcp proxy -- npx -y @stripe/mcp
      owl mcp proxy --url https://mcp.stripe.com --header 'Authorization: Bearer ${STRIPE_KEY}'
    """
    if bool(url) == bool(command) or (headers and not url):
        raise UsageError("Give either the server's COMMAND, or --url with any --header.")
    with LedgerClient() as client:
        exit_code = run_http_proxy(client, url, headers, session) if url else run_proxy(client, command, session)
    sys.exit(exit_code)
