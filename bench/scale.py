"""Large ledgers compared with small ones, and with Spend Ledger."""

import asyncio
import json
import random
import shutil
import socket
import statistics
import string
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import httpx2
from mcp import Client, StdioServerParameters

from bench.datasets import copy_in_format_1, log_calls, store_payments, write_payments
from bench.decorator import make_payment_workload, send_usdc
from bench.timing import (
    BIN,
    ResourceUsage,
    build_environment,
    format_duration,
    measure_command,
    measure_medians,
    report_row,
    report_slowdown,
    report_speedup,
    run_command,
)
from owl_ledger import Ledger

_COMMANDS = ("spend list", "spend summary", "spend review", "budget list", "ledger list", "ledger stats")
_MCP_TOOLS = {
    "owl_ledger_query": {},
    "owl_ledger_stats": {},
    "owl_ledger_export": {"format": "csv"},
    "owl_spend_list": {},
    "owl_spend_summary": {},
    "owl_spend_budget": {},
}
_PAGES = (
    *("/", "/payments", "/payments/{id}", "/spending/service", "/spending/skill", "/spending/tool", "/spending/day"),
    *("/review", "/stopped", "/budgets", "/activity", "/tools"),
)
_SEARCHED_PAYMENT_COUNT = 1_000_000
_SEARCHES = {"an absent word": "nowhere", "an amount": "0.05", "a common word": "research", "several words": "item 7"}


def _measure_batch_jobs(home: Path, source: Path) -> dict[str, ResourceUsage]:
    jobs = {
        "import": ["import", source],
        "verify": ["verify"],
        "export": ["spend", "export"],
        **{
            f"export as {name}": ["spend", "export", "-f", name, "--in", "USD"] for name in ("xlsx", "beancount", "ofx")
        },
        "backup": ["backup", home.with_suffix(".backup")],
    }
    finished = {name: measure_command(["owl", *arguments], build_environment(home)) for name, arguments in jobs.items()}
    home.with_suffix(".backup").unlink()
    copy_in_format_1(home, old_home := home.with_suffix(".format-1"))
    finished["migrate from format 1"] = measure_command(["owl", "spend", "list"], build_environment(old_home))
    shutil.rmtree(old_home)
    return finished


