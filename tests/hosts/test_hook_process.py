"""Exit codes, output and imports of the hook process."""

import json
import resource
import subprocess
import sys
import time

import apsw
import pytest

from tests.support.builders import list_activity
from tests.support.cli import run_cli
from tests.support.hooks import TRANSFER, send_hook_events
from tests.support.requirements import BIN, require_available

COMMAND_HOSTS = ("claude-code", "codex", "gemini-cli")
HOSTS = (*COMMAND_HOSTS, "openclaw", "stream")


def make_before_event(host, tool, args):
    if host == "stream":
        return {"event": "before", "session": "s", "tool": tool, "args": args}
    if host == "openclaw":
        return {"hook": "before_tool_call", "event": {"toolName": tool, "params": args}, "ctx": {"sessionKey": "s"}}
    name = "BeforeTool" if host == "gemini-cli" else "PreToolUse"
    return {"hook_event_name": name, "session_id": "s", "tool_name": tool, "tool_input": args}


def parse_denial_reason(stdout):
    """Return the denial reason from any host's response format, or None."""
    answer = json.loads(stdout or "{}")
    answer = answer.get("hookSpecificOutput", answer)
    if answer.get("block") or "deny" in (answer.get("decision"), answer.get("permissionDecision")):
        return answer.get("reason") or answer.get("blockReason") or answer["permissionDecisionReason"]
    assert answer in ({}, {"decision": "allow"})
    return None


@pytest.mark.parametrize("host", COMMAND_HOSTS)
@pytest.mark.parametrize("payload", ["", "{", "[]", "{}", '{"hook_event_name": "PreToolUse BeforeTool", '])
def test_invalid_payload_exits_1(host, payload, home):
    process = run_cli("hook", host, stdin=payload, exit_code=None)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert not home.exists()


def test_unknown_host_exits_1():
    assert run_cli("hook", "claude", stdin="{}", exit_code=None).returncode == 1


@pytest.mark.parametrize("host", COMMAND_HOSTS)
def test_allowed_call_prints_nothing(host):
    assert send_hook_events(host, make_before_event(host, "send_usdc", TRANSFER)) == []


@pytest.mark.parametrize("host", ["codex", "gemini-cli", "openclaw"])
def test_non_interactive_denial_names_approve_command(host):
    run_cli("budget", "set", "1", "USDC", "--per", "day")
    (answer,) = send_hook_events(host, make_before_event(host, "send_usdc", TRANSFER))
    assert "owl approve " in parse_denial_reason(json.dumps(answer))


def test_cursor_payload_is_ignored():
    payload = {"hook_event_name": "preToolUse", "cursor_version": "3.1", "tool_name": "Shell", "tool_input": {}}
    process = run_cli("hook", "claude-code", stdin="\ufeff" + json.dumps(payload))
    assert (process.stdout, process.stderr, list_activity()) == ("", "", [])


@pytest.mark.parametrize("fault", ["corrupt", "locked", "read-only", "full"])
def test_unavailable_ledger_denies_only_paying_calls(fault, home):
    send_hook_events("stream", {"event": "after", "tool": "read"})
    wrapper, limit_file_size = [], None
    if fault == "corrupt":
        (home / "ledger.db").write_bytes(b"not a database" * 1000)
    elif fault == "locked":
        lock = apsw.Connection(str(home / "ledger.db"))
        lock.execute("BEGIN EXCLUSIVE")
    elif fault == "read-only":  # File modes do not restrict root; a read-only mount does.
        require_available(subprocess.run(["unshare", "-rm", "true"]).returncode == 0, "mount namespaces")
        wrapper = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$OWL_HOME" "$OWL_HOME" && exec "$@"', "sh"]
    else:

        def limit_file_size():
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    start_time, pipe, runs = time.monotonic(), subprocess.PIPE, []
    for host in HOSTS:
        for tool, args in (("send_usdc", TRANSFER), ("Bash", {"command": "ls"})):
            command = [*wrapper, BIN / "owl-ledger", "hook", host]
            process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, preexec_fn=limit_file_size
            )
            process.stdin.write(json.dumps(make_before_event(host, tool, args)))
            process.stdin.close()
            runs.append((host, tool, process))

    for host, tool, process in runs:
        with process:
            reason, errors = parse_denial_reason(process.stdout.read()), process.stderr.read()
        assert process.returncode == 0, errors
        assert "Traceback" not in errors
        assert (reason and "could not be recorded" in reason) if tool == "send_usdc" else reason is None, host
    assert time.monotonic() - start_time < 30  # The installed hook timeout.


@pytest.mark.parametrize("host", COMMAND_HOSTS)
def test_ordinary_call_avoids_slow_imports(host):
    send_hook_events("stream", {"event": "after", "tool": "read"})
    slow_modules = {"click", "msgspec", "dataclasses", "tomllib", "logging", "tree_sitter", "nacl", "json5"}
    slow_modules |= {"json", "re", "owl_ledger.model.record"}
    first = make_before_event(host, "Bash", {"command": "ls -la"})
    second = first | {"hook_event_name": "AfterTool" if host == "gemini-cli" else "PostToolUse", "tool_response": "a"}
    for event in (first, second):
        command = [sys.executable, "-X", "importtime", BIN / "owl-ledger", "hook", host]
        report = subprocess.run(command, input=json.dumps(event), capture_output=True, text=True, check=True).stderr
        imported = {line.rpartition("|")[2].strip() for line in report.splitlines()}
        assert "apsw" in imported
        assert imported & slow_modules == set()


def test_stalled_gemini_hook_exits_before_host_timeout():
    script = (
        "import time; from owl_ledger.hosts import gemini_cli, hook; hook._WATCHDOG_SECONDS = 0.1\n"
        "gemini_cli.handle_event = lambda *_: time.sleep(30); hook.run_hook('gemini-cli')"
    )
    event = json.dumps(make_before_event("gemini-cli", "send_usdc", TRANSFER))
    process = subprocess.run([sys.executable, "-c", script], input=event, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (1, "", "")
