"""`make bench`: every figure as a ratio from one run, printed as a Markdown table."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench import scale
from bench.decorator import compare_with_airlock, measure_concurrent_writers, measure_disk_usage
from bench.entry_points import measure_hooks, measure_javascript_client, measure_persistent_processes

PARTS = ("library", "hooks", "scale", "frameworks", "detection", "proxy", "server")


def main() -> None:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part; may be repeated")
    parser.add_argument("--quick", action="store_true", help="100,000 payments in place of 1,000,000")
    parser.add_argument("--spend-ledger", type=Path, metavar="PATH", help="a checkout of agent-budget/spend-ledger")
    options = parser.parse_args()
    parts = options.only or PARTS
    for name in [name for name in os.environ if name.startswith("OWL_")]:  # Never a ledger of the user's.
        del os.environ[name]

    print("| Work | Owl Ledger | Beside | Ratio | Target |\n| --- | --- | --- | --- | --- |", flush=True)
    Path(".tools").mkdir(exist_ok=True)
    # Beside the checkout, because /tmp may be in memory, where a sync is free.
    with tempfile.TemporaryDirectory(dir=".tools") as name:
        directory = Path(name).resolve()
        if "library" in parts:
            compare_with_airlock(directory)
            measure_disk_usage(directory)
            measure_concurrent_writers(directory)
        if "hooks" in parts:
            measure_hooks(directory)
            measure_persistent_processes(directory)
            measure_javascript_client(directory)
        if "scale" in parts:
            scale.measure_large_ledgers(directory, 100_000 if options.quick else 1_000_000, options.spend_ledger)
    for part in ("frameworks", "detection", "proxy", "server"):
        if part in parts:
            print(flush=True)
            subprocess.run([sys.executable, "-m", f"bench.{part}"], check=True)


if __name__ == "__main__":
    main()
