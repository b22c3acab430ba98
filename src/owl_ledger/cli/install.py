"""`owl install`, `owl uninstall`, `owl doctor` and `owl hook`."""

import sys
from collections.abc import Iterable
from typing import Final

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.errors import LedgerError, NotFoundError, UsageError
from owl_ledger.model.text import escape_unprintable
from owl_ledger.store.binding import bind_server, unbind_server
lazy from owl_ledger.cli.setup_prompts import prompt_initial_settings, replace_spend_ledger
lazy from owl_ledger.hosts.hook import run_hook
lazy from owl_ledger.hosts.setup.doctor import run_checks
lazy from owl_ledger.hosts.setup.hook_installers import ClaudeCodeInstaller, CodexInstaller, GeminiCliInstaller
lazy from owl_ledger.hosts.setup.installer import Diagnostic, HostInstaller
lazy from owl_ledger.hosts.setup.openclaw import OpenClawInstaller
lazy from owl_ledger.hosts.setup.ows import OwsInstaller
lazy from owl_ledger.hosts.setup.plugin_installers import OpenCodeInstaller, PiInstaller
lazy from owl_ledger.hosts.setup.spend_ledger import check_log_variable

_HOST_NAMES: Final = ("claude-code", "openclaw", "codex", "gemini-cli", "opencode", "pi", "ows")
_PROXY_HINT: Final = "For a client with no hooks, such as Cursor or Claude Desktop, see `owl mcp proxy --help`."
_LEVEL_COLORS: Final = {"ok": "green", "warning": "yellow", "failure": "red"}

_host_argument = click.argument("name", metavar="[HOST]", required=False)


def _select_installers(name: str | None = None) -> list[HostInstaller]:
    """Return the installer whose name or program is `name`, or all if it is None."""
    hosts = [
        ClaudeCodeInstaller(),
        OpenClawInstaller(),
        CodexInstaller(),
        GeminiCliInstaller(),
        OpenCodeInstaller(),
        PiInstaller(),
        OwsInstaller(),
    ]
    if name is None:
        return hosts
    if matches := [host for host in hosts if name.lower() in (host.name, host.program)]:
        return matches
    raise UsageError(f"There is no host {name[:60]!r}. Choose from {', '.join(_HOST_NAMES)}. {_PROXY_HINT}")


def _print_diagnostics(diagnostics: Iterable[Diagnostic]) -> None:
    for level, subject, text, fix in diagnostics:
        click.echo(f"{click.style(f'{level:<7}', fg=_LEVEL_COLORS[level])}  {subject}: {escape_unprintable(text)}")
        if fix:
            print_line(f"{'':<7}  Fix: {fix}")


@click.command("install")
@_host_argument
@click.pass_obj
def install_hosts(context: LedgerContext, name: str | None) -> None:
    """Put the guard into an agent host, or into each one found.

    HOST is claude-code, openclaw, codex, gemini-cli, opencode, pi, or ows for an Open Wallet Standard wallet. Your
    other settings are kept, with a backup.

    \b
      owl install
      owl install claude-code
    """
    hosts = [host for host in _select_installers(name) if name or (host.is_present() and host.is_supported())]
    if not hosts:
        raise NotFoundError(f"No agent host was found. Name one of {', '.join(_HOST_NAMES)}. {_PROXY_HINT}")
    bind_server(context.home, save_token=True)
    failures = []
    for host in hosts:
        try:
            _install_host(host)
            replace_spend_ledger(host)
        except LedgerError as error:
            failures.append(str(error))
    _print_diagnostics(check_log_variable())
    if len(failures) < len(hosts):
        prompt_initial_settings(context)
    if failures:
        raise LedgerError("\n".join(failures))


def _install_host(host: HostInstaller) -> None:
    changes = host.install()
    print_line(f"{host.title}: {'installed' if changes else 'already installed; nothing was changed'}.")
    for change in changes:
        print_line(f"  {change}")
    problems = host.find_problems()
    if failures := [f"{text} {fix}." for level, _, text, fix in problems if level == "failure"]:
        raise LedgerError(f"{host.title} is not guarded yet. {' '.join(failures)}")
    _print_diagnostics(problems)
    if step := host.get_manual_step():
        print_line(f"  {host.title} is not guarded until you {step}.")
    elif changes:
        print_line(f"  {host.activation_hint}")


@click.command("uninstall")
@_host_argument
@click.pass_obj
def uninstall_hosts(context: LedgerContext, name: str | None) -> None:
    """Take the guard out of a host, or out of all. The ledger is kept."""
    if name is None:
        unbind_server(context.home)
    failures, removed = [], False
    for host in _select_installers(name):
        try:
            if host.uninstall():
                removed = True
                print_line(f"{host.title}: removed. {host.activation_hint}")
        except LedgerError as error:
            failures.append(str(error))
    if failures:
        raise LedgerError("\n".join(failures))
    if not removed:
        print_line("It was not installed; nothing was changed.")


@click.command("doctor")
@add_json_option
@click.pass_obj
def run_doctor(context: LedgerContext, as_json: bool) -> None:
    """Check that you are protected, and name each fix.

    A failure exits 1; a warning doesn't.
    """
    diagnostics = run_checks(context, _select_installers())
    failed = any(diagnostic.level == "failure" for diagnostic in diagnostics)
    if as_json:
        print_json({"ok": not failed, "findings": [diagnostic._asdict() for diagnostic in diagnostics]})
    else:
        _print_diagnostics(diagnostics)
    sys.exit(int(failed))


@click.command("hook", context_settings={"ignore_unknown_options": True, "allow_extra_args": True})
@click.argument("host", default="")
def handle_hook(host: str) -> None:
    """Answer a host's events on stdin. Hosts run this.

    HOST is claude-code, codex, gemini-cli, openclaw, opencode, pi or ows, or `stream` for your own program: one
    JSON object a line in, and one out.

    \b
      echo '{"event":"before","session":"s1","tool":"ls","args":{}}' | owl hook stream
    """
    sys.exit(run_hook(host))  # Not click's exit code 2, which blocks every call.
