"""The command table of `owl`. Each command's module is imported on use."""

from importlib import import_module
from typing import Final

import click

from owl_ledger.ledger.context import LedgerContext

# Each section of the help, with each command's module and function.
COMMANDS: Final = {
    "See what happened": {
        "spend": "spend:spend",
        "ledger": "activity:ledger_group",
        "dashboard": "dashboard:dashboard_group",
        "demo": "demo:run_demo",
    },
    "Answer the guard": {
        "resolve": "review:resolve_payment",
        "approve": "review:approve_call",
        "reject": "review:reject_call",
        "dismiss": "review:dismiss_tool",
    },
    "Set limits": {
        "budget": "policy:budget_group",
        "limits": "policy:limits_group",
        "policy": "policy_file:policy_group",
        "freeze": "policy:freeze_payments",
        "unfreeze": "policy:unfreeze_payments",
        "observe": "policy:start_observing",
        "enforce": "policy:start_enforcing",
        "shop": "review:set_merchant_ownership",
        "alerts": "alerts:alerts_group",
        "patterns": "patterns:patterns",
        "config": "config:config_group",
    },
    "Connect agents": {
        "run": "run:run_program",
        "install": "install:install_hosts",
        "uninstall": "install:uninstall_hosts",
        "doctor": "install:run_doctor",
        "hook": "install:handle_hook",
        "mcp": "mcp:serve_mcp",
    },
    "Prove and keep": {
        "verify": "integrity:run_verify",
        "checkpoint": "integrity:print_checkpoint",
        "key": "integrity:print_key",
        "receipt": "integrity:print_receipt",
        "repair": "integrity:run_repair",
        "backup": "integrity:run_backup",
        "restore": "integrity:run_restore",
    },
    "Move in and close the books": {
        "import": "imports:import_history",
        "reconcile": "reconcile:reconcile_ledger",
        "rate": "rates:rate_commands",
        "close": "close:run_close",
    },
    "Run a team's ledger": {
        "serve": "server:serve_ledger",
        "token": "server:token_group",
        "migrate": "server:migrate_ledger",
    },
}
_COMMAND_PATHS: Final = {name: path for section in COMMANDS.values() for name, path in section.items()} | {
    "background": "alerts:run_background_worker"
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name for section in COMMANDS.values() for name in section]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMAND_PATHS:
            return None
        module, function = _COMMAND_PATHS[cmd_name].split(":")
        command: click.Command = getattr(import_module(f"owl_ledger.cli.{module}"), function)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in COMMANDS.items():
            commands = {name: self.get_command(ctx, name) for name in section}
            with formatter.section(title):
                formatter.write_dl(
                    [(name, command.get_short_help_str(66)) for name, command in commands.items() if command]
                )


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="owl-ledger", prog_name="owl-ledger")
@click.pass_context
def main(context: click.Context) -> None:
    """A payment guard and tamper-evident ledger for AI agents.

    The ledger is in $OWL_HOME, or else ~/.config/owl.
    """
    context.obj = context.with_resource(LedgerContext())
