import os
import re
import signal
import socket
import stat
import subprocess

import httpx2
import pytest

from owl_ledger.ledger.tokens import create_token
from owl_ledger.store.home import Home
from owl_ledger.web import process
from tests.support.cli import run_cli
from tests.support.postgres import find_free_port
from tests.support.receiver import wait_until


@pytest.fixture(autouse=True)
def port(home, monkeypatch):
    number = find_free_port()
    monkeypatch.setenv("SPEND_LEDGER_PORT", str(number))
    yield number
    process.stop_server(Home(home))


def run_program(*arguments, **env):
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | env, timeout=60)


def fetch_url(link):
    return httpx2.get(link, follow_redirects=True, trust_env=False)


def test_script_output_matches_spend_ledger(home, port):
    assert run_program("dashboard.sh").stdout == "Dashboard not running\n"
    started = run_program("dashboard.sh", "start").stdout
    pid, link = re.fullmatch(
        rf"Dashboard started \(PID (\d+)\)\n(http://127.0.0.1:{port}/\?token=\w+)\n", started
    ).groups()
    assert "<h1>Overview</h1>" in fetch_url(link).text
    assert run_program("dashboard.sh", "start").stdout == f"Dashboard already running (PID {pid})\n{link}\n"
    assert run_program("owl", "dashboard", "status").stdout == f"Dashboard running (PID {pid})\n{link}\n"
    assert run_program("dashboard.sh", "url", SPEND_LEDGER_PORT="1").stdout == f"{link}\n"
    assert stat.S_IMODE((home / "dashboard.json").stat().st_mode) == 0o600
    assert run_program("dashboard.sh", "stop").stdout == f"Dashboard stopped (PID {pid})\n"
    with pytest.raises(httpx2.ConnectError):
        fetch_url(link)
    assert run_program("dashboard.sh", "stop").stdout == "Dashboard not running\n"
    invalid = run_program("dashboard.sh", "open")
    assert (invalid.returncode, invalid.stderr) == (1, "Usage: dashboard.sh {start|stop|status|url}\n")


def test_port_in_use_is_reported(home, port):
    with socket.create_server(("127.0.0.1", port)):
        result = run_program("dashboard.sh", "start")
    assert result.returncode == 1
    assert f"Port {port} is in use" in result.stderr
    assert not (home / "dashboard.pid").exists()


def test_invalid_port_is_reported():
    result = run_program("dashboard.sh", "start", SPEND_LEDGER_PORT="70000")
    assert (result.returncode, "from 1 to 65535" in result.stderr) == (1, True)


@pytest.mark.parametrize("is_running", [False, True])
def test_stop_does_not_signal_reused_pid(home, is_running):
    server, _ = process.start_server(Home(home))
    if not is_running:
        os.kill(server.pid, signal.SIGKILL)
        os.waitpid(server.pid, 0)
    with subprocess.Popen(["sleep", "60"]) as other:
        (home / "dashboard.pid").write_text(f"{other.pid}\n")
        output = run_program("dashboard.sh", "stop").stdout
        assert other.poll() is None
        other.kill()
    assert output.startswith("Dashboard stopped" if is_running else "Dashboard not running (stale PID file)")


def test_concurrent_starts_share_one_server():
    processes = [subprocess.Popen(["dashboard.sh", "start"], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    output = [start.communicate()[0] for start in processes]
    assert sum("started" in text for text in output) == 1
    assert len({text[text.index("(PID") :] for text in output}) == 1


def test_reset_revokes_owner_link(home, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o700)
    link = run_program("owl", "dashboard", "open", BROWSER=str(browser)).stdout.split()[-1]
    assert (tmp_path / "opened").read_text() == f"{link}\n"
    assert "Full rights" in fetch_url(link).text
    (home / "dashboard.json").write_text("{")
    assert "owl dashboard reset" in run_program("owl", "dashboard", "url").stderr
    assert run_program("owl", "dashboard", "reset").returncode == 0
    assert fetch_url(link).status_code == 401
    assert fetch_url(run_program("owl", "dashboard", "url").stdout.strip()).status_code == 200


def test_reset_reports_team_tokens_that_stay_signed_in(context, port):
    create_token(context, "finance", "viewer")
    assert "finance" in run_cli("dashboard", "reset", exit_code=1).stderr
    remote = run_program("owl", "dashboard", "reset", OWL_SERVER=f"http://127.0.0.1:{port}")
    assert (remote.returncode, "Nobody was signed out" in remote.stderr) == (1, True)


def test_server_exits_when_home_is_removed(home):
    server, _ = process.start_server(Home(home))
    home.rename(home.with_name("moved"))
    wait_until(lambda: process.find_running_server(Home(home.with_name("moved"))) != server)


def test_remote_home_prints_server_url_without_starting(home, port):
    server = f"http://127.0.0.1:{port}"
    assert run_program("dashboard.sh", "start", OWL_SERVER=server).stdout.split()[-1] == server
    assert run_program("owl", "dashboard", "open", OWL_SERVER=server).stdout.split()[-1] == server
    assert not (home / "dashboard.pid").exists()