def _measure_reconciliation(directory: Path, row_count: int) -> dict[str, ResourceUsage]:
    """Record a statement of `row_count` rows in an empty ledger, then match it against that ledger."""
    generator, path = random.Random(row_count), directory / "statement.csv"
    vendors = ["".join(generator.choices(string.ascii_uppercase, k=7)) for _ in range(row_count // 50)]
    with path.open("w") as file:
        file.write("Date,Description,Amount,Currency,Reference\n")
        for index in range(row_count):
            day, cents = date(2026, 1, 1) + timedelta(365 * index // row_count), generator.randrange(1, 5000)
            file.write(f"{day},POS {generator.choice(vendors)} NEW YORK,-{cents / 100:.2f},USD,R{index:08d}\n")
    environment = build_environment(directory / f"reconciled-{row_count}")
    jobs = {"reconcile --apply": ["--apply"], "reconcile": []}
    return {
        name: measure_command(["owl", "reconcile", path, "--json", *flags], environment) for name, flags in jobs.items()
    }


def _report_growth(
    unit: str, count: int, large: dict[str, ResourceUsage], tenth: dict[str, ResourceUsage], max_megabytes: int
) -> None:
    for name, (seconds, megabytes) in large.items():
        ratio = seconds / tenth[name].seconds
        report_row(
            f"{name}, {count:,} {unit}",
            f"{format_duration(seconds)}, {megabytes:.0f} MB",
            f"{count // 10:,}: {format_duration(tenth[name].seconds)}",
            f"{ratio:.1f}x",
            f"linear (to 12x), under {max_megabytes} MB",
            ratio <= 12 and megabytes < max_megabytes,
        )


def _compare_with_spend_ledger(home: Path, source: Path, count: int, checkout: Path) -> None:
    env = {**build_environment(home), "SPEND_LEDGER_LOG": str(source)}
    for flags, target in ((["--summary", "daily"], 10), (["--by-service"], 10), (["--verify"], 1)):
        ours = lambda flags=flags: run_command(["query-log.sh", *flags], build_environment(home))  # noqa: E731
        theirs = lambda flags=flags: run_command(["bash", checkout / "scripts/query-log.sh", *flags], env)  # noqa: E731
        assert len(json.loads(ours())) >= len(json.loads(theirs())) > 0
        times = measure_medians({"ours": ours, "theirs": theirs}, 5)
        work = f"`query-log.sh {' '.join(flags)}`, {count:,} payments"
        report_speedup(work, times["ours"], "Spend Ledger", times["theirs"], target)


def _set_budgets(home: Path) -> None:
    for per in ("session", "day", "month"):
        run_command(
            ["owl", "budget", "set", "100000000", "USD", "--per", per, "--rate", "USDC=1"], build_environment(home)
        )


def _measure_payment_with_budgets(large: Path, empty: Path, count: int) -> None:
    with Ledger(large) as full, Ledger(empty) as new:
        times = measure_medians(
            {
                "large": make_payment_workload(full.guard(send_usdc)),
                "empty": make_payment_workload(new.guard(send_usdc)),
            },
            9,
            100,
        )
    report_slowdown(
        f"a payment with three budgets, after {count:,}", times["large"], "an empty ledger", times["empty"], 1.5
    )


async def _measure_mcp_tools(home: Path) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in _MCP_TOOLS}
    async with Client(
        StdioServerParameters(command=str(BIN / "owl"), args=["mcp"], env=build_environment(home))
    ) as client:
        for name, arguments in [*_MCP_TOOLS.items()] * 9:
            started = time.perf_counter()
            assert not (await client.call_tool(name, arguments)).is_error
            times[name].append(time.perf_counter() - started)
    return {f"MCP `{name}`": statistics.median(samples) for name, samples in times.items()}


@contextmanager
def _open_dashboard(home: Path) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    env = {**build_environment(home), "SPEND_LEDGER_PORT": str(port)}
    run_command(["dashboard.sh", "start"], env)
    try:
        headers = {"Authorization": f"Bearer {json.loads((home / 'dashboard.json').read_text())['owner']}"}
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, trust_env=False, timeout=60) as client:
            yield client
    finally:
        run_command(["dashboard.sh", "stop"], env)


def _measure_pages(home: Path) -> dict[str, float]:
    payment = json.loads(run_command(["owl", "spend", "list", "-n", "1", "--json"], build_environment(home)))[0]["id"]
    with _open_dashboard(home) as client:
        get = lambda path: client.get(path.format(id=payment)).raise_for_status()  # noqa: E731
        return measure_medians({f"page `{path}`": lambda path=path: get(path) for path in _PAGES}, 7)


def _measure_text_search(small: Path, large: Path) -> None:
    """Time the first page of matches. On the large ledger it must be full, unless the word is absent."""
    with _open_dashboard(small) as small_client, _open_dashboard(large) as large_client:
        for name, text in _SEARCHES.items():
            requests = {
                size: lambda client=client, text=text: client.get("/payments", params={"q": text}).raise_for_status()
                for size, client in (("small", small_client), ("large", large_client))
            }
            assert ("cursor=2" in requests["large"]().text) == (text != "nowhere")
            times = measure_medians(requests, 15)
            work = f"text search for {name} (`{text}`), {_SEARCHED_PAYMENT_COUNT:,} payments"
            report_slowdown(work, times["large"], "1,000", times["small"], 3)


def _measure_reads(home: Path) -> Mapping[str, float]:
    env = build_environment(home)
    commands = measure_medians(
        {f"`owl {line}`": lambda line=line: run_command(["owl", *line.split()], env) for line in _COMMANDS}, 5
    )
    return commands | asyncio.run(_measure_mcp_tools(home)) | _measure_pages(home)


def measure_large_ledgers(directory: Path, large: int, spend_ledger: Path | None) -> None:
    small, middle = 1000, large // 10
    homes, jobs = {count: directory / f"ledger-{count}" for count in (small, middle, large)}, {}
    for count, home in homes.items():
        source = directory / f"payments-{count}.jsonl"
        write_payments(source, count)
        jobs[count] = _measure_batch_jobs(home, source)
        if count == 100_000 and spend_ledger:
            _compare_with_spend_ledger(home, source, count, spend_ledger)
        source.unlink()
    _report_growth("payments", large, jobs[large], jobs[middle], 200)
    _report_growth(
        "rows", middle, *(_measure_reconciliation(directory, count) for count in (middle, middle // 10)), 300
    )

    for count in (small, large):
        log_calls(homes[count], count)
        _set_budgets(homes[count])
    small_times, large_times = _measure_reads(homes[small]), _measure_reads(homes[large])
    for name in large_times:
        report_slowdown(
            f"{name}, {large:,} payments and as many calls", large_times[name], f"{small:,}", small_times[name], 3
        )
    searched_home = homes.get(_SEARCHED_PAYMENT_COUNT)
    if searched_home is None:
        store_payments(searched_home := directory / "searched", _SEARCHED_PAYMENT_COUNT)
    _measure_text_search(homes[small], searched_home)
    _set_budgets(directory / "empty")
    _measure_payment_with_budgets(homes[large], directory / "empty", large)
