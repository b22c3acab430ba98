"""`owl run`."""

import click

lazy from owl_ledger.hosts.http_proxy.launcher import run_behind_proxy


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--session", metavar="NAME", default="", help="The session of its payments. By default, this run.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.pass_context
def run_program(context: click.Context, session: str, command: tuple[str, ...]) -> None:
    """Run a program with its HTTP payments guarded.

    Each payment is checked before it leaves the machine, and recorded at its exact amount. The exit code is the
    program's.

    \b
      owl run -- python pay_invoices.py
      owl run -- claude
    """
    context.exit(run_behind_proxy(command, session))
