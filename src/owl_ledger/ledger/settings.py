"""Read `config.toml`. Spending limits are ledger entries, not settings."""

import os
from hashlib import sha256
from typing import Any, Final, NamedTuple
lazy import re
lazy import tomllib
lazy from datetime import tzinfo
lazy from zoneinfo import ZoneInfo

from owl_ledger.model.errors import ConfigurationError

# These settings change decisions. A command stores them in the ledger's state, so that all servers agree.
LEDGER_SETTINGS: Final = ("timezone", "repeat_tools", "repeat_services")
LEDGER_SETTINGS_KEY: Final = "settings"


class Settings(NamedTuple):
    """Field names are the keys of `config.toml`."""

    timezone: str = ""  # Empty for the machine's time zone.
    repeat_tools: tuple[str, ...] = ()
    repeat_services: tuple[str, ...] = ()
    alert_urls: tuple[str, ...] = ()
    community_patterns: bool = False
    clawrouter_log: bool = True
    home_currency: str = ""
    public_url: str = ""

    @property
    def zone(self) -> tzinfo | None:
        return ZoneInfo(self.timezone) if self.timezone else None

    def apply_overrides(self, values: dict[str, Any]) -> Settings:
        if not values:
            return self
        return self._replace(**{name: _validate_value(name, value, "ledger") for name, value in values.items()})


_TYPE_DESCRIPTIONS: Final = {str: "a quoted string", bool: "true or false", tuple: 'a list of strings, such as ["a"]'}
_FORMATS: Final = {
    "home_currency": (r"[A-Z][A-Z0-9]{2,4}", "a currency code such as USD"),
    "public_url": (
        r"https?://([A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?/?",
        "an origin such as https://owl.example",
    ),
}
_DEFAULT_SETTINGS: Final = Settings()
_cache: dict[str, tuple[str, Settings]] = {}


def get_file_version(path: str) -> str:
    """Return a string that changes whenever the file does, or "" if it is missing."""
    # This runs for every payment, and `os.access` is several times as fast as catching FileNotFoundError.
    if not os.access(path, os.F_OK, follow_symlinks=False):
        return ""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise ConfigurationError(f"{path} can't be read: {error}.") from None
    return f"{status.st_ino}-{status.st_mtime_ns}-{status.st_size}"


def read_settings_text(path: str) -> str:
    try:
        with open(path, encoding="utf-8") as file:
            return file.read().removeprefix("\ufeff")
    except FileNotFoundError:
        return ""
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"{path} can't be read: {error}.") from None


def load_settings(path: str) -> Settings:
    """The result is cached until the file changes, so a change reaches running processes."""
    version = get_file_version(path)
    if not version:
        return _DEFAULT_SETTINGS
    if path not in _cache or _cache[path][0] != version:
        _cache[path] = (version, validate_settings(parse_toml(read_settings_text(path), path), path))
    return _cache[path][1]


def parse_toml(text: str, path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigurationError(f"{path} is not valid TOML: {error}.") from None


def validate_settings(values: dict[str, Any], path: str) -> Settings:
    settings = Settings(**{name: _validate_value(name, value, path) for name, value in values.items()})
    try:
        _ = settings.zone
    except KeyError, ValueError, OSError:
        raise ConfigurationError(
            f"{path}: timezone {settings.timezone!r} is not a time zone. Use a name such as Europe/Berlin."
        ) from None
    return settings


def _validate_value(name: str, value: Any, path: str) -> Any:
    """Messages omit `value`, because an alert URL is a secret."""
    if name not in Settings._fields:
        raise ConfigurationError(f"{path}: {name!r} is not a setting. The settings are {', '.join(Settings._fields)}.")
    expected_type = type(Settings._field_defaults[name])
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = tuple(value)
    if not isinstance(value, expected_type):
        raise ConfigurationError(f"{path}: {name} must be {_TYPE_DESCRIPTIONS[expected_type]}.")
    if value and name in _FORMATS and not re.fullmatch(_FORMATS[name][0], value):
        raise ConfigurationError(f"{path}: {name} must be {_FORMATS[name][1]}.")
    return value


def compute_destination_id(url: str) -> str:
    return sha256(url.encode(errors="replace")).hexdigest()[:8]


def mask_destination(url: str) -> str:
    scheme, separator, _ = url.partition("://")
    has_scheme = separator and scheme.isascii() and scheme.isalnum() and len(scheme) <= 20
    return f"{scheme.lower() if has_scheme else '?'}://… ({compute_destination_id(url)})"
