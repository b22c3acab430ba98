"""The overhead of each entry point: hook processes against a bare Python start, and persistent processes."""

import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.timing import (
    BIN,
    build_environment,
    format_duration,
    measure_medians,
    report_row,
    report_slowdown,
    run_command,
)
from owl_ledger.hosts.hook_worker import build_client_prefix

_WARMUP_ROUNDS, _ROUNDS = 10, 40
_numbers = itertools.count(1)
_LOG = "".join(
    f"commit {number:040x}\nDate:   Mon Mar 2 10:0{number}\n\n    Tidy the parser\n\n" for number in range(3)
)
# Each host's names: its shell tool, and its events before and after.
_HOSTS = {
    "claude-code": ("Bash", "PreToolUse", "PostToolUse"),
    "codex": ("Bash", "PreToolUse", "PostToolUse"),
    "gemini-cli": ("run_shell_command", "BeforeTool", "AfterTool"),
}
_ECHO_SERVER = """
import json, sys
for line in sys.stdin:
    result = {"content": [{"type": "text", "text": "three notes found"}]}
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": result}), flush=True)
"""


def _make_ordinary_command() -> tuple[str, str]:
    return "git log -n 5 | head", _LOG


def _make_payment_command() -> tuple[str, str]:
    number = next(_numbers)
    charge = {"id": f"ch_{os.urandom(12).hex()}", "object": "charge", "amount": 100 + number, "currency": "usd"}
    command = f"curl -s https://api.stripe.com/v1/charges -u $KEY: -d amount={100 + number} -d currency=usd"
    return command, json.dumps({**charge, "status": "succeeded", "paid": True})


def _make_hook_workloads(
    host: str, make_command: Callable[[], tuple[str, str]], env: Mapping[str, str]
) -> dict[str, Callable[[], None]]:
    tool, before, after = _HOSTS[host]
    hook_command = [*build_client_prefix(), BIN / "owl-ledger", "hook", host]
    event: dict[str, object] = {}

    def run_before() -> None:
        command, output = make_command()
        response = {"claude-code": {"stdout": output}, "codex": output, "gemini-cli": {"llmContent": output}}[host]
        event.update(session_id="s1", tool_use_id=f"c{next(_numbers)}", tool_name=tool, tool_input={"command": command})
        decision = run_command(hook_command, env, json.dumps({**event, "hook_event_name": before}).encode())
        assert b"deny" not in decision, decision
        event["tool_response"] = response

    def run_after() -> None:
        run_command(hook_command, env, json.dumps({**event, "hook_event_name": after}).encode())
        del event["tool_response"]

    return {"before": run_before, "after": run_after}


def measure_hooks(directory: Path) -> None:
    ordinary, payment = ("an ordinary Bash call", _make_ordinary_command), ("a payment by curl", _make_payment_command)
    cases = [(host, *ordinary, True, 1) for host in _HOSTS] + [("claude-code", *payment, True, 1)]
    cases += [("claude-code", *ordinary, False, 3.2), ("claude-code", *payment, False, 5.2)]
    for index, (host, name, make_command, has_worker, target) in enumerate(cases):
        with TemporaryDirectory() as runtime_directory:  # A worker exits when its socket is deleted.
            env = build_environment(directory / f"hook-{index}")
            env |= {"XDG_RUNTIME_DIR": runtime_directory, "OWL_HOOK_WORKER": str(int(has_worker))}
            workloads = _make_hook_workloads(host, make_command, env)
            workloads["bare"] = lambda env=env: run_command([sys.executable, "-c", "pass"], env)
            measure_medians(workloads, _WARMUP_ROUNDS - 1)
            times = measure_medians(workloads, _ROUNDS - 1)
        label = f"{host} hook{'' if has_worker else ' without the worker'}"
        for phase in ("before", "after"):
            report_slowdown(f"{label}, {phase} {name}", times[phase], "`python -c pass`", times["bare"], target)
        if make_command is _make_payment_command:
            records = json.loads(run_command(["owl", "spend", "list", "--json", "-n", "1000"], env))
            assert len(records) == _WARMUP_ROUNDS + _ROUNDS, "the hooks did not record every payment"


def _start_line_process(
    command: Sequence[object], env: Mapping[str, str]
) -> tuple[subprocess.Popen[bytes], Callable[[object], bytes]]:
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env)

    def send_message(message: object) -> bytes:
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()
        return process.stdout.readline()

    return process, send_message


def measure_persistent_processes(directory: Path) -> None:
    env, server = build_environment(directory / "long-lived"), [sys.executable, "-c", _ECHO_SERVER]
    commands = (["owl", "hook", "stream"], server, ["owl", "mcp", "proxy", "--", *server])
    processes, (stream, direct, proxied) = zip(
        *(_start_line_process(command, env) for command in commands), strict=True
    )

    def call_through_stream() -> None:
        call = {
            "session": "s1",
            "call_id": f"c{next(_numbers)}",
            "tool": "exec",
            "args": {"command": _make_ordinary_command()[0]},
        }
        assert b"allow" in stream({"event": "before", **call})
        stream({"event": "after", **call, "result": _LOG})

    def call_tool(send_message: Callable[[object], bytes]) -> None:
        params = {"name": "search_notes", "arguments": {"query": f"owls {next(_numbers)}"}}
        assert b"three notes" in send_message(
            {"jsonrpc": "2.0", "id": next(_numbers), "method": "tools/call", "params": params}
        )

    contenders = {
        "stream": call_through_stream,
        "direct": lambda: call_tool(direct),
        "proxied": lambda: call_tool(proxied),
    }
    times = measure_medians(contenders, 15, 200)
    for process in processes:
        process.communicate()
    report_row("`owl hook stream` (OpenClaw), both sides of an ordinary call", format_duration(times["stream"]))
    added = times["proxied"] - times["direct"]
    beside = f"the server alone: {format_duration(times['direct'])}"
    report_row("MCP proxy, added to an ordinary call", format_duration(added), beside, "", "under 1 ms", added < 0.001)


def measure_javascript_client(directory: Path) -> None:
    times = json.loads(run_command(["node", "clients/js/test/benchmark.js"], build_environment(directory / "js")))
    ordinary, payment = times["ordinary_ms"] / 1000, times["payment_ms"] / 1000
    report_row(
        "JavaScript client, an ordinary call", format_duration(ordinary), "", "", "under 0.5 ms", ordinary < 0.0005
    )
    report_row("JavaScript client, a payment", format_duration(payment))
