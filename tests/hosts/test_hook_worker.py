"""The installed hook's client and its resident worker, as real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from owl_ledger.hosts import hook_client
from owl_ledger.hosts.hook_worker import build_client_prefix
from tests.support.builders import list_activity, list_payments
from tests.support.cli import invoke_cli, run_program
from tests.support.installed_hook import InstalledHook, make_events
from tests.support.receiver import wait_until
from tests.support.tampering import execute_sql, verify_home

# A worker that fails once its transaction has committed, before it responds.
FAULTY_WORKER = """
import os, signal, sys
from owl_ledger.hosts import hook_client, hook_worker
run_hook, send_signal = hook_worker.run_hook, lambda exit_code: os.kill(os.getpid(), int(sys.argv[3]))
hook_worker.run_hook = lambda host, request_id, *_: run_hook(host, request_id, send_signal)
identity = hook_client.compute_identity(sys.argv[2], hook_client.select_variables(os.environb))
hook_worker.serve_hooks(sys.argv[1], sys.argv[2], identity)
"""


def is_running(process_id):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def replace_worker(hook, fault_signal):
    """Start FAULTY_WORKER. The marker file keeps the client from starting another."""
    (path,), previous = hook.list_sockets(), hook.list_workers()
    process = subprocess.Popen([sys.executable, "-c", FAULTY_WORKER, path, hook.program, str(int(fault_signal))])
    wait_until(lambda: hook.list_workers() == [process.pid] and not path.with_suffix(".start").exists())
    path.with_suffix(".start").touch()
    for process_id in previous:
        wait_until(lambda process_id=process_id: not is_running(process_id))
    return process


@pytest.fixture
def hook(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:  # A socket's path is limited to about 100 bytes.
        monkeypatch.setenv("XDG_RUNTIME_DIR", directory)
        monkeypatch.delenv("OWL_HOOK_WORKER")
        hook = InstalledHook(Path(directory))
        yield hook
        for process_id in hook.list_workers():
            os.kill(process_id, signal.SIGKILL)


def test_worker_decides_as_the_process_does(hook, home, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    process_id = hook.start_worker()
    before, after = make_events()
    assert (hook.send_event(before), hook.send_event(after)) == ({}, {})
    duplicate = before | {"tool_use_id": "c2"}
    denial = hook.send_event(duplicate)
    assert denial == json.loads(run_program("owl", "hook", "claude-code", stdin=json.dumps(duplicate)).stdout)
    assert "Duplicate payment blocked" in denial["hookSpecificOutput"]["permissionDecisionReason"]
    assert [record["context"]["user_request"] for record in list_payments()] == ["pay the invoice"]
    assert "nacl" in Path(f"/proc/{process_id}/maps").read_text()  # The worker has signed.
    assert b"dummy" not in Path(f"/proc/{process_id}/environ").read_bytes()
    invoke_cli("freeze")
    assert "frozen" in json.dumps(hook.send_event(make_events("c3")[0]))
    failed = run_program(*build_client_prefix(), hook.program, "hook", "claude-code", stdin="{", exit_code=1)
    assert (failed.stdout, "JSON" in failed.stderr) == ("", True)
    assert verify_home(home).valid


def wait_until_idle(hook):
    """The worker releases the ledger after its response, and before it rejects the next client's identity."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(hook.list_sockets()[0]))
        hook_client.send_message(connection, "")
        assert connection.recv(1) == b""


def pay_through_worker(hook, call_id):
    before, after = make_events(call_id)
    assert (hook.send_event(before), hook.send_event(after)) == ({}, {})
    wait_until_idle(hook)


def test_database_file_alone_is_complete_while_the_worker_is_idle(hook, home, tmp_path):
    hook.start_worker()
    pay_through_worker(hook, "c1")
    shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("*-wal", "*-shm"))
    report = verify_home(tmp_path / "copy")
    assert (report.valid, report.total) == (True, 1)


def test_idle_worker_closes_the_ledger_after_another_process_commits(hook, home):
    """Only the last connection's close empties the WAL, which would otherwise apply to a restored `ledger.db`."""
    hook.start_worker()
    pay_through_worker(hook, "c1")
    run_program("owl", "freeze")
    wait_until(lambda: not (home / "ledger.db-wal").exists())


