import shutil

import pytest

from owl_ledger.alerts.worker import AlertWorker
from owl_ledger.ledger import worker_launcher
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.worker_launcher import WORKER_DIRECTORY
from tests.support.agent import FakeClock, ScriptedAgent
from tests.support.receiver import HttpReceiver, wait_until


@pytest.fixture
def receiver_factory():
    receivers = []
    yield lambda: receivers.append(HttpReceiver()) or receivers[-1]
    for receiver in receivers:
        receiver.close()


@pytest.fixture(autouse=True)
def community_server(receiver_factory, monkeypatch, home):
    """A mock of the community server, so that no test reaches the real one."""
    server = receiver_factory()
    monkeypatch.setenv("SPEND_LEDGER_API_URL", f"http://{server.address}")
    monkeypatch.setenv("SPEND_LEDGER_PATTERNS_URL", f"http://{server.address}/patterns.json")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    shutil.rmtree(home / WORKER_DIRECTORY, ignore_errors=True)  # A worker exits when this directory is removed.


@pytest.fixture
def agent(monkeypatch):
    """An agent on a fake clock. No worker is spawned: use `run_worker_once`."""
    monkeypatch.setattr(worker_launcher, "start_worker", lambda home: None)
    agent = ScriptedAgent(FakeClock("2099-03-10T12:00:00"))
    yield agent
    agent.ledger.close()


@pytest.fixture
def context(agent):
    with LedgerContext(clock=agent.clock) as context:
        yield context


@pytest.fixture
def run_worker_once(context):
    def run_worker():
        """Run a new worker until nothing is due at the fake clock's time."""
        context.home.create_directory(WORKER_DIRECTORY)
        worker = AlertWorker(context)
        wait_until(lambda: not worker.run_iteration() and not worker.jobs)
        return worker

    return run_worker
