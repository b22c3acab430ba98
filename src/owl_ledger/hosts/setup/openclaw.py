"""The installer of OpenClaw's plugin, which must also be enabled in openclaw.json."""

import json
import os
from pathlib import Path
from typing import ClassVar, Final

import json5

from owl_ledger.hosts.setup.installer import PROGRAM, Diagnostic, get_env_path
from owl_ledger.hosts.setup.plugin_installers import PluginInstaller
from owl_ledger.hosts.setup.settings_file import SettingsFile, ensure_section
from owl_ledger.model.json_codec import Json, JsonObject, get_object

_MANIFEST: Final = {
    "id": PROGRAM,
    "name": "Owl Ledger",
    "description": "Records the agent's payments and blocks duplicates.",
    "activation": {"onStartup": True},
    "skills": ["./skills"],
    "configSchema": {"type": "object", "additionalProperties": False, "properties": {}},
}


class OpenClawInstaller(PluginInstaller):
    name, title, program = "openclaw", "OpenClaw", "openclaw"
    activation_hint = "It takes effect when the gateway next starts: openclaw gateway restart"
    package_fields: ClassVar[JsonObject] = {"openclaw": {"extensions": ["./index.js"]}}

    def __init__(self) -> None:
        profile = os.environ.get("OPENCLAW_PROFILE", "default")
        name = ".openclaw" if profile in ("", "default") else f".openclaw-{profile}"
        self.directory = get_env_path("OPENCLAW_STATE_DIR", get_env_path("OPENCLAW_HOME", Path.home()) / name)
        self.settings = SettingsFile(
            get_env_path("OPENCLAW_CONFIG_PATH", self.directory / "openclaw.json"), json5.loads
        )

    def is_installed(self) -> bool:
        return PROGRAM in get_object(get_object(self.settings.read(), "plugins"), "entries")

    def install(self) -> list[str]:
        self.settings.validate_edit(_enable_plugin)
        changes = super().install()
        if self.settings.install_edit(_enable_plugin, _remove_plugin):
            changes.append(f"Enabled it in {self.settings.path}, with access to the user's request.")
        return changes

    def uninstall(self) -> bool:
        return self.settings.revert_edit(_enable_plugin, _remove_plugin) | super().uninstall()

    def find_problems(self) -> list[Diagnostic]:
        plugins = get_object(self.settings.read(), "plugins")
        if plugins.get("enabled") is False:
            fix = f"Set plugins.enabled to true in {self.settings.path}"
            return [self.build_failure("All plugins are disabled.", fix)]
        if not is_plugin_enabled(plugins, PROGRAM):
            return [self.build_failure("The plugin is disabled.")]
        return super().find_problems()

    def _get_skills_directory(self) -> Path:
        return self.plugin_directory / "skills"

    def _build_files(self) -> dict[Path, str]:
        manifest = {self.plugin_directory / "openclaw.plugin.json": json.dumps(_MANIFEST, indent=2) + "\n"}
        return super()._build_files() | manifest


def is_plugin_enabled(plugins: JsonObject, plugin: str) -> bool:
    allowed = _get_plugin_list(plugins, "allow")
    return (
        get_object(get_object(plugins, "entries"), plugin).get("enabled") is not False
        and plugin not in _get_plugin_list(plugins, "deny")
        and (not allowed or plugin in allowed)
    )


def _get_plugin_list(plugins: JsonObject, key: str) -> list[Json]:
    names = plugins.get(key)
    return names if isinstance(names, list) else []


def _enable_plugin(settings: JsonObject) -> None:
    plugins = ensure_section(settings, "plugins", {})
    entry = ensure_section(ensure_section(plugins, "entries", {}), PROGRAM, {})
    entry["enabled"] = True
    ensure_section(entry, "hooks", {})["allowConversationAccess"] = True
    if (allowed := _get_plugin_list(plugins, "allow")) and PROGRAM not in allowed:
        allowed.append(PROGRAM)
    if PROGRAM in _get_plugin_list(plugins, "deny"):
        plugins["deny"].remove(PROGRAM)


def _remove_plugin(settings: JsonObject) -> None:
    plugins = get_object(settings, "plugins")
    # Keep the last item: an empty list allows every plugin.
    if PROGRAM in (allowed := _get_plugin_list(plugins, "allow")) and len(allowed) > 1:
        allowed.remove(PROGRAM)
    if get_object(plugins, "entries").pop(PROGRAM, None) is not None and not plugins["entries"]:
        del plugins["entries"]
        if not plugins:
            del settings["plugins"]
