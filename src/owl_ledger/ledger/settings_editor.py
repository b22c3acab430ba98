"""Update settings, preserving the comments in `config.toml`. An invalid file is never written."""

import fcntl
import os
from collections.abc import Callable
from typing import Any

lazy import tomlkit

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.ledger.settings import (
    LEDGER_SETTINGS,
    LEDGER_SETTINGS_KEY,
    Settings,
    mask_destination,
    parse_toml,
    read_settings_text,
    validate_settings,
)
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.store.files import write_atomically
from owl_ledger.store.state import load_state

SettingValue = str | bool | list[str]


@operation("agent", name="shown_settings")
def get_masked_settings(context: LedgerContext) -> JsonObject:
    return {name: _mask_setting(name, value) for name, value in context.load_settings()._asdict().items()}


def _mask_setting(name: str, value: Any) -> SettingValue:
    if name == "alert_urls":
        return [mask_destination(url) for url in value]
    return list(value) if isinstance(value, tuple) else value


@operation("owner", name="set_setting")
def set_setting(context: LedgerContext, name: str, value: SettingValue) -> None:
    """Change one setting, and append a signed entry."""
    update_setting(context, name, lambda _: value)


def update_setting(context: LedgerContext, name: str, transform: Callable[[Any], SettingValue]) -> None:
    """Replace a setting with `transform(old_value)`, under a lock on the home."""
    path = context.home.config
    lock = os.open(context.home.create_directory(), os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        text = read_settings_text(path)
        file_values = parse_toml(text, path)
        with context.open_transaction() as transaction:
            stored = load_state(transaction.db, LEDGER_SETTINGS_KEY, "community_patterns")
            ledger_values = stored.get(LEDGER_SETTINGS_KEY, {})
            old_value = (Settings._field_defaults | file_values | ledger_values).get(name)
            value = transform(old_value)
            validate_settings({**file_values, name: value}, path)
            document = tomlkit.parse(text)
            document[name] = value
            try:
                data = tomlkit.dumps(document).encode()
            except UnicodeEncodeError:
                raise InvalidInputError(f"The value of {name} is not valid Unicode.") from None
            state: JsonObject = {}
            if name in LEDGER_SETTINGS and ledger_values.get(name) != value:
                state[LEDGER_SETTINGS_KEY] = {**ledger_values, name: value}
            if name == "community_patterns" and not value and stored.get(name):
                state[name] = []  # An empty list changes the patterns' version, which a deleted key would not.
            if state or value != old_value:
                log_owner_action(transaction, "setting", state, name=name, value=_mask_setting(name, value))
            write_atomically(os.path.realpath(path), data)
    finally:
        os.close(lock)
