"""Installers for the hosts that run a command on each event."""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from owl_ledger.hosts.hook import INSTALL_HOME_VARIABLE
from owl_ledger.hosts.hook_worker import build_client_prefix
from owl_ledger.hosts.setup import codex_trust
from owl_ledger.hosts.setup.installer import PROGRAM, Diagnostic, HostInstaller, find_owl_program, get_env_path
from owl_ledger.hosts.setup.json_editor import strip_comments
from owl_ledger.hosts.setup.settings_file import (
    SettingsFile,
    delete_files,
    ensure_section,
    find_stale_files,
    read_resource,
    write_files,
)
from owl_ledger.model.json_codec import Json, JsonObject, get_object, get_string
from owl_ledger.store.home import Home


class HookInstaller(HostInstaller):
    """`tool_event` has two hooks with disjoint matchers: if Owl Ledger fails, only tools that can pay are blocked."""

    events: ClassVar[tuple[str, ...]]
    tool_event: ClassVar[str] = "PreToolUse"
    paying_matcher: ClassVar[str]
    other_matcher: ClassVar[str]
    blocking_options: ClassVar[JsonObject] = {"onFailure": "block"}  # Also covers a timeout.
    timeout: ClassVar[int] = 30
    command_suffix: ClassVar[str] = ""
    activation_hint = "It takes effect in the next session."
    settings: SettingsFile

    def is_installed(self) -> bool:
        return any(self._find_owl_hooks(self.settings.read()))

    def install(self) -> list[str]:
        changes = []
        if self.settings.install_edit(self._add_hooks, self._remove_hooks):
            changes.append(f"Added the hooks to {self.settings.path}, for the ledger in {Home().path}.")
        return changes + [f"Wrote {path}." for path in write_files(self._build_files())]

    def uninstall(self) -> bool:
        has_reverted = self.settings.revert_edit(self._add_hooks, self._remove_hooks)
        return delete_files(self._build_files(), self.directory) or has_reverted

    def find_problems(self) -> list[Diagnostic]:
        installed = list(self._find_owl_hooks(self.settings.read()))
        programs = sorted({self._parse_program(hook) for _, _, hook in installed})
        problems = [problem for program in programs for problem in self.check_program(program)]
        hooks = {(event, _get_matcher(group)): hook for event, group, hook in installed if not hook.get("async")}
        has_both_matchers = {(self.tool_event, self.paying_matcher), (self.tool_event, self.other_matcher)} <= set(
            hooks
        )
        covered = {event for event, matcher in hooks if not matcher} | {self.tool_event if has_both_matchers else ""}
        if missing := [event for event in self.events if event not in covered]:
            problems.append(self.build_failure(f"The hook misses some or all of: {', '.join(missing)}."))
        paying_hook = hooks.get((self.tool_event, self.paying_matcher), {})
        command = get_string(paying_hook, "command")
        is_current = command.startswith(INSTALL_HOME_VARIABLE) and " -S -c " in command and "exit 2" in command
        if not is_current or not self.blocking_options.items() <= paying_hook.items():
            problems.append(self.build_failure("The hook is outdated: if it crashes, a payment may run unguarded."))
        elif self._parse_program(paying_hook):
            assignment, interpreter, *words = shlex.split(command)
            client_directory = words[words.index("hook") - 2]
            problems += self.check_home(assignment.partition("=")[2])
            for path in (interpreter, client_directory):
                if not os.path.exists(path):
                    problems.append(self.build_failure(f"The hook needs {path}, which is missing."))
        if changed := find_stale_files(self._build_files()):
            text = f"Missing, changed or from another installation: {', '.join(map(str, changed))}."
            problems.append(Diagnostic("warning", self.title, text, f"owl install {self.name}"))
        return problems

    def is_owl_hook(self, hook: Json) -> bool:
        return bool(self._parse_program(hook))

    def _build_files(self) -> dict[Path, str]:
        return {self.directory / "skills" / PROGRAM / "SKILL.md": read_resource("skill/SKILL.md")}

    def _parse_program(self, hook: Json) -> str:
        try:
            words = shlex.split(get_string(hook, "command"))
        except ValueError:
            return ""
        for index, word in enumerate(words):
            if Path(word).name in (PROGRAM, "owl") and words[index + 1 : index + 3] == ["hook", self.name]:
                return word
        return ""

    def _find_owl_hooks(self, settings: JsonObject) -> Iterator[tuple[str, JsonObject, JsonObject]]:
        for event, groups in get_object(settings, "hooks").items():
            for group in groups if isinstance(groups, list) else ():
                hooks = group.get("hooks") if isinstance(group, dict) else None
                if isinstance(hooks, list):
                    yield from ((event, group, hook) for hook in hooks if self.is_owl_hook(hook))

    def _build_hook(self, *, is_blocking: bool) -> JsonObject:
        arguments = [*build_client_prefix(), find_owl_program(), "hook", self.name]
        command = f"{INSTALL_HOME_VARIABLE}={shlex.quote(Home().path)} {shlex.join(arguments)}"
        if not is_blocking:
            return {"type": "command", "command": command + self.command_suffix, "timeout": self.timeout}
        message = (
            "Owl Ledger failed, so tools that can pay are blocked. The owner can reinstall it and run "
            f"owl install {self.name}, or remove the owl-ledger hooks from {self.settings.path}."
        )
        command += f" || {{ echo {shlex.quote(message)} >&2; exit 2; }}"
        return {"type": "command", "command": command, "timeout": self.timeout, **self.blocking_options}

    def _build_hooks(self, event: str) -> dict[str, JsonObject]:
        """Return the hooks of `event` by matcher. An empty matcher matches every tool."""
        hook = self._build_hook(is_blocking=event == "PreSkillShellCommand")
        if event != self.tool_event:
            return {"": hook}
        return {self.paying_matcher: self._build_hook(is_blocking=True), self.other_matcher: hook}

    def _add_hooks(self, settings: JsonObject) -> None:
        """Update existing hooks in place and append the rest: Codex identifies a trusted hook by its index."""
        missing = {event: self._build_hooks(event) for event in self.events}
        for event, group, hook in list(self._find_owl_hooks(settings)):
            expected, matcher = missing.get(event, {}), _get_matcher(group)
            if matcher not in expected and self.paying_matcher in expected and len(group["hooks"]) == 1:
                matcher = group["matcher"] = self.paying_matcher
            if matcher in expected:
                hook.clear()
                hook.update(expected.pop(matcher))
            else:
                _remove_hook(settings, event, group, hook)
        for event, hooks in missing.items():
            for matcher, hook in hooks.items():
                groups = ensure_section(ensure_section(settings, "hooks", {}), event, [])
                groups.append({"matcher": matcher, "hooks": [hook]} if matcher else {"hooks": [hook]})

    def _remove_hooks(self, settings: JsonObject) -> None:
        for event, group, hook in list(self._find_owl_hooks(settings)):
            _remove_hook(settings, event, group, hook)


