import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

import json5
import pytest

from tests.support.builders import list_payments
from tests.support.cli import run_cli
from tests.support.hooks import TRANSFER
from tests.support.requirements import BIN, require_shared_directory

SETTINGS = {
    "claude-code": ".claude/settings.json",
    "gemini-cli": ".gemini/settings.json",
    "codex": ".codex/hooks.json",
    "openclaw": ".openclaw/openclaw.json",
}
USER_HOOK = {"matcher": "Bash", "hooks": [{"type": "command", "command": "lint.sh"}]}
USER_SETTINGS = {"theme": "é", "hooks": {"PreToolUse": [USER_HOOK], "Stop": []}, "plugins": {"allow": ["voice"]}}

pytestmark = pytest.mark.usefixtures("isolated_environment")


def write_user_file(name, text):
    path = Path.home() / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def read_user_files():
    return {path: path.read_bytes() for path in Path.home().rglob("*") if path.is_file()}


def install_host(host):
    return run_cli("install", host)


@pytest.mark.parametrize("host", SETTINGS)
def test_install_is_idempotent_and_reversible(host):
    path = write_user_file(
        SETTINGS[host], "\ufeff" + json.dumps(USER_SETTINGS, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    )
    path.chmod(0o640)
    original = read_user_files()

    install_host(host)
    settings, installed = json.loads(path.read_bytes()), read_user_files()
    assert (settings["theme"], settings["hooks"]["PreToolUse"][0]) == ("é", USER_HOOK)
    assert settings["plugins"]["allow"] == (["voice", "owl-ledger"] if host == "openclaw" else ["voice"])
    assert installed[path.with_name(path.name + ".owl-backup")] == original[path]
    assert any(file.name == "SKILL.md" for file in installed)
    assert path.stat().st_mode & 0o777 == 0o640

    install_host(host)
    assert read_user_files() == installed
    run_cli("uninstall", host)
    assert read_user_files() == original


@pytest.mark.parametrize("host", SETTINGS)
def test_uninstall_deletes_created_files(host):
    install_host(host)
    assert (Path.home() / SETTINGS[host]).stat().st_mode & 0o777 == 0o600
    run_cli("uninstall")
    assert read_user_files() == {}


def test_uninstall_preserves_later_edits():
    path = write_user_file(SETTINGS["gemini-cli"], '{\n  // Mine.\n  "theme": "dark"\n}\n')
    install_host("gemini-cli")
    assert "// Mine." in path.read_text()
    path.write_text(path.read_text().replace("dark", "light"))
    run_cli("uninstall", "gemini-cli")
    assert path.read_text() == '{\n  // Mine.\n  "theme": "light"\n}\n'


@pytest.mark.parametrize(
    ("host", "text", "cause"),
    [
        ("claude-code", '{"a": 1,}', "line 1"),
        ("claude-code", "[]", "one JSON object"),
        ("claude-code", '{"hooks": []}', '"hooks" must be an object'),
        ("codex", '{"hooks": {"Stop": {}}}', '"Stop" must be a list'),
        ("gemini-cli", '// Mine.\n{"a": ', "line 2"),
        ("openclaw", "{plugins: ", "can't be parsed"),
        ("openclaw", "{plugins: 3}", '"plugins" must be an object'),
    ],
)
def test_invalid_settings_are_rejected_without_writes(host, text, cause):
    path = write_user_file(SETTINGS[host], text)
    process = run_cli("install", host, exit_code=None)
    assert process.returncode == 1
    assert str(path) in process.stderr
    assert cause in process.stderr
    assert read_user_files() == {path: text.encode()}


def test_install_preserves_symlink():
    target = write_user_file("dotfiles/claude.json", "{}")
    link = Path.home() / SETTINGS["claude-code"]
    link.parent.mkdir()
    link.symlink_to(target)
    install_host("claude-code")
    assert link.is_symlink()
    assert f"{BIN}/owl-ledger hook claude-code" in target.read_text()


def test_install_replaces_stale_hook():
    old = {"hooks": [{"type": "command", "command": "'/gone away/owl-ledger' hook claude-code"}]}
    path = write_user_file(SETTINGS["claude-code"], json.dumps({"hooks": {"PreToolUse": [old, USER_HOOK]}}))
    install_host("claude-code")
    groups = json.loads(path.read_text())["hooks"]["PreToolUse"]
    commands = [group["hooks"][0]["command"] for group in groups]
    assert [f"{BIN}/owl-ledger hook claude-code" in command for command in commands] == [True, False, True]
    assert groups[1] == USER_HOOK  # Codex trusts a hook by its index.


def test_install_all_continues_after_failure():
    assert "No agent host" in run_cli("install", exit_code=None).stderr
    write_user_file(SETTINGS["claude-code"], "{broken")
    gemini = write_user_file(SETTINGS["gemini-cli"], "")
    process = run_cli("install", exit_code=None)
    assert (process.returncode, "owl budget set" in process.stdout) == (1, True)
    assert "BeforeTool" in json.loads(gemini.read_text())["hooks"]
    assert not (Path.home() / ".codex").exists()


def test_host_is_selected_by_name_or_program():
    assert "Claude Code: installed" in install_host("Claude").stdout
    process = run_cli("install", "cursor", exit_code=None)
    assert (process.returncode, "owl mcp proxy" in process.stderr) == (2, True)


def test_missing_codex_program_requires_manual_trust():
    assert "not guarded until you type /hooks" in install_host("codex").stdout
    process = run_cli("doctor", exit_code=None)
    assert (process.returncode, "not trusted" in process.stdout, "/hooks" in process.stdout) == (1, True, True)
    key = f"{Path.home() / SETTINGS['codex']}:pre_tool_use:0:0"
    write_user_file(".codex/config.toml", f'[hooks.state."{key}"]\ntrusted_hash = "sha256:1"\n')
    assert "could not be asked" in run_cli("doctor").stdout


@pytest.mark.parametrize(
    ("host", "event", "paying_tools", "other_tools"),
    [
        ("claude-code", "PreToolUse", ["Bash", "PowerShell", "mcp__a__b"], ["Read", "Edit", "Write", "Skill"]),
        ("codex", "PreToolUse", ["Bash", "mcp__a__b"], ["apply_patch", "view_image", "Batch", "memory"]),
        ("gemini-cli", "BeforeTool", ["run_shell_command", "mcp_a_b"], ["read_file", "replace", "write_file"]),
    ],
)
def test_missing_program_blocks_only_tools_that_can_pay(host, event, paying_tools, other_tools):
    install_host(host)
    groups = json.loads((Path.home() / SETTINGS[host]).read_text())["hooks"][event]
    for tool in paying_tools + other_tools:
        (hook,) = (group["hooks"][0] for group in groups if re.search(group["matcher"], tool))
        command = hook["command"].replace(str(BIN), str(Path.home()))
        process = subprocess.run(["/bin/sh", "-c", command], capture_output=True, text=True)
        assert (process.returncode == 2) == (f"owl install {host}" in process.stderr) == (tool in paying_tools)
        assert host != "gemini-cli" or process.returncode <= 2


@pytest.mark.parametrize("host", ["claude-code", "codex", "gemini-cli"])
def test_installed_hook_uses_recorded_home_without_environment(host, monkeypatch, tmp_path):
    monkeypatch.setenv("OWL_HOME", str(tmp_path / "it's a home"))
    install_host(host)
    run_cli("freeze")
    event = "BeforeTool" if host == "gemini-cli" else "PreToolUse"
    command = json.loads((Path.home() / SETTINGS[host]).read_text())["hooks"][event][0]["hooks"][0]["command"]
    payload = json.dumps({"hook_event_name": event, "tool_name": "mcp_wallet_send_usdc", "tool_input": TRANSFER})
    environment = {"HOME": str(Path.home()), "OWL_HOOK_WORKER": "0"}
    process = subprocess.run(command, shell=True, input=payload, env=environment, capture_output=True, text=True)
    assert "frozen" in process.stdout


@pytest.fixture
def spend_ledger_log():
    write_user_file(SETTINGS["openclaw"], "{plugins: {entries: {'spend-ledger': {enabled: true}}}} // Mine.")
    log = (require_shared_directory() / "originals/transactions.jsonl").read_bytes().decode()
    return write_user_file(".openclaw/workspace/skills/spend-ledger/data/transactions.jsonl", log)


def is_spend_ledger_enabled():
    return json5.loads((Path.home() / SETTINGS["openclaw"]).read_text())["plugins"]["entries"]["spend-ledger"][
        "enabled"
    ]


def test_non_interactive_install_only_reports_spend_ledger(spend_ledger_log):
    message = install_host("openclaw").stdout
    assert f"owl import {spend_ledger_log}" in message
    assert is_spend_ledger_enabled()
    assert list_payments() == []


def test_install_reports_spend_ledger_log_variable(monkeypatch):
    monkeypatch.setenv("SPEND_LEDGER_LOG", "/srv/old.jsonl")
    assert "owl import /srv/old.jsonl" in install_host("claude-code").stdout


def run_in_terminal(*args, inputs):
    master, slave = os.openpty()
    with subprocess.Popen([BIN / "owl", *args], stdin=slave, stdout=slave, stderr=slave) as process:
        os.close(slave)
        os.write(master, "".join(line + "\n" for line in inputs).encode())
        output = b""
        try:
            while chunk := os.read(master, 4096):
                output += chunk
        except OSError:  # EIO: the child closed the pseudoterminal.
            pass
    os.close(master)
    assert process.returncode == 0, output
    return output.decode()


def test_interactive_install_imports_and_disables_spend_ledger(spend_ledger_log):
    log = spend_ledger_log.read_bytes()
    run_in_terminal("install", "openclaw", inputs=["y", "y", "", "", "n"])
    assert len(list_payments()) == 25
    assert not is_spend_ledger_enabled()
    assert spend_ledger_log.read_bytes() == log


def test_interactive_install_prompts_for_missing_settings(home):
    inputs = ["lots", "20 USD", "nonsense", "json://127.0.0.1:9/hook", "n"]
    run_in_terminal("install", "claude-code", inputs=inputs)
    (budget,) = json.loads(run_cli("budget", "list", "--json").stdout)
    assert (budget["name"], budget["rates"]) == ("20 USD a day", {"USDC": "1", "USDT": "1"})
    assert tomllib.loads((home / "config.toml").read_text()) == {"alert_urls": ["json://127.0.0.1:9/hook"]}
    output = run_in_terminal("install", "claude-code", inputs=["n"])
    assert ("budget" in output, "alerts" in output, "community" in output) == (False, False, True)


@pytest.mark.parametrize(
    ("host", "directory"), [("opencode", ".config/opencode/plugins"), ("pi", ".pi/agent/extensions")]
)
def test_plugin_install_is_idempotent_and_reversible(host, directory):
    write_user_file(f"{directory}/other.js", "")
    original = read_user_files()
    install_host(host)
    assert "nothing was changed" in install_host(host).stdout
    write_user_file(f"{directory}/owl-ledger/index.js", "")
    assert f"owl install {host}" in run_cli("doctor", exit_code=1).stdout
    run_cli("uninstall", host)
    assert read_user_files() == original