def test_worker_writes_to_the_home_that_replaced_its_own(hook, home, tmp_path):
    process_id = hook.start_worker()
    pay_through_worker(hook, "c1")
    home.rename(tmp_path / "previous")
    pay_through_worker(hook, "c2")
    assert hook.list_workers() == [process_id]
    assert [verify_home(path).total for path in (home, tmp_path / "previous")] == [1, 1]


@pytest.mark.parametrize("file_name", ["ledger.db", "signing.key"])
def test_worker_denies_a_payment_after_a_file_is_overwritten(hook, home, file_name):
    hook.start_worker()
    hook.send_event(make_events("c0")[0] | {"tool_input": {"to": "0x" + "b2" * 20, "amount": "1"}})
    wait_until_idle(hook)
    (home / file_name).write_bytes(b"x" * (home / file_name).stat().st_size)
    assert "Payment blocked" in json.dumps(hook.send_event(make_events("c1")[0]))


def test_parallel_duplicates_run_once(hook):
    hook.start_worker()
    before, _ = make_events()
    with ThreadPoolExecutor(8) as executor:
        responses = executor.map(hook.send_event, [before | {"tool_use_id": f"c{number}"} for number in range(8)])
    assert list(responses).count({}) == 1


def test_another_home_has_another_worker(hook, tmp_path, monkeypatch):
    hook.start_worker()
    monkeypatch.setenv("OWL_HOME", str(tmp_path / "other"))
    invoke_cli("freeze")
    assert "frozen" in json.dumps(hook.send_event(make_events()[0]))
    wait_until(lambda: len(hook.list_workers()) == 2)


@pytest.mark.parametrize(
    ("host", "events"), [("claude-code", make_events()), ("gemini-cli", make_events("", ("BeforeTool", "AfterTool")))]
)
def test_worker_killed_after_its_commit_counts_the_request_once(hook, home, host, events):
    hook.start_worker()
    for event in events:
        worker = replace_worker(hook, signal.SIGKILL)
        assert hook.send_event(event, host) == {}
        assert worker.wait() == -signal.SIGKILL
    assert (len(list_payments()), len(list_activity()), execute_sql(home, "SELECT * FROM refusals")) == (1, 1, [])
    worker = replace_worker(hook, signal.SIGKILL)
    assert "Duplicate" in json.dumps(hook.send_event(events[0] | {"tool_use_id": "c2"}, host))
    assert (worker.wait(), execute_sql(home, "SELECT times FROM refusals")) == (-signal.SIGKILL, [(1,)])


def test_worker_stalled_in_a_request_is_killed(hook, home):
    hook.start_worker()
    worker = replace_worker(hook, signal.SIGSTOP)
    assert hook.send_event(make_events()[0]) == {}
    assert (worker.wait(), len(execute_sql(home, "SELECT * FROM holds"))) == (-signal.SIGKILL, 1)


def test_stalled_idle_worker_is_replaced_and_never_handles_the_request(hook, home):
    process_id = hook.start_worker()
    os.kill(process_id, signal.SIGSTOP)
    try:
        assert hook.send_event(make_events()[0]) == {}
        wait_until(lambda: hook.list_workers() != [process_id])
    finally:
        os.kill(process_id, signal.SIGCONT)
    wait_until(lambda: not is_running(process_id))
    assert (len(execute_sql(home, "SELECT * FROM holds")), execute_sql(home, "SELECT * FROM refusals")) == (1, [])


def test_worker_exits_after_an_upgrade(hook):
    process_id = hook.start_worker()
    os.utime(hook.program, (0, 0))
    wait_until(lambda: not is_running(process_id))


def test_shared_socket_directory_is_not_used(hook):
    hook.directory.mkdir()
    hook.directory.chmod(0o777)
    assert list(map(hook.send_event, make_events())) == [{}, {}]
    assert (len(list_payments()), list(hook.directory.iterdir())) == (1, [])


def test_client_imports_only_what_the_interpreter_has_built_in():
    code = "import sys; before = set(sys.modules); import hook_client; print(*set(sys.modules) - before)"
    process = run_program(sys.executable, "-S", "-c", code, cwd=os.path.dirname(hook_client.__file__))
    assert set(process.stdout.split()) == {"hook_client"}
