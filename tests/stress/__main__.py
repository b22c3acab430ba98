"""python -m tests.stress [KILLS]: kill writers that many times, and run each other fault less often."""

import sys
import tempfile
from pathlib import Path

from tests.stress.full_disk import run_in_namespace
from tests.stress.hook_worker_kills import kill_hook_workers
from tests.stress.reader_kills import kill_readers
from tests.stress.server_kills import kill_servers
from tests.stress.writer_kills import kill_writers


def main(kills="1000"):
    with tempfile.TemporaryDirectory(prefix="owl-stress-") as directory:
        counts = kill_writers(directory, int(kills))
        print(f"{kills} kills: valid after each, with every acknowledged record stored once: {dict(counts)}")
        rounds = max(int(kills) // 10, 1)
        print(f"{rounds} killed hook workers: {kill_hook_workers(rounds)} payments, each recorded once, within budget")
        print(f"{rounds} killed readers: {kill_readers(directory, rounds)} payments, and every call counted once")
        server_kills = max(int(kills) // 20, 1)
        print(
            f"{server_kills} killed servers: {kill_servers(Path(directory), server_kills)} payments, each recorded once"
        )
        process = run_in_namespace(directory, rounds)
        if process.returncode:
            sys.exit(process.stderr)
        print(f"{rounds} full disks: payments were denied, and nothing acknowledged was lost")


if __name__ == "__main__":
    main(*sys.argv[1:])
