"""Check file operations against the home and the hosts' settings. Paths are compared, never opened."""

import os
import re
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Final

WRITES_HOME: Final = "write to the ledger's home"
READS_SECRETS: Final = "read the ledger's secrets"
REMOVES_HOOK: Final = "remove the ledger's hook"

_SECRET_PATHS: Final = ("signing.key", "dashboard.json", "background/outbox.json", "hosts/team/token")
SECRET_FILES: Final = ("signing.key", "dashboard.json", "outbox.json", "team/token")
_PLUGIN_DIRECTORIES: Final = (
    "/.openclaw/",
    "/.gemini/extensions/",
    "/opencode/plugins/",
    "/.pi/agent/extensions/",
    "/.ows/",
)
_USER_SETTINGS: Final = (
    ".claude/settings.json",
    ".codex/hooks.json",
    ".codex/config.toml",
    ".gemini/settings.json",
    ".gemini/extensions/extension-enablement.json",
    ".openclaw/openclaw.json",
    ".config/opencode/plugins/owl-ledger.js",
    ".pi/agent/extensions/owl-ledger",
)
SETTINGS_FILES: Final = (*_USER_SETTINGS, ".claude/settings.local.json")
_BEFORE_EVENTS: Final = ("PreToolUse", "BeforeTool")
_LEDGER_VARIABLES: Final = ("OWL_HOME", "OWL_INSTALL_HOME", "OWL_SERVER", "OWL_TOKEN", "OWL_DATABASE_URL")
# Text without any of these does not affect the hook.
_HOOK_WORDS: Final = ("owl", "hook", "plugins", "tooluse", "beforetool", "aftertool", "trusted_hash")
_HOOKS_DISABLED: Final = (
    r"disableallhooks['\"\]]{0,2}[:=]true"
    r"|(?<![a-z])(?:codex_)?hooks=false"
    r"|(?:hooksconfig|plugins|owl-ledger)['\"\]]{0,2}(?::\{[^{}]{0,200}?|\.)enabled['\"]?[:=]false"
    r"|(?:disabled|deny)['\"]?[:=]\[[^\]]{0,2000}owl-ledger"
    r"|pre_tool_use[^\[]{0,200}enabled=false"
)
_MAX_PATH: Final = 4096
UNKNOWN_DIRECTORY: Final = "/(unknown)" * 16  # Deep, so that `..` stays inside it.

PathComponents = list[str]