def _get_matcher(group: JsonObject) -> str:
    matcher = get_string(group, "matcher")
    return "" if matcher in ("*", ".*") else matcher


def _remove_hook(settings: JsonObject, event: str, group: JsonObject, hook: JsonObject) -> None:
    group["hooks"] = [other for other in group["hooks"] if other is not hook]
    events = settings["hooks"]
    if not group["hooks"]:
        events[event] = [other for other in events[event] if other is not group]
    if not events[event]:
        del events[event]
    if not events:
        del settings["hooks"]


class ClaudeCodeInstaller(HookInstaller):
    name, title, program = "claude-code", "Claude Code", "claude"
    events = (
        "UserPromptSubmit",
        "PreToolUse",
        "PreSkillShellCommand",
        "PostToolUse",
        "PostToolUseFailure",
        "PostToolBatch",
        "Stop",
        "SessionEnd",
    )
    paying_matcher = "^(Bash|PowerShell|Monitor|REPL|mcp__)"
    other_matcher = "^(?!Bash|PowerShell|Monitor|REPL|mcp__)"

    def __init__(self) -> None:
        self.directory = get_env_path("CLAUDE_CONFIG_DIR", Path.home() / ".claude")
        self.settings = SettingsFile(self.directory / "settings.json")

    def find_problems(self) -> list[Diagnostic]:
        project = [SettingsFile(Path.cwd() / ".claude" / name) for name in ("settings.json", "settings.local.json")]
        return super().find_problems() + [
            self.build_failure("All hooks are disabled.", f'Remove "disableAllHooks" from {file.path}')
            for file in dict.fromkeys([self.settings, *project])
            if file.read().get("disableAllHooks")
        ]


