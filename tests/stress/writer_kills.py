"""Kill real writers, eight at work at once, and check the ledger after each kill."""

import json
import multiprocessing
import random
import signal
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.backup import create_backup
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import flush_spool
from owl_ledger.model.errors import UnavailableError
from tests.stress import writer
from tests.support.receiver import wait_until
from tests.support.tampering import execute_sql, log_named_payment, verify_home

WRITERS = 8
# Every kill is followed by a whole verification, so a fresh home now and then keeps the run linear.
KILLS_PER_HOME = 10


def kill_writers(directory, kills, seed=0):
    """Returns how many answers of each kind the writers were given."""
    acknowledgement_counts, generator = Counter(), random.Random(seed)
    for first in range(0, kills, KILLS_PER_HOME):
        with tempfile.TemporaryDirectory(dir=directory) as round_directory:
            acknowledgement_counts += _run_kill_round(
                Path(round_directory), min(KILLS_PER_HOME, kills - first), generator
            )
    return acknowledgement_counts


def _run_kill_round(directory, kills, generator):
    home, path = directory / "owl", directory / "acknowledged"
    path.touch()
    # Forked from a server that has the modules loaded, so that kills land in the ledger's work.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.stress.preload", "pytest"])

    def start_writer():
        name = f"{generator.getrandbits(48):x}"
        process = context.Process(target=writer.write_until_killed, args=(home, name, path), name=name)
        process.start()
        return process

    def kill_writer(process):
        process.kill()
        process.join()
        return process.exitcode == -signal.SIGKILL

    writers = [start_writer() for _ in range(WRITERS)]
    try:
        for number in range(kills):
            index = generator.randrange(WRITERS)
            # The first kill comes while the ledger is being made. The others wait until their writer is at work.
            while number and writers[index].is_alive() and writers[index].name not in path.read_text():
                time.sleep(0.005)
            time.sleep(generator.random() * 0.02)
            assert kill_writer(writers[index]), "a writer died by itself"
            writers[index] = start_writer()
            assert_acknowledged_entries_stored(home, read_acknowledged(path))
            if number == KILLS_PER_HOME // 2:
                create_backup(LedgerContext(home), str(directory / "backup.tar"))
    finally:
        were_alive = [kill_writer(process) for process in writers]
    assert all(were_alive), "a writer died by itself"
    acknowledged = read_acknowledged(path)
    assert_acknowledged_entries_stored(home, acknowledged)
    assert_ledger_writable(home, acknowledged)
    return Counter({kind: len(names) for kind, names in acknowledged.items()})


def read_acknowledged(path):
    acknowledged = defaultdict(list)
    for line in path.read_text().split("\n")[:-1]:
        kind, name = line.split()
        acknowledged[kind].append(name)
    return acknowledged


def _try_flush_spool(context):
    with suppress(UnavailableError):  # An ordinary call's short lock timeout can expire while writers run.
        return flush_spool(context)
    return False


def assert_acknowledged_entries_stored(home, acknowledged):
    """With no repair the ledger is valid, and has each thing that it acknowledged exactly once."""
    problems = verify_home(home).problems
    assert not problems, problems
    if not any(acknowledged.values()):
        return
    with LedgerContext(home) as ledger:
        wait_until(lambda: _try_flush_spool(ledger))
    stored = Counter()
    for kind, body in execute_sql(home, "SELECT kind, body FROM entries"):
        entry = json.loads(body)
        field = {"amendment": "amends", "payment": "tx_hash" if entry.get("tx_hash") else "id"}.get(kind, "call_id")
        stored[kind, entry.get(field)] += 1
    for kind, keys in [
        ("payment", acknowledged["logged"]),
        ("amendment", acknowledged["resolved"]),
        ("reserve", acknowledged["reserved"]),
        ("activity", [f"read {name}" for name in acknowledged["read"]]),
        ("payment", map(writer.derive_tx_hash, acknowledged["paid"])),
    ]:
        for key in keys:
            assert stored[kind, key] == 1, f"the {kind} {key} is there {stored[kind, key]} times"


def assert_ledger_writable(home, acknowledged):
    """The next process writes at once, completes the file, and repeats no payment that may have been made."""
    with LedgerClient(home) as ledger:
        log_named_payment(ledger.context, "afterwards")
        unsettled = set(acknowledged["reserved"]) - set(acknowledged["paid"])
        for name in (*unsettled, *acknowledged["paid"][-WRITERS:]):
            assert ledger.before(writer.make_named_transfer(name)).verdict == "deny", name
    result = verify_home(home)
    assert (result.problems, result.unsigned) == ([], 0)
    lines = (home / "data" / "transactions.jsonl").read_bytes()
    assert result.total == lines.count(b"\n") - lines.count(b'"amends":')
