import os
import pty
import re
import signal
import subprocess
import sys

import httpx2
import pytest

from tests.support.cli import run_cli
from tests.support.hooks import DUPLICATE
from tests.support.requirements import BIN


@pytest.fixture(autouse=True)
def temporary_file_check(tmp_path, home, monkeypatch):
    """The demo writes only to a temporary directory, and removes it."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    yield
    assert list(tmp_path.iterdir()) == [] and [path.name for path in home.parent.rglob("*")] == ["user"]


def test_demo_ignores_ledger_environment_variables(monkeypatch):
    for name in ("OWL_SERVER", "OWL_DATABASE_URL", "http_proxy"):
        monkeypatch.setenv(name, "unset://nowhere")
    output = " ".join(run_cli("demo").stdout.split())
    for expected in (DUPLICATE, "outcome is unknown", "32.5 USD is left", "acct_printer", "owl demo --dashboard"):
        assert expected in output
    assert re.findall(r"Stripe has made: (\d)", output) == ["1", "1", "2", "2", "2", "3"]


def test_demo_fails_when_the_guard_allows_a_duplicate():
    code = """
import runpy
from owl_ledger import Ledger
Ledger.guard = lambda *_, **__: lambda tool: tool
runpy.run_module("owl_ledger")
"""
    process = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True)
    assert process.returncode == 1 and "failed a check" in process.stderr and "3. Stripe" not in process.stdout


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interactive_demo_stops_the_dashboard_on_signal(monkeypatch, signal_number):
    monkeypatch.setenv("BROWSER", "true")
    controller, follower = pty.openpty()
    with (
        subprocess.Popen([BIN / "owl", "demo"], stdin=follower, stdout=follower) as demo,
        open(controller, "rb", 0) as terminal,
    ):
        os.close(follower)
        os.write(controller, b"\n")
        output = b""
        try:
            while b"Ctrl-C" not in output:
                output += terminal.read(4096)
            link = re.search(rb"http://127\S+", output)[0].decode()
            page = httpx2.get(link, follow_redirects=True, trust_env=False)
            assert page.status_code == 200
        finally:
            demo.send_signal(signal_number)
        assert demo.wait() == (0 if signal_number == signal.SIGINT else 128 + signal_number)
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(link, trust_env=False)