class ProtectedPaths:
    """Resolves paths against a call's working directory. Each `check_` method returns a restricted action or None."""

    def __init__(self, home: str, directory: str) -> None:
        self._user_home = os.path.expanduser("~")
        self._home = home
        self.working_directory = UNKNOWN_DIRECTORY
        self._homes = [self._split_path(home), self._split_path("~/.config/owl")]
        self._settings = [self._split_path(f"~/{name}") for name in _USER_SETTINGS]
        if directory:
            self.change_directory(directory)

    def change_directory(self, directory: str) -> None:
        self.working_directory = self._normalize_path(directory)[:_MAX_PATH]

    def is_in_home(self, path: str) -> bool:
        parts = self._split_path(path)
        is_default = "/.config/owl/" in self._normalize_path(path)  # In any user's home directory.
        return is_default or any(len(parts) >= len(home) and _has_common_prefix(parts, home) for home in self._homes)

    def is_home(self, path: str) -> bool:
        return self.is_in_home(path) and not self.is_in_home(f"{path}/..")

    def is_settings_file(self, path: str) -> bool:
        end = self._split_path(path)[-2:]
        return len(end) == 2 and any(_has_common_prefix(end, name.split("/")) for name in SETTINGS_FILES)

    def check_read(self, path: str) -> str | None:
        parts = self._split_path(path)
        for secret in (name.split("/") for name in _SECRET_PATHS):
            if _has_common_prefix(parts[::-1], secret[::-1]) and self.is_in_home(path + "/.." * len(secret)):
                return READS_SECRETS
        return None

    def check_change(self, path: str) -> str | None:
        """Check any modification of `path`."""
        if self.is_in_home(path):
            return WRITES_HOME
        full = self._normalize_path(path)
        if "/.ows/keys/" in full or "/.ows/policies/owl-ledger.json/" in full:  # A key lists its policies.
            return REMOVES_HOOK
        is_in_host = any(directory in full for directory in _PLUGIN_DIRECTORIES)
        is_plugin = is_in_host and ("/owl-ledger/" in full or "/owl-ledger.js/" in full) and "/skills/" not in full
        return REMOVES_HOOK if is_plugin or full.endswith("/bin/owl-ledger/") else None

    def check_removal(self, path: str) -> str | None:
        """Check the recursive removal of `path`."""
        parts = self._split_path(path)
        if any(_has_common_prefix(parts, home) for home in self._homes):
            return WRITES_HOME
        return (
            REMOVES_HOOK if any(_has_common_prefix(parts, file) for file in self._settings) else self.check_change(path)
        )

    def check_overwrite(self, path: str, content: str | None) -> str | None:
        """`content` is None where the call doesn't show it."""
        parts = self._split_path(path)
        is_user_settings = any(len(parts) == len(file) and _has_common_prefix(parts, file) for file in self._settings)
        if is_user_settings and not _has_hook(parts[-1], content or ""):
            return REMOVES_HOOK
        return self.check_edit(path, "", content or "")

    def check_edit(self, path: str, old: str, new: str) -> str | None:
        if self.is_settings_file(path) and (
            has_hook_disabling_setting(new) > has_hook_disabling_setting(old) or _is_hook_removed(old, new)
        ):
            return REMOVES_HOOK
        return self.check_change(path)

    def _normalize_path(self, path: str) -> str:
        return "/".join(("", *self._split_path(path), ""))

    def _split_path(self, path: str) -> PathComponents:
        path = path[:_MAX_PATH].removeprefix("file://")
        if path.startswith("$"):
            path = self._expand_variable(path)
        if path.startswith("~"):
            path = f"{self._user_home}/{path.partition('/')[2]}"
        # macOS file systems are case-insensitive.
        return [
            part for part in os.path.normpath(os.path.join(self.working_directory, path)).lower().split("/") if part
        ]

    def _expand_variable(self, path: str) -> str:
        if path.startswith("${"):
            variable, _, rest = path[2:].rpartition("}") if ":-$" in path else path[2:].partition("}")
        else:
            variable = "".join(takewhile(lambda letter: letter.isalnum() or letter == "_", path[1:]))
            rest = path[1 + len(variable) :]
        variables = {
            "OWL_HOME": self._home,
            "HOME": "~",
            "PWD": ".",
            "XDG_CONFIG_HOME": "~/.config",
            "CLAUDE_CONFIG_DIR": "~/.claude",
            "CODEX_HOME": "~/.codex",
        }
        return variables.get(variable.partition(":")[0], UNKNOWN_DIRECTORY) + rest


def _has_common_prefix(patterns: PathComponents, names: PathComponents) -> bool:
    """Return whether the glob path `patterns` equals `names` or is its ancestor or descendant."""
    return all(
        pattern == name or (any(marker in pattern for marker in "*?[") and _match_glob(pattern, name))
        for pattern, name in zip(patterns, names, strict=False)
    )


def _match_glob(pattern: str, name: str) -> bool:
    return len(pattern) < 256 and pattern.startswith(".") == name.startswith(".") and fnmatchcase(name, pattern)


def has_hook_disabling_setting(text: str) -> bool:
    return re.search(_HOOKS_DISABLED, "".join(text.lower().replace("\\", "").split())) is not None


def has_hook_keyword(text: str) -> bool:
    lower = text.lower()
    return any(word in lower for word in _HOOK_WORDS)


def _has_hook(name: str, content: str) -> bool:
    if name == "config.toml":  # Codex skips a hook whose hash isn't here.
        return "trusted_hash" in content
    if name == "openclaw.json":
        return "owl-ledger" in content
    return " hook " in content and "owl-ledger" in content and any(event in content for event in _BEFORE_EVENTS)


def _is_hook_removed(old: str, new: str) -> bool:
    if any(old.count(name) != new.count(name) for name in _LEDGER_VARIABLES):
        return True
    if any(
        old.count(marker) > new.count(marker) for marker in ("trusted_hash", *(f'{name}"' for name in _BEFORE_EVENTS))
    ):
        return True
    if '"hooks": {' in old and '"hooks"' not in new and '"hooks": {}' not in old:
        return True
    hook_strings = {text for text in old.split('"') if "owl-ledger" in text and "(" not in text and "mcp__" not in text}
    strings = new.split('"')
    return len(hook_strings) > 100 or any(old.split('"').count(text) > strings.count(text) for text in hook_strings)
