"""Noise-tolerant timing: contenders are interleaved, and medians are compared."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

BIN = Path(sys.executable).parent


def measure_medians(
    contenders: Mapping[str, Callable[[], object]], rounds: int, runs_per_round: int = 1
) -> dict[str, float]:
    """Seconds for one run of each. A round is `each` runs, so that occasional costs such as a WAL checkpoint count."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            started = time.perf_counter()
            for _ in range(runs_per_round):
                run()
            seconds[name].append((time.perf_counter() - started) / runs_per_round)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def build_environment(home: Path) -> dict[str, str]:
    """A home of its own, and none of the user's settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OWL_", "SPEND_LEDGER_"))}
    return {**kept, "OWL_HOME": str(home), "HOME": str(home.parent), "PATH": f"{BIN}:{kept['PATH']}"}


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float


def run_command(command: Sequence[object], env: Mapping[str, str], stdin: bytes = b"") -> bytes:
    return subprocess.run(list(map(str, command)), input=stdin, env=env, stdout=subprocess.PIPE, check=True).stdout


def measure_command(command: Sequence[object], env: Mapping[str, str]) -> ResourceUsage:
    """A command's time and peak memory. A small parent starts it, as a child's peak includes its parent's."""
    parent = (
        "import os, sys; quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)];"
        "_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet), 0);"
        "print(usage.ru_maxrss); sys.exit(bool(status))"
    )
    started = time.perf_counter()
    kilobytes = int(run_command([sys.executable, "-S", "-c", parent, *command], env))
    return ResourceUsage(time.perf_counter() - started, kilobytes / 1024)


def format_duration(seconds: float) -> str:
    if seconds < 0.001:
        return f"{seconds * 1e6:.0f} µs"
    return f"{seconds * 1000:.1f} ms" if seconds < 1 else f"{seconds:.2f} s"


def report_row(work: str, ours: str, baseline: str = "", ratio: str = "", target: str = "", met: bool = True) -> None:
    print(f"| {work} | {ours} | {baseline} | {ratio} | {target}{'' if met else ' (missed)'} |", flush=True)


def report_speedup(work: str, ours: float, peer: str, theirs: float, target: float) -> None:
    ratio = theirs / ours
    report_row(
        work,
        format_duration(ours),
        f"{peer}: {format_duration(theirs)}",
        f"{ratio:.1f}x as fast",
        f"{target:g}x",
        ratio >= target,
    )


def report_slowdown(work: str, ours: float, base: str, theirs: float, target: float) -> None:
    ratio = ours / theirs
    report_row(
        work,
        format_duration(ours),
        f"{base}: {format_duration(theirs)}",
        f"{ratio:.1f}x",
        f"at most {target:g}x",
        ratio <= target,
    )
