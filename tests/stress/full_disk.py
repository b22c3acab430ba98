"""Fill a real disk under a working ledger. Run as a program, in a mount namespace: full_disk FOLDER ROUNDS."""

import os
import random
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from owl_ledger import LedgerError, Result
from owl_ledger.client.ledger_client import LedgerClient
from tests.stress import writer
from tests.stress.writer_kills import assert_acknowledged_entries_stored, assert_ledger_writable
from tests.support.requirements import ROOT
from tests.support.tampering import verify_home

DISK_BYTES = 8 << 20


def run_in_namespace(directory, rounds):
    command = ["unshare", "-rm", sys.executable, "-m", "tests.stress.full_disk", str(directory), str(rounds)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def fill_disk(disk, free):
    space = os.statvfs(disk)
    (disk / "filler").write_bytes(bytes(max(space.f_bavail * space.f_frsize - free, 0)))


def run_full_disk_round(disk, generator):
    home, acknowledged = disk / "owl", defaultdict(list)
    ledger = LedgerClient(home)
    for step in range(generator.choice([0, 3])):
        writer.run_step(ledger, f"early-{step}", generator, lambda kind, name: acknowledged[kind].append(name))
    if generator.random() < 0.5:
        ledger.close()
    fill_disk(disk, generator.randrange(100) * 4096)

    denial_count = 0
    for step in range(10_000):
        call = writer.make_named_transfer(f"late-{step}")
        decision = ledger.before(call)
        if decision.verdict == "allow":
            acknowledged["reserved"].append(call.call_id)
            result = Result({"status": "success", "txHash": writer.derive_tx_hash(call.call_id)})
            if ledger.after(call, result):
                acknowledged["paid"].append(call.call_id)
        else:
            assert "full" in decision.reason.replace(str(disk), "") or "No space" in decision.reason, decision
            if (denial_count := denial_count + 1) == 3:
                break
    assert denial_count == 3, "the disk never filled"
    ledger.close()
    with suppress(LedgerError):  # There may be no room to open it, but there must be no false alarm.
        assert verify_home(home).problems == []

    (disk / "filler").unlink()
    assert_acknowledged_entries_stored(home, acknowledged)
    assert_ledger_writable(home, acknowledged)


def main(directory, rounds):
    for seed in range(int(rounds)):
        disk = Path(directory, f"disk-{seed}")
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", disk], check=True)
        print(f"seed {seed}", file=sys.stderr)
        run_full_disk_round(disk, random.Random(seed))
        subprocess.run(["umount", disk], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
