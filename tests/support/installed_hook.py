"""Run the installed hook command, and find its resident workers."""

import json
import os
import shutil
import socket
import struct
from contextlib import suppress

from owl_ledger.hosts.hook_worker import build_client_prefix
from tests.support.builders import make_address, make_tx_hash
from tests.support.cli import run_program
from tests.support.receiver import wait_until
from tests.support.requirements import BIN


class InstalledHook:
    def __init__(self, directory):
        self.directory = directory / f"owl-ledger-{os.geteuid()}"
        self.program = shutil.copy(BIN / "owl-ledger", directory)

    def send_event(self, event, host="claude-code"):
        process = run_program(*build_client_prefix(), self.program, "hook", host, stdin=json.dumps(event))
        return json.loads(process.stdout or "{}")

    def list_sockets(self):
        return [path for path in self.directory.glob("*") if not path.suffix]

    def list_workers(self):
        process_ids = []
        for path in self.list_sockets():
            with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
                connection.connect(str(path))
                process_ids.append(
                    struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
                )
        return process_ids

    def start_worker(self):
        self.send_event({"hook_event_name": "UserPromptSubmit", "session_id": "s1", "prompt": "pay the invoice"})
        (process_id,) = wait_until(self.list_workers)
        return process_id


def make_events(call_id="c1", names=("PreToolUse", "PostToolUse")):
    call = {
        "session_id": "s1",
        "tool_name": "mcp__wallet__send_usdc",
        "tool_input": {"to": make_address(), "amount": "5"},
    }
    result = {"status": "success", "tx_hash": make_tx_hash()}
    before = call | {"hook_event_name": names[0]} | ({"tool_use_id": call_id} if call_id else {})
    return before, before | {"hook_event_name": names[1], "tool_response": result}
