"""The wheel, built from the sdist, in a new environment outside the checkout."""

import json
import os
import pwd
import socket
import sys
import urllib.request

import pytest

from tests.support.cli import run_program
from tests.support.requirements import BIN, ROOT

# The tests have a new HOME, so name the user's download cache.
UV = (BIN / "uv", "--quiet", "--cache-dir", f"{pwd.getpwuid(os.getuid()).pw_dir}/.cache/uv")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    run_program(*UV, "build", "--python", sys.executable, "--out-dir", output_directory, ROOT)
    return next(output_directory.glob("*.whl"))


def test_installed_wheel_runs_every_entry_point(wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_program(*UV, "venv", "--python", sys.executable, "env")
    run_program(*UV, "pip", "install", "--python", "env", wheel)
    scripts = tmp_path / "env/bin"

    assert "Duplicate payment blocked" in run_program(scripts / "owl", "demo").stdout

    run_program(scripts / "owl", "install", "claude-code")
    with open(os.path.expanduser("~/.claude/settings.json")) as settings:
        assert str(scripts / "owl-ledger") in settings.read()
    call = {"hook_event_name": "PreToolUse", "session_id": "s1", "tool_name": "send_usdc"}
    call["tool_input"] = {"to": "vendor.eth", "amount": "5"}
    outputs = [
        run_program(
            scripts / "owl-ledger", "hook", "claude-code", stdin=json.dumps({**call, "tool_use_id": name})
        ).stdout
        for name in ("first", "repeat")
    ]
    assert ["deny" in answer for answer in outputs] == [False, True]
    run_program(scripts / "log-transaction.sh", '{"service": {"name": "From the wheel"}}')
    assert "From the wheel" in run_program(scripts / "query-log.sh").stdout
    run_program(scripts / "owl", "verify")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("SPEND_LEDGER_PORT", str(listener.getsockname()[1]))
    link = run_program(scripts / "dashboard.sh", "start").stdout.split()[-1]
    try:
        browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
        with browser.open(link) as page:
            assert b"From the wheel" in page.read()
    finally:
        run_program(scripts / "dashboard.sh", "stop")
