"""Installers for the hosts that load a JavaScript plugin. `hosts/js` links to its sources in clients/js."""

import json
import os
import shutil
from pathlib import Path
from typing import ClassVar, Final

from owl_ledger.hosts.hook import INSTALL_HOME_VARIABLE
from owl_ledger.hosts.setup.installer import PROGRAM, Diagnostic, HostInstaller, find_owl_program, get_env_path
from owl_ledger.hosts.setup.settings_file import delete_files, find_stale_files, read_resource, read_text, write_files
from owl_ledger.model.json_codec import JsonObject, get_object, get_string
from owl_ledger.store.home import Home

_CLIENT_FILES: Final = ("src/http.js", "src/json.js", "src/ledger.js", "src/subprocess.js", "plugins/support.js")


class PluginInstaller(HostInstaller):
    """The plugin is a copy, so that it still blocks payments if this package is removed."""

    activation_hint = "It takes effect in the next session."
    plugins_directory_name: ClassVar[str] = "extensions"
    package_fields: ClassVar[JsonObject] = {}

    @property
    def plugin_directory(self) -> Path:
        return self.directory / self.plugins_directory_name / PROGRAM

    def is_installed(self) -> bool:
        return self.plugin_directory.is_dir()

    def install(self) -> list[str]:
        launch = {"command": find_owl_program(), "env": {INSTALL_HOME_VARIABLE: Home().path}}
        files = self._build_files() | {self.plugin_directory / "launch.json": json.dumps(launch, indent=2) + "\n"}
        change = f"Wrote the plugin to {self.plugin_directory}, for the ledger in {Home().path}."
        return [change] if write_files(files) else []

    def uninstall(self) -> bool:
        was_installed = self.plugin_directory.is_dir()
        delete_files(self._build_files() | {self.plugin_directory / "launch.json": ""}, self.directory)
        shutil.rmtree(self.plugin_directory, ignore_errors=True)  # Files of other versions.
        return was_installed

    def find_problems(self) -> list[Diagnostic]:
        try:
            launch = json.loads(read_text(self.plugin_directory / "launch.json") or "")
        except ValueError:
            launch = {}
        if not get_string(launch, "command") or find_stale_files(self._build_files()):
            return [self.build_failure("The plugin's files are missing, changed or from another version.")]
        installed_home = get_string(get_object(launch, "env"), INSTALL_HOME_VARIABLE)
        return self.check_program(launch["command"]) + self.check_home(installed_home)

    def _get_skills_directory(self) -> Path:
        return self.directory / "skills"

    def _build_files(self) -> dict[Path, str]:
        entry_point = f"plugins/{self.name}.js"
        package = {"name": PROGRAM, "version": "0.1.0", "private": True, "type": "module", **self.package_fields}
        files = {name: read_resource(f"js/{name}") for name in (*_CLIENT_FILES, entry_point)}
        files["index.js"] = f'export {{ default }} from "./{entry_point}";\n'
        files["package.json"] = json.dumps(package, indent=2) + "\n"
        skill = {self._get_skills_directory() / PROGRAM / "SKILL.md": read_resource("skill/SKILL.md")}
        return {self.plugin_directory / name: text for name, text in files.items()} | skill


class OpenCodeInstaller(PluginInstaller):
    name, title, program = "opencode", "OpenCode", "opencode"
    plugins_directory_name = "plugins"

    def __init__(self) -> None:
        self.directory = get_env_path("XDG_CONFIG_HOME", Path.home() / ".config") / "opencode"

    def find_problems(self) -> list[Diagnostic]:
        if os.environ.get("OPENCODE_PURE", "").lower() in ("1", "true"):
            return [self.build_failure("OPENCODE_PURE disables all plugins.", "unset OPENCODE_PURE")]
        return super().find_problems()

    def _build_files(self) -> dict[Path, str]:
        """OpenCode loads only the files at the top of its plugins directory."""
        loader = f'export {{ default }} from "./{PROGRAM}/index.js";\n'
        return super()._build_files() | {self.plugin_directory.with_suffix(".js"): loader}


class PiInstaller(PluginInstaller):
    name, title, program = "pi", "Pi", "pi"

    def __init__(self) -> None:
        self.directory = get_env_path("PI_CODING_AGENT_DIR", Path.home() / ".pi/agent")

    def is_present(self) -> bool:
        """Other programs are named `pi` too."""
        return self.directory.is_dir()
