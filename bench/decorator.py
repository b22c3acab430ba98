"""The decorator compared with airlock-sdk at equal durability, and under eight concurrent writers."""

import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import apsw

from bench.timing import format_duration, measure_medians, report_row, report_speedup
from owl_ledger import ExpectedPayment, Ledger, PaymentBlocked

Tool = Callable[[], object]
_counter = itertools.count(1)


def search_docs(query: str, limit: int, idempotency_key: str | None = None) -> dict[str, object]:
    return {"hits": [{"title": f"About {query}", "rank": 1}], "more": False}


def send_usdc(to: str, amount: str, idempotency_key: str | None = None) -> dict[str, str]:
    return {"status": "success", "tx_hash": "0x" + os.urandom(32).hex()}


def declare_payment(to: str, amount: str) -> ExpectedPayment:
    return ExpectedPayment(amount=amount, currency="USDC", payee=to)


def make_search_workload(tool: Callable[..., object]) -> Tool:
    return lambda: tool(query=f"release notes {next(_counter)}", limit=5)


def make_payment_workload(tool: Callable[..., object]) -> Tool:
    return lambda: tool(to="0x" + os.urandom(20).hex(), amount=f"0.{next(_counter) % 89 + 10}")


def _wrap_with_airlock(path: Path, function: Callable[..., object], *, synced: bool) -> Callable[..., object]:
    import airlock
    from airlock import Decision, Effect, Money, Policy, Reversibility, Rule
    from airlock.store.sqlite import SqliteStore

    class SyncedStore(SqliteStore):
        """airlock-sdk has no setting for synchronous commits."""

        def _conn(self):
            connection = super()._conn()
            if connection is not getattr(self, "_synced", None):
                connection.execute("PRAGMA synchronous=FULL")
                self._synced = connection
            return connection

    store = (SyncedStore if synced else SqliteStore)(str(path))
    store.ensure_schema()
    airlock.init(store=store, policy=Policy(rules=[Rule(match="tool.*", decision=Decision.AUTO)]))
    return airlock.guard(
        f"tool.{function.__name__}",
        cost=Money(amount="5.00", currency="USD"),
        reversibility=Reversibility.IRREVERSIBLE,
        effect=Effect(key_param="idempotency_key"),
    )(function)


def _make_commit_workload(path: Path, synchronous: str, count: int) -> Tool:
    """Return the lower bound: `count` commits of one row each."""
    connection = apsw.Connection(str(path))
    connection.execute(f"PRAGMA journal_mode = WAL; PRAGMA synchronous = {synchronous}; CREATE TABLE t (a)").fetchall()
    return lambda: connection.executemany("INSERT INTO t VALUES (?)", [("x" * 300,)] * count)


def _report_baseline(name: str, times: dict[str, float]) -> None:
    ours, baseline = times["ours"], times["floor"]
    report_row(
        "the same, beside the machine's limit",
        format_duration(ours),
        f"{name}: {format_duration(baseline)}",
        f"{ours / baseline:.1f}x",
    )


def compare_with_airlock(directory: Path) -> None:
    with Ledger(directory / "library") as ledger:
        theirs = _wrap_with_airlock(directory / "airlock.db", search_docs, synced=False)
        baseline = _make_commit_workload(directory / "floor.db", "NORMAL", 1)
        times = measure_medians(
            {
                "ours": make_search_workload(ledger.guard(search_docs)),
                "theirs": make_search_workload(theirs),
                "floor": baseline,
            },
            15,
            500,
        )
        report_speedup("an ordinary call, decorator", times["ours"], "airlock-sdk", times["theirs"], 5)
        _report_baseline("one bare commit", times)

        ours, theirs = (
            ledger.guard(send_usdc),
            _wrap_with_airlock(directory / "airlock-synced.db", send_usdc, synced=True),
        )
        baseline = _make_commit_workload(directory / "floor-synced.db", "FULL", 2)
        declared = ledger.guard(pays=declare_payment)(send_usdc)
        workloads = {"ours": ours, "declared": declared, "theirs": theirs}
        times = measure_medians(
            {name: make_payment_workload(tool) for name, tool in workloads.items()} | {"floor": baseline}, 15, 100
        )
        report_speedup(
            "a declared payment, decorator, synced", times["declared"], "airlock-sdk, synced", times["theirs"], 1
        )
        report_speedup(
            "a detected payment, decorator, synced", times["ours"], "airlock-sdk, synced", times["theirs"], 0.75
        )
        _report_baseline("two bare synced commits", times)

        duplicate_arguments = {"to": "0x" + "a1" * 20, "amount": "5"}
        assert theirs(**duplicate_arguments) == theirs(**duplicate_arguments), "the peer paid twice"
        ours(**duplicate_arguments)
        try:
            ours(**duplicate_arguments)
        except PaymentBlocked:
            return
        raise AssertionError("we paid twice")


def measure_disk_usage(directory: Path) -> None:
    for name, caller, tool in (
        ("an ordinary call", make_search_workload, search_docs),
        ("a payment", make_payment_workload, send_usdc),
    ):
        home, count = directory / f"disk-{tool.__name__}", 5000
        with Ledger(home) as ledger:
            call = caller(ledger.guard(tool))
            for _ in range(count):
                call()
        size = sum(path.stat().st_size for path in home.rglob("*") if path.is_file())
        report_row(f"disk for {name}, all entries and indexes", f"{size // count:,} bytes")


def _run_writer(home: Path) -> tuple[list[float], list[float]]:
    times: tuple[list[float], list[float]] = ([], [])
    with Ledger(home) as ledger:
        calls = (make_search_workload(ledger.guard(search_docs)), make_payment_workload(ledger.guard(send_usdc)))
        for number in range(2000):
            is_payment = number % 10 == 0
            started = time.perf_counter()
            calls[is_payment]()
            if number:  # The first of each kind loads its modules.
                times[is_payment].append(time.perf_counter() - started)
    return times


def measure_concurrent_writers(directory: Path) -> None:
    with multiprocessing.get_context("spawn").Pool(8) as pool:
        results = pool.map(_run_writer, [directory / "writers"] * 8)
    for index, name in enumerate(("an ordinary call", "a payment")):
        percentiles = statistics.quantiles([seconds for result in results for seconds in result[index]], n=100)
        report_row(
            f"{name} while eight processes write continuously",
            f"p99 {format_duration(percentiles[98])}",
            f"median {format_duration(percentiles[49])}",
        )