class CodexInstaller(HookInstaller):
    name, title, program = "codex", "Codex CLI", "codex"
    events = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")
    paying_matcher = "^(Bash|mcp_)"
    other_matcher = "^([^Bm]|B[^a]|Ba[^s]|Bas[^h]|m[^c]|mc[^p]|mcp[^_])"  # Rust's regex has no lookahead.
    _MANUAL_TRUST_STEP = "type /hooks in Codex and trust the owl-ledger hooks"

    def __init__(self) -> None:
        self.directory = get_env_path("CODEX_HOME", Path.home() / ".codex")
        self.settings = SettingsFile(self.directory / "hooks.json")
        self._config = self.directory / "config.toml"

    def install(self) -> list[str]:
        codex_trust.read_config(self._config)  # Reject an invalid file before any write.
        changes = super().install()
        if codex_trust.trust_hooks(self._config, self._list_loaded_hooks() or []):
            changes.append(f"Marked these hooks, and no others, as trusted in {self._config}.")
        return changes

    def uninstall(self) -> bool:
        if self.is_installed():
            codex_trust.remove_trust(self._config, self._list_loaded_hooks() or [])
        return super().uninstall()

    def find_problems(self) -> list[Diagnostic]:
        problems, loaded = super().find_problems(), self._list_loaded_hooks()
        if loaded is None:
            if self._has_trust_entry():
                text = "`codex` could not be asked whether the hooks are still trusted."
                problems.append(Diagnostic("warning", self.title, text, "Put codex on the PATH"))
        elif not loaded:
            fix = f"Remove `hooks = false` from [features] in {self._config}, or update Codex"
            problems.append(self.build_failure("Codex does not load the hooks.", fix))
        elif not all(map(codex_trust.is_trusted, loaded)):
            fix = f"Run `owl install codex`, or {self._MANUAL_TRUST_STEP}"
            problems.append(self.build_failure("Codex skips the hooks: they are not trusted.", fix))
        return problems

    def get_manual_step(self) -> str:
        """Only `codex` computes a hook's hash, and Codex's app and editor extension do not put it on the PATH."""
        return "" if self._has_trust_entry() or self._list_loaded_hooks() is not None else self._MANUAL_TRUST_STEP

    def _list_loaded_hooks(self) -> list[JsonObject] | None:
        loaded = codex_trust.list_hooks(self.directory)
        if loaded is None:
            return None
        owl_hooks = [hook for hook in loaded if self.is_owl_hook(hook)]
        return [
            hook for hook in owl_hooks if Path(get_string(hook, "sourcePath")).resolve() == self.settings.path.resolve()
        ]

    def _has_trust_entry(self) -> bool:
        state = get_object(get_object(codex_trust.read_config(self._config), "hooks"), "state")
        return any(key.startswith(f"{self.settings.path}:pre_tool_use:") for key in state)


class GeminiCliInstaller(HookInstaller):
    name, title, program = "gemini-cli", "Gemini CLI", "gemini"
    events = ("BeforeAgent", "BeforeTool", "AfterTool", "AfterAgent", "SessionEnd")
    tool_event = "BeforeTool"
    paying_matcher = "^(run_shell_command|mcp_|discovered_tool_)"
    other_matcher = "^(?!run_shell_command|mcp_|discovered_tool_)"
    blocking_options: ClassVar[JsonObject] = {}
    timeout = 30_000  # Milliseconds.
    command_suffix = " || exit 1"  # A higher code denies the call, as "command not found" would.

    def __init__(self) -> None:
        self.directory = get_env_path("GEMINI_CLI_HOME", Path.home()) / ".gemini"
        self.settings = SettingsFile(self.directory / "settings.json", lambda text: json.loads(strip_comments(text)))

    def _build_files(self) -> dict[Path, str]:
        """In an untrusted directory only an extension's hooks run. Elsewhere, identical hooks run once."""
        extension, hooks = self.directory / "extensions" / PROGRAM, dict[str, Json]()
        self._add_hooks(hooks)
        return super()._build_files() | {
            extension / "gemini-extension.json": json.dumps({"name": PROGRAM, "version": "1"}) + "\n",
            extension / "hooks" / "hooks.json": json.dumps(hooks, indent=2) + "\n",
        }

    def find_problems(self) -> list[Diagnostic]:
        hooks_config = get_object(self.settings.read(), "hooksConfig")
        disabled = hooks_config.get("disabled")
        is_disabled = isinstance(disabled, list) and any(self.is_owl_hook({"command": name}) for name in disabled)
        if hooks_config.get("enabled") is False or is_disabled:
            fix = f'Remove the setting from "hooksConfig" in {self.settings.path}'
            return [*super().find_problems(), self.build_failure("The hook is disabled.", fix)]
        return super().find_problems()
