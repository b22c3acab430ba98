import shutil
import subprocess
from collections import defaultdict
from decimal import Decimal

import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.policy import set_budget
from owl_ledger.model.money import Money
from owl_ledger.model.policy import Budget
from tests.stress.full_disk import run_in_namespace
from tests.stress.hook_worker_kills import kill_hook_workers
from tests.stress.reader_kills import kill_readers
from tests.stress.writer_kills import assert_acknowledged_entries_stored, kill_writers
from tests.support.requirements import require_available
from tests.support.tampering import (
    START_TIME,
    make_numbered_result,
    make_numbered_transfer,
    record_numbered_payment,
    verify_home,
)


def test_killed_writers_lose_no_entries(tmp_path):
    acknowledgement_counts = kill_writers(tmp_path, 30)
    assert min(acknowledgement_counts[kind] for kind in ("paid", "logged", "resolved", "read")) > 0


def test_killed_hook_workers_lose_no_payments():
    assert kill_hook_workers(3) > 0


def test_killed_readers_lose_no_rows(tmp_path):
    assert kill_readers(tmp_path, 10) > 0


def test_full_disk_loses_no_entries(tmp_path):
    require_available(
        shutil.which("unshare") and not subprocess.run(["unshare", "-rm", "true"]).returncode, "mount namespaces"
    )
    process = run_in_namespace(tmp_path, 12)
    assert process.returncode == 0, process.stderr


def test_missing_acknowledged_record_fails_the_assertion(home):
    with LedgerClient(home) as ledger:
        record_numbered_payment(ledger, 0)
    with pytest.raises(AssertionError, match="lost"):
        assert_acknowledged_entries_stored(home, defaultdict(list, logged=["lost"]))


@pytest.mark.parametrize("seconds_back", [1, 3600, 86_400 * 400])
def test_clock_regression_preserves_records_and_reservations(home, seconds_back):
    now = START_TIME
    with LedgerClient(home, clock=lambda: now) as ledger:
        set_budget(ledger.context, Budget(Money(Decimal(100), "USDC"), "day"))
        records = [record_numbered_payment(ledger, 0)]
        assert ledger.before(make_numbered_transfer(1)).verdict == "allow"
        now -= seconds_back
        assert [ledger.before(make_numbered_transfer(number)).verdict for number in (0, 1)] == ["deny", "deny"]
        records += [
            *ledger.after(make_numbered_transfer(1), make_numbered_result(1)),
            record_numbered_payment(ledger, 2),
        ]
        now = START_TIME
        records.append(record_numbered_payment(ledger, 3))
    result = verify_home(home)
    assert (result.problems, result.total, len({record["id"] for record in records})) == ([], 4, 4)
