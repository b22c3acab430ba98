from types import SimpleNamespace

import pytest

from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger import archival
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.store import sqlite
from owl_ledger.store.database import LOCK_TIMEOUT_SECONDS
from tests.support.builders import list_activity, record_payment
from tests.support.tampering import verify_home


def test_lock_timeout_is_shortened_after_one_expires(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(sqlite.time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(sqlite.time, "sleep", lambda seconds: clock.append(clock.pop() + seconds))
    busy_handler = sqlite.BusyHandler()

    def measure_wait():
        started, retry_count = clock[0], 0
        while busy_handler(retry_count):
            retry_count += 1
        return round(clock[0] - started, 1)

    assert [measure_wait(), measure_wait(), measure_wait()] == [LOCK_TIMEOUT_SECONDS, 0.1, 0.1]
    assert LOCK_TIMEOUT_SECONDS in [measure_wait() for _ in range(50)]


def test_ordinary_call_is_spooled_after_the_short_timeout(home, monkeypatch):
    sleeps = []
    monkeypatch.setattr(sqlite, "time", SimpleNamespace(monotonic=lambda: sum(sleeps), sleep=sleeps.append))
    with LedgerClient() as ledger, LedgerContext() as other:
        ledger.prompt("s1", "read a file")
        with other.open_transaction():
            ledger.after(Call("Read", {"path": "a"}, "s1"), Result("text"))
        assert sum(sleeps) == pytest.approx(sqlite.SHORT_LOCK_TIMEOUT_SECONDS, abs=0.01)
        ledger.end_turn()
    assert [row["tool"] for row in list_activity()] == ["Read"]


def test_payments_are_recorded_between_archive_batches(store, populated_home, monkeypatch):
    monkeypatch.setattr(archival, "_BATCH_SIZE", 4)
    results = []

    def pay_and_verify(seconds):
        with LedgerClient() as ledger:
            record_payment(ledger)
        results.append(verify_home(populated_home).problems)

    monkeypatch.setattr(archival, "time", SimpleNamespace(sleep=pay_and_verify))
    with LedgerContext() as context:
        archival.archive_activity(context)
    assert results == [[]] * len(list_activity()) and len(results) > 3
