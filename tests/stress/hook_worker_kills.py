"""Kill the resident hook worker in mid-request, while parallel hooks pay up to a budget."""

import os
import random
import signal
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from unittest import mock

from tests.support.builders import list_payments
from tests.support.cli import invoke_cli
from tests.support.installed_hook import InstalledHook, make_events
from tests.support.tampering import verify_home

AGENT_COUNT = 3
HOST = "codex"  # It cannot ask its user, so a refused call holds no reservation.
PRICE = 5
TIMEOUT_SECONDS = 60


def _pay_with_duplicates(hook, tx_hashes, stop_event):
    """Append the hash of each payment that runs to `tx_hashes`."""
    while not stop_event.is_set():
        before, after = make_events(os.urandom(8).hex())
        if denial := hook.send_event(before, HOST):
            assert "budget" in str(denial), denial
            stop_event.wait(0.05)
            continue
        hook.send_event(after, HOST)
        tx_hashes.append(after["tool_response"]["tx_hash"])
        assert "Duplicate" in str(hook.send_event(before | {"tool_use_id": "duplicate"}, HOST))


def _count_sockets(process_id):
    return sum(os.readlink(path).startswith("socket:") for path in Path(f"/proc/{process_id}/fd").iterdir())


def _kill_busy_worker(hook, delay_seconds):
    """Return whether a worker was killed while it had a hook's connection open, besides its listener."""
    for process_id in hook.list_workers():
        time.sleep(0.01)  # The worker drops the connection of `list_workers`.
        deadline = time.monotonic() + 0.2
        with suppress(OSError):
            while _count_sockets(process_id) < 2 and time.monotonic() < deadline:
                time.sleep(0.0005)
            time.sleep(delay_seconds)
            os.kill(process_id, signal.SIGSTOP)
            is_busy = False
            with suppress(OSError):
                is_busy = _count_sockets(process_id) >= 2
            os.kill(process_id, signal.SIGKILL if is_busy else signal.SIGCONT)
            return is_busy
    time.sleep(0.02)
    return False


def kill_hook_workers(kill_count, seed=0):
    """Return the number of payments that ran."""
    generator, stop_event, tx_hashes, payment_limit = random.Random(seed), Event(), [], 0

    def raise_limit():
        nonlocal payment_limit
        payment_limit += AGENT_COUNT + 1
        invoke_cli("budget", "set", str(payment_limit * PRICE), "USDC", "--per", "24h")

    def check_progress(deadline):
        assert len(tx_hashes) <= payment_limit, "the budget was exceeded"
        assert time.monotonic() < deadline, f"{len(tx_hashes)} of {payment_limit} payments ran"
        for agent in filter(Future.done, agents):
            agent.result()

    with tempfile.TemporaryDirectory() as directory:
        variables = {"XDG_RUNTIME_DIR": directory, "OWL_HOME": f"{directory}/owl", "OWL_HOOK_WORKER": "1"}
        with mock.patch.dict(os.environ, variables), ThreadPoolExecutor(AGENT_COUNT) as executor:
            hook = InstalledHook(Path(directory))
            raise_limit()
            agents = [executor.submit(_pay_with_duplicates, hook, tx_hashes, stop_event) for _ in range(AGENT_COUNT)]
            try:
                for _ in range(kill_count):
                    raise_limit()
                    deadline = time.monotonic() + TIMEOUT_SECONDS
                    while not _kill_busy_worker(hook, generator.random() * 0.005):
                        check_progress(deadline)
                        if len(tx_hashes) == payment_limit:
                            raise_limit()
                    while len(tx_hashes) != payment_limit:  # A request that counted twice would leave a shortfall.
                        check_progress(deadline)
                        time.sleep(0.02)
                time.sleep(0.2)
            finally:
                stop_event.set()
            for agent in agents:
                agent.result()
            assert len(tx_hashes) == payment_limit, "the budget was exceeded"
            assert sorted(record["tx_hash"] for record in list_payments()) == sorted(tx_hashes)
            assert verify_home(variables["OWL_HOME"]).valid
    return len(tx_hashes)
