import json
import os
import time
from pathlib import Path
from unittest import mock

import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.detect import engine
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.model.call import Call
from tests.support.cli import run_cli
from tests.support.hooks import TRANSFER, send_hook_events
from tests.support.requirements import BIN

pytestmark = pytest.mark.usefixtures("isolated_environment")


def collect_problems():
    """Return warnings and failures by subject. Each must have a fix, and the exit code must match."""
    process = run_cli("doctor", "--json", exit_code=None)
    findings = [finding for finding in json.loads(process.stdout)["findings"] if finding["level"] != "ok"]
    assert all(finding["fix"] for finding in findings)
    assert process.returncode == any(finding["level"] == "failure" for finding in findings)
    return {finding["subject"]: f"{finding['level']}: {finding['text']} {finding['fix']}" for finding in findings}


@pytest.fixture
def settings_path():
    run_cli("install", "claude-code")
    run_cli("budget", "set", "20", "USDC", "--per", "day")
    send_hook_events("claude-code", {"hook_event_name": "Stop"})
    return Path.home() / ".claude/settings.json"


def test_suggested_fixes_clear_all_diagnostics():
    assert collect_problems()["Hosts"].startswith("failure")
    (Path.home() / ".claude").mkdir()
    assert collect_problems()["Claude Code"].endswith("not guarded. owl install claude-code")
    run_cli("install")
    found = collect_problems()
    assert found["Claude Code"].startswith("warning: Installed, but its hook has never fired")
    assert found["Budget"].startswith("warning: There is no budget")
    run_cli("budget", "set", "20", "USDC", "--per", "day")
    send_hook_events("claude-code", {"hook_event_name": "Stop"})
    assert collect_problems() == {}
    assert "last fired at" in run_cli("doctor").stdout


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (str(BIN), "/gone", "/gone/python, which is missing"),
        ("owl_ledger/hosts ", "owl_ledger/gone ", "gone, which is missing"),
        ('"PostToolUseFailure"', '"Other"', "misses some or all of: PostToolUseFailure"),
        ('"onFailure": "block"', '"onFailure": "continue"', "outdated"),
        ("^(?!Bash|", "^(?!Read|Bash|", "misses some or all of: PreToolUse"),
        ('{\n  "hooks"', '{"disableAllHooks": true, "hooks"', "disabled"),
        ('"hooks"', "hooks", "can't be parsed"),
    ],
)
def test_broken_hook_is_failure(settings_path, old, new, message):
    settings_path.write_text(settings_path.read_text().replace(old, new))
    finding = collect_problems()["Claude Code"]
    assert finding.startswith("failure")
    assert message in finding


def test_install_repairs_modified_openclaw_plugin(settings_path):
    run_cli("install", "openclaw")
    (Path.home() / ".openclaw/extensions/owl-ledger/index.js").write_text("export default {}")
    assert collect_problems()["OpenClaw"].startswith("failure")
    run_cli("install", "openclaw")
    assert collect_problems()["OpenClaw"].startswith("warning: Installed")


def test_missing_results_are_reported_by_tool(settings_path):
    with LedgerClient(clock=lambda: time.time() - 3600) as ledger:
        ledger.before(Call("send_usdc", TRANSFER, "s1", "c1"))
    found = collect_problems()
    assert "send_usdc (1)" in found["Results"]
    assert "owl spend review" in found["Payments"]


def test_failed_verification_is_reported_until_next_success(settings_path, home):
    with LedgerClient() as ledger:
        log_payment(ledger.context, {"service": {"name": "Acme"}, "amount": {"value": "5", "currency": "USDC"}})
    lines = home / "data/transactions.jsonl"
    written = lines.read_bytes()
    lines.write_bytes(written.replace(b'"5"', b'"1"'))
    run_cli("verify", exit_code=None)
    assert collect_problems()["Ledger"].startswith("failure: It failed its last verification")
    lines.write_bytes(written)
    run_cli("verify")
    assert collect_problems() == {}


def test_reports_file_modes_shadowed_command_and_corruption(settings_path, home, tmp_path, monkeypatch):
    (home / "signing.key").chmod(0o644)
    (home / "ledger.db").write_bytes(b"not a database" * 1000)
    (tmp_path / "owl").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{BIN}")
    found = collect_problems()
    assert found["Files"].endswith(f"chmod go-rwx {home}/signing.key")
    assert str(tmp_path / "owl") in found["Command"]
    assert found["Ledger"].startswith("failure: Every payment is being denied")


@pytest.mark.parametrize(
    ("host", "title", "path", "event"),
    [
        ("claude-code", "Claude Code", ".claude/settings.json", "PreToolUse"),
        ("gemini-cli", "Gemini CLI", ".gemini/settings.json", "BeforeTool"),
    ],
)
def test_fail_open_installation_is_reported_until_reinstalled(host, title, path, event):
    run_cli("install", host)
    settings = json.loads((Path.home() / path).read_text())
    settings["hooks"][event] = [{"hooks": [{"type": "command", "command": f"{BIN}/owl-ledger hook {host}"}]}]
    (Path.home() / path).write_text(json.dumps(settings))
    assert collect_problems()[title].startswith("failure: The hook is outdated")
    run_cli("install", host)
    assert collect_problems()[title].startswith("warning: Installed")


def test_worker_that_cannot_start_is_failure_until_it_starts(settings_path, home, monkeypatch, tmp_path):
    (home / "config.toml").write_text('alert_urls = ["json://127.0.0.1:9/"]')
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'background' in sys.orig_argv: os.write(2, b'No module named apprise'); os._exit(1)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "cannot start, so no alert is sent. No module named apprise" in collect_problems()["Worker"]
    monkeypatch.delenv("PYTHONPATH")
    assert "Worker" not in collect_problems()


def test_detection_error_is_reported_without_call_data(settings_path):
    with mock.patch.object(engine, "run_call_detectors", side_effect=KeyError("hunter2")):
        send_hook_events("stream", {"event": "before", "tool": "send_usdc", "args": TRANSFER})
    problem = collect_problems()["Errors"]
    assert "KeyError at " in problem and "hunter2" not in problem


def test_observe_mode_unmatched_budget_and_invalid_rule_are_reported(settings_path, home):
    run_cli("observe")
    run_cli("budget", "set", "5", "USDC", "--per", "day", "--agent", "byuer")
    (home / "rules").mkdir()
    (home / "rules/shop.toml").write_text("name = ")
    problems = collect_problems()
    assert "owl enforce" in problems["Guard"] and "byuer" in problems["Budget scope"]
    assert problems["Rules"].startswith(f"failure: {home}/rules/shop.toml")
