"""Concurrent clients on one PostgreSQL with synced commits: direct, through `owl serve`, and with airlock-sdk.

Each client is a process that calls a guarded function in a loop. Database, server and clients share this machine.
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.decorator import make_payment_workload, make_search_workload, search_docs, send_usdc
from bench.timing import BIN, build_environment, format_duration, run_command
from owl_ledger import Ledger
from tests.support.postgres import PostgresCluster

CLIENTS = (1, 16, 64)
SECONDS = float(sys.argv[1]) if len(sys.argv) > 1 else 4.0
WORKLOADS = {"payments": (send_usdc, make_payment_workload), "ordinary calls": (search_docs, make_search_workload)}

Function = Callable[..., object]
Guard = Callable[[int, Function], Function]  # Runs in the client's process, and takes its number.


class Throughput(NamedTuple):
    per_second: float
    median: float
    p99: float  # The 99th percentile.

    def __str__(self) -> str:
        return f"{self.per_second:,.0f} | {format_duration(self.median)} | {format_duration(self.p99)}"


def _run_client(guard: Guard, work: str, number: int, start, results) -> None:
    function, make_workload = WORKLOADS[work]
    try:
        call = make_workload(guard(number, function))
        call()
        start.wait()
        start_time = last = time.perf_counter()
        seconds = []
        while last < start_time + SECONDS:
            call()
            seconds.append(-last + (last := time.perf_counter()))
        results.put((start_time, last, seconds))
    except Exception as error:  # A denial too: a rate of refusals would mean nothing.
        start.abort()
        results.put(repr(error))


def measure_throughput(guard: Guard, work: str, clients: int) -> Throughput:
    context = multiprocessing.get_context("fork")
    start, results = context.Barrier(clients), context.Queue()
    processes = [context.Process(target=_run_client, args=(guard, work, n, start, results)) for n in range(clients)]
    for process in processes:
        process.start()
    runs = [results.get() for _ in processes]
    for process in processes:
        process.join()
    if failures := {each for each in runs if isinstance(each, str)}:
        raise SystemExit(f"{work}, {clients} clients: {failures}")
    start_time, end_time, each = zip(*runs, strict=True)
    seconds = [taken for client in each for taken in client]
    per_second = len(seconds) / (max(end_time) - min(start_time))
    return Throughput(per_second, statistics.median(seconds), statistics.quantiles(seconds, n=100)[-1])


def create_airlock_guard(url: str) -> Guard:
    import airlock
    from airlock.store.postgres import PostgresStore

    first = PostgresStore(url)
    first.ensure_schema()
    first.close()

    def guard(number: int, function: Function) -> Function:
        rule = airlock.Rule(match="tool.*", decision=airlock.Decision.AUTO)
        airlock.init(store=PostgresStore(url), policy=airlock.Policy(rules=[rule]))
        return airlock.guard(
            f"tool.{function.__name__}.{os.getpid()}",  # Or clients would get each other's stored results.
            cost=airlock.Money(amount="5.00", currency="USD"),
            reversibility=airlock.Reversibility.IRREVERSIBLE,
            effect=airlock.Effect(key_param="idempotency_key"),
        )(function)

    return guard


def create_ledger_guard(settings: Callable[[int], dict[str, str]]) -> Guard:
    def guard(number: int, function: Function) -> Function:
        os.environ.clear()
        os.environ.update(settings(number))
        return Ledger().guard(session=f"client-{os.getpid()}")(function)

    return guard


def create_ledger(cluster: PostgresCluster, home: Path) -> dict[str, str]:
    env = build_environment(home) | {"OWL_DATABASE_URL": cluster.create_schema()}
    run_command(["owl", "budget", "set", "1000000000", "USDC", "--per", "day"], env)
    return env


@contextmanager
def start_server(env: dict[str, str], directory: Path) -> Iterator[Guard]:
    token = run_command(["owl", "token", "create", "fleet"], env).decode().strip()
    command = [BIN / "owl", "serve", "--port", "0", "--rate", "1000000"]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            remote = {"OWL_SERVER": server.stdout.readline().split()[-1], "OWL_TOKEN": token}
            yield create_ledger_guard(lambda number: remote | {"OWL_HOME": str(directory / f"agent{number}")})
        finally:
            server.terminate()
    if any(directory.glob("agent*/spool")):
        raise SystemExit("Some calls went to the spool, so the server's rate is overstated.")


def main() -> None:
    cluster = PostgresCluster(synced=True)
    try:
        with tempfile.TemporaryDirectory() as name:
            direct, behind = (create_ledger(cluster, Path(name, home)) for home in ("direct", "served"))
            with start_server(behind, Path(name)) as through_server:
                _report_throughput(
                    create_ledger_guard(lambda _: direct), create_airlock_guard(cluster.create_schema()), through_server
                )
            for env in (direct, behind):
                run_command(["owl", "verify"], env)
    finally:
        cluster.close()


def _report_throughput(at_store: Guard, airlock: Guard, through_server: Guard) -> None:
    print("| work | clients | way in | a second | median | 99th percentile | beside airlock-sdk |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    for work in WORKLOADS:
        for clients in CLIENTS:
            theirs = measure_throughput(airlock, work, clients)
            print(f"| {work} | {clients} | airlock-sdk, at the store | {theirs} | |")
            for way, guard in (("at the store", at_store), ("through `owl serve`", through_server)):
                ours = measure_throughput(guard, work, clients)
                print(
                    f"| {work} | {clients} | {way} | {ours} | {ours.per_second / theirs.per_second:.1f}x |", flush=True
                )


if __name__ == "__main__":
    main()
