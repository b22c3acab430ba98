"""Find and disable Spend Ledger's OpenClaw plugin."""

import os
import shlex
from pathlib import Path
from typing import Final, NamedTuple

from owl_ledger.hosts.setup.installer import Diagnostic
from owl_ledger.hosts.setup.openclaw import OpenClawInstaller, is_plugin_enabled
from owl_ledger.hosts.setup.settings_file import ensure_section
from owl_ledger.model.json_codec import JsonObject, get_object, get_string

PLUGIN_NAME: Final = "spend-ledger"


class SpendLedgerInstallation(NamedTuple):
    data_files: list[Path]  # Arguments for `owl import`.
    is_enabled: bool


def _get_log_override() -> Path | None:
    log = os.environ.get("SPEND_LEDGER_LOG")
    return Path(log).expanduser() if log else None


def check_log_variable() -> list[Diagnostic]:
    if not (log := _get_log_override()):
        return []
    text = f"SPEND_LEDGER_LOG is set, but {log} is neither read nor written: the ledger is in OWL_HOME."
    return [
        Diagnostic("warning", "Spend Ledger", text, f"owl import {shlex.quote(str(log))} && unset SPEND_LEDGER_LOG")
    ]


def find_installation(host: OpenClawInstaller) -> SpendLedgerInstallation | None:
    settings = host.settings.read()
    plugins = get_object(settings, "plugins")
    directories = [
        directory for directory in _list_candidate_directories(host, settings) if _is_spend_ledger(directory)
    ]
    if not directories and PLUGIN_NAME not in get_object(plugins, "entries"):
        return None
    files = [
        directory / "data" / name for directory in directories for name in ("transactions.jsonl", "tracked-tools.json")
    ]
    logs = [log for log in (_get_log_override(), *files) if log and log.is_file() and log.stat().st_size]
    return SpendLedgerInstallation(
        list(dict.fromkeys(log.resolve() for log in logs)), is_plugin_enabled(plugins, PLUGIN_NAME)
    )


def disable_plugin(host: OpenClawInstaller) -> None:
    """Disable the plugin and its skill, which would direct the agent to the old log."""

    def disable_entries(settings: JsonObject) -> None:
        for kind in ("plugins", "skills"):
            entries = ensure_section(ensure_section(settings, kind, {}), "entries", {})
            ensure_section(entries, PLUGIN_NAME, {})["enabled"] = False

    host.settings.apply_edit(disable_entries)


def _list_candidate_directories(host: OpenClawInstaller, settings: JsonObject) -> list[Path]:
    plugins = get_object(settings, "plugins")
    load_paths = get_object(plugins, "load").get("paths")
    candidates = [get_string(get_object(get_object(plugins, "installs"), PLUGIN_NAME), "installPath")]
    candidates += [path for path in load_paths if isinstance(path, str)] if isinstance(load_paths, list) else []
    workspace = (
        get_string(get_object(get_object(settings, "agents"), "defaults"), "workspace") or host.directory / "workspace"
    )
    roots = (
        host.directory / "extensions",
        host.directory / "skills",
        Path(workspace, "skills"),
        Path("~/.agents/skills"),
    )
    candidates += [str(root / PLUGIN_NAME) for root in roots]
    return [Path(os.path.expanduser(path)) for path in candidates if path]


def _is_spend_ledger(directory: Path) -> bool:
    manifest = directory / "openclaw.plugin.json"
    return (directory.name == PLUGIN_NAME and directory.is_dir()) or (
        manifest.is_file() and f'"{PLUGIN_NAME}"'.encode() in manifest.read_bytes()
    )
