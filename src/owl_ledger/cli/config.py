"""`owl config`: show and change the settings."""

import click

from owl_ledger.cli.output import add_json_option, print_json, print_line
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.settings import LEDGER_SETTINGS, Settings, parse_toml, read_settings_text
from owl_ledger.model.errors import UsageError
from owl_ledger.model.json_codec import encode_json
lazy from owl_ledger.ledger.settings_editor import get_masked_settings, set_setting


@click.group("config")
def config_group() -> None:
    """Show and change settings, such as the time zone."""


@config_group.command("show")
@add_json_option
@click.pass_obj
def show_settings(context: LedgerContext, as_json: bool) -> None:
    """Show every setting. Alert addresses are shown without their secrets."""
    settings = get_masked_settings(context)
    if as_json:
        print_json(settings)
        return
    for name, value in settings.items():
        print_line(f"{name} = {encode_json(value)}")
    if not context.server_url:
        file_values = parse_toml(read_settings_text(context.home.config), context.home.config)
        for name in LEDGER_SETTINGS:
            if file_values.get(name, settings[name]) != settings[name]:
                print_line(f"# The ledger's {name} overrides the one in config.toml. Change it with `owl config set`.")


@config_group.command("set")
@click.argument("name", type=click.Choice(Settings._fields), metavar="NAME")
@click.argument("arguments", metavar="VALUE...", nargs=-1, required=True)
@click.pass_obj
def change_setting(context: LedgerContext, name: str, arguments: tuple[str, ...]) -> None:
    """Change a setting. A list takes several values, and "" empties it.

    \b
      owl config set timezone Europe/Berlin
      owl config set repeat_tools price_feed poll_quote
      owl config set clawrouter_log false
    """
    if name == "alert_urls":
        raise UsageError("Change alert addresses with `owl alerts add` and `owl alerts remove`, which check them.")
    value = _parse_value(name, arguments)
    if name == "home_currency":
        value = str(value).upper()
    set_setting(context, name, value)
    print_line(f"{name} = {encode_json(value)}")


def _parse_value(name: str, arguments: tuple[str, ...]) -> str | bool | list[str]:
    default = Settings._field_defaults[name]
    if isinstance(default, tuple):
        if arguments[0].startswith("["):
            raise UsageError(f"Give the values of {name} one after another, without brackets.")
        return [item.strip() for argument in arguments for item in argument.split(",") if item.strip()]
    if len(arguments) > 1:
        raise UsageError(f"{name} takes one value.")
    return click.BOOL.convert(arguments[0], None, None) if isinstance(default, bool) else arguments[0].strip()


@config_group.command("path")
@click.pass_obj
def print_settings_path(context: LedgerContext) -> None:
    """Print where the settings file is."""
    print_line(context.home.config)
