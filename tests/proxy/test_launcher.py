"""`owl run` as the parent process of a program."""

import os
import pty
import shutil
import signal
import subprocess
import sys

import pytest

from tests.proxy.programs import read_amounts, read_payments
from tests.support.cli import run_cli, run_program
from tests.support.requirements import require_available


def test_standard_streams_and_exit_code_pass_through(tmp_path, home, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = 'cat; echo "$1" >&2; grep -rl "PRIVATE KEY" "$TMPDIR" "$HOME"; yes | head -1; exit 7'
    process = run_cli("run", "sh", "-c", script, "sh", "--help", stdin="input\n", exit_code=7)
    assert (process.stdout, process.stderr) == ("input\ny\n", "--help\n")
    assert list(tmp_path.iterdir()) == [] and not home.exists()


def test_missing_program_is_reported():
    assert "Cannot run 'no-such-program'" in run_cli("run", "no-such-program", exit_code=127).stderr


def test_missing_extra_names_the_install_command():
    code = "import runpy, sys; sys.modules['mitmproxy'] = None; runpy.run_module('owl_ledger')"
    assert 'pip install ".[proxy]"' in run_program(sys.executable, "-c", code, "run", "true", exit_code=1).stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_is_forwarded(number):
    with subprocess.Popen(["owl", "run", "sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == 128 + number


def test_terminal_interrupt_arrives_once():
    code = """if True:
        import os, signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        print("ready", os.isatty(0), flush=True)
        signal.sigwait([signal.SIGINT])
        raise SystemExit(3 if signal.sigtimedwait([signal.SIGINT], 0.5) is None else 4)"""
    controller, follower = pty.openpty()
    command = ["setsid", "--ctty", "owl", "run", sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=follower, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready True\n"
        os.write(controller, b"\x03")
    os.close(controller), os.close(follower)
    assert process.returncode == 3


def test_shims_chain_to_user_configuration(tmp_path, monkeypatch):
    require_available(shutil.which("node"), "Node.js")
    (tmp_path / "sitecustomize.py").write_text("print('python')")
    (tmp_path / "user.cjs").write_text("console.log('node')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("NODE_OPTIONS", f"--require {tmp_path}/user.cjs")
    process = run_cli("run", "sh", "-c", f"{sys.executable} -c 'import ssl'; node -e 0")
    assert sorted(process.stdout.split()) == ["node", "python", "python"]  # `owl` itself loads the first too.


def test_nested_run_records_once(provider):
    curl = [
        "curl",
        "-sS",
        "--http2",
        f"{provider.url}/v1/transfers",
        "-d",
        "amount=100&currency=usd&destination=acct_1",
    ]
    run_cli("run", "--session", "nightly", "--", "owl", "run", *curl)
    assert read_amounts() == [("1", "USD", "confirmed")]
    assert read_payments()[0]["context"]["session_key"] == "nightly"


def test_no_request_passes_after_the_proxy_dies(provider):
    script = f"echo; read -r _; curl -s {provider.url}; echo $?"
    with subprocess.Popen(["owl", "run", "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        process.wait()
        assert process.communicate(b"\n")[0] == b"7\n"  # curl could not connect.
    assert provider.requests == []
