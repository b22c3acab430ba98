"""A team's ledger: `owl serve`, `owl token` and `owl migrate`."""

from typing import get_args

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line, print_table
from owl_ledger.ledger import tokens
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import Role
from owl_ledger.model.timestamps import parse_duration
from owl_ledger.store.binding import bind_database
lazy from owl_ledger.ledger.postgres_migration import migrate_to_postgres
lazy from owl_ledger.server.main import ServerOptions, run_server

_FILE = click.Path(exists=True, dir_okay=False)


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, help="Any other needs --cert or --behind-proxy.")
@click.option("--port", default=8750, show_default=True, type=click.IntRange(0, 65535), help="0 takes a free one.")
@click.option("--cert", type=_FILE, help="A TLS certificate, with its chain, in PEM.")
@click.option("--key", type=_FILE, help="The certificate's private key.")
@click.option("--behind-proxy", is_flag=True, help="A proxy in front of this server terminates TLS.")
@click.option("--rate", default=1000, show_default=True, type=click.IntRange(1), help="Requests a second, per token.")
@click.pass_obj
def serve_ledger(
    context: LedgerContext, host: str, port: int, cert: str | None, key: str | None, behind_proxy: bool, rate: int
) -> None:
    """Serve the guard, the record and the dashboard to a team.

    The ledger is the PostgreSQL database at $OWL_DATABASE_URL, or else this home's.
    For each agent, set OWL_SERVER to this server's address and OWL_TOKEN to a token.
    """
    run_server(context.home, ServerOptions(host, port, cert, key, behind_proxy, rate), print_line)


@click.group("token")
def token_group() -> None:
    """Manage the API tokens of a server."""


@token_group.command("create")
@click.argument("name")
@click.option("--role", default="agent", show_default=True, type=click.Choice(get_args(Role), case_sensitive=False))
@click.option("--expires", metavar="DURATION", help="Refuse the token after this time, such as 12h or 30d.")
@click.pass_obj
def create_token(context: LedgerContext, name: str, role: Role, expires: str | None) -> None:
    """Create a token, and print it once.

    An agent reports its calls, and reads its own spending and the budgets.
    A viewer reads everything. An owner does everything.

    Example: owl token create buyer-1
    """
    print_line(tokens.create_token(context, name, role, None if expires is None else parse_duration(expires)))


@token_group.command("list")
@add_json_option
@click.pass_obj
def list_tokens(context: LedgerContext, as_json: bool) -> None:
    """Show each token's name and role."""
    api_tokens = tokens.list_tokens(context)
    if as_json:
        print_json([token._asdict() for token in api_tokens])
    elif api_tokens:
        print_table(("Name", "Role", "Created", "Revoked", "Expires"), api_tokens)
    else:
        print_line("No tokens yet. Make one with `owl token create NAME`.")


@token_group.command("revoke")
@click.argument("name")
@click.pass_obj
def revoke_token(context: LedgerContext, name: str) -> None:
    """Refuse a token from now on, on every server."""
    print_line(f"Revoked {tokens.revoke_token(context, name).name}.")


@click.command("migrate")
@add_json_option
@click.pass_obj
def migrate_ledger(context: LedgerContext, as_json: bool) -> None:
    """Copy this home's ledger into an empty PostgreSQL database.

    The database is the one at $OWL_DATABASE_URL. The key stays in this home, and
    old checkpoints and receipts still verify. The local ledger is left as it was.
    """
    result = migrate_to_postgres(context.home)
    bind_database(context.home)
    if as_json:
        print_json(result._asdict())
        return
    print_line(f"Copied {result.entries:,} entries, and verified the copy.")
    if result.owl_rows:
        print_line(
            f"The {result.owl_rows:,} rows that OWL wrote stay behind. To add them: owl import {context.home.database}"
        )
    print_line("The local ledger is unchanged, and is no longer used. Start `owl serve` in this home,")
    print_line("and set OWL_SERVER and OWL_TOKEN for each agent that used it.")
