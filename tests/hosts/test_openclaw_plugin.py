"""The plugin under Node, with the real subprocess and a stub host."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.cli import run_cli
from tests.support.hooks import DUPLICATE, PAID, TRANSFER, read_amounts
from tests.support.requirements import BIN, require_available

NODE = shutil.which("node")
HOST = """
const { default: plugin } = await import(PLUGIN);
const hooks = {}, warnings = [], replies = [];
for (const _ of [1, 2]) {
  plugin.register({ on: (name, handler) => (hooks[name] = handler), logger: { error: (text) => warnings.push(text) } });
}
const ctx = { sessionKey: "agent:main:main", sessionId: "s" };
const call = (toolCallId) => ({ toolName: "send_usdc", params: TRANSFER, toolCallId });
const before = async (id) => replies.push((await hooks.before_tool_call(call(id), ctx)) ?? null);
const after = (id, details) =>
  hooks.after_tool_call({ ...call(id), result: { content: [{ text: PAID }], details } }, ctx);
"""


@pytest.fixture
def plugin_directory(isolated_environment):
    run_cli("install", "openclaw")
    return Path.home() / ".openclaw/extensions/owl-ledger"


def run_plugin(plugin, script):
    node = require_available(NODE, "Node.js")
    names = {"PLUGIN": str(plugin / "index.js"), "TRANSFER": TRANSFER, "PAID": PAID}
    source = "".join(f"const {name} = {json.dumps(value)};" for name, value in names.items()) + HOST + script
    source += ";console.log(JSON.stringify([replies, warnings]));"
    process = subprocess.run([node, "--input-type=module", "-e", source], capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def set_launcher(plugin, shell):
    script = plugin / "launch.sh"
    script.write_text(f"#!/bin/sh\n{shell}\n")
    script.chmod(0o755)
    (plugin / "launch.json").write_text(json.dumps({"command": str(script)}))


def test_unawaited_result_precedes_next_call(plugin_directory):
    script = "await before('a'); const value = {n: 1n}; value.self = value; after('a', value); await before('b')"
    (first, second), warnings = run_plugin(plugin_directory, script)
    assert (first, second["block"], warnings) == (None, True, [])
    assert second["blockReason"].startswith(DUPLICATE)
    assert read_amounts() == [("5", "confirmed")]


def test_killed_subprocess_is_restarted_without_data_loss(plugin_directory):
    set_launcher(plugin_directory, f'echo $$ > {plugin_directory}/pid; exec {BIN}/owl-ledger "$@"')
    kill = f"process.kill(Number((await import('node:fs')).readFileSync('{plugin_directory}/pid')), 'SIGKILL');"
    (_, second), _ = run_plugin(plugin_directory, f"await before('a'); {kill} after('a'); await before('b');")
    assert second["blockReason"].startswith(DUPLICATE)
    assert read_amounts() == [("5", "confirmed")]


def test_result_is_recorded_after_host_exit(plugin_directory):
    fifo = plugin_directory / "process"
    set_launcher(plugin_directory, f'{BIN}/owl-ledger "$@" 2>/dev/null; echo > {fifo}')
    os.mkfifo(fifo)
    script = "await before('a'); hooks.agent_end({}, ctx); after('a'); console.log('[0, 0]'); process.exit(0);"
    run_plugin(plugin_directory, script)
    fifo.read_text()  # Waits for the stream's end.
    assert read_amounts() == [("5", "confirmed")]


@pytest.mark.parametrize("fault", ["no program", "no interpreter", "no package", "no launch file"])
def test_missing_program_blocks_only_tools_that_can_pay(plugin_directory, fault):
    set_launcher(plugin_directory, "echo 'No module named owl_ledger' >&2; exit 1")
    if fault == "no interpreter":
        (plugin_directory / "launch.sh").write_text(f"#!{plugin_directory}/python\n")
    elif fault != "no package":
        (plugin_directory / ("launch.sh" if fault == "no program" else "launch.json")).unlink()
    read_call = "replies.push((await hooks.before_tool_call({ toolName: 'read' }, ctx)) ?? null);"
    (payment, file_read), _ = run_plugin(plugin_directory, f"await before('a'); after('a'); {read_call}")
    assert payment["block"] and "owl install openclaw" in payment["blockReason"]
    assert file_read is None
