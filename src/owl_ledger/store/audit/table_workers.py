"""Run the checks of the derived tables and of the database file, for a large ledger in several processes.

The checks are numbered tasks. A pipe holds one byte for each, and a process claims a task by reading its byte.
Workers are spawned, because database connections and server threads are not fork-safe. Each has its own snapshot.
As a script, this module runs the tasks from standard input and prints their problems as JSON.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, pairwise
from typing import Final, NamedTuple
lazy from subprocess import DEVNULL, PIPE, Popen

from owl_ledger.log import get_logger
from owl_ledger.model.json_codec import decode_stored_json, encode_json
from owl_ledger.store.audit.problems import MAX_PROBLEMS_PER_CHECK, Problem, run_check
from owl_ledger.store.audit.target import AuditTarget
from owl_ledger.store.database import Database
from owl_ledger.store.home import Home
lazy from owl_ledger.store.audit import aggregate_check, row_check, storage_check

MIN_ENTRIES_PER_PROCESS = 15_000
_MAX_WORKERS: Final = 3
_MIN_RANGE_FRACTION: Final = 1 / 40
# Mapped pages count as resident memory. Only workers map the file, because an I/O error then kills the process.
_MAPPED_BYTES: Final = 128 << 20


class _Task(NamedTuple):
    name: str
    subject: str
    check: Callable[[Database], Iterable[Problem]]


_WHOLE_TABLE_TASKS: Final = (
    _Task("storage", "The database's indexes", lambda db: storage_check.check_storage(db)),
    _Task("tables", "The rows outside the ledger", lambda db: row_check.check_orphan_rows(db)),
    _Task("tables", "The table totals", lambda db: aggregate_check.check_totals(db)),
    _Task("tables", "The table activity_counts", lambda db: aggregate_check.check_activity_counts(db)),
    _Task("tables", "The table meters", lambda db: aggregate_check.check_budget_counters(db)),
    _Task("tables", "The tables holds, refusals and state", lambda db: aggregate_check.check_replayed_tables(db)),
)


def _list_tasks(entry_count: int, worker_count: int) -> list[_Task]:
    """The ranges of entries shrink, so that all processes end at about the same time."""
    bounds = [0]
    while worker_count and (remaining_count := entry_count - bounds[-1]) > entry_count * _MIN_RANGE_FRACTION:
        bounds.append(bounds[-1] + remaining_count // (worker_count + 2) + 1)
    return [
        *_WHOLE_TABLE_TASKS,
        *(
            _Task("tables", "The payments and the activity", partial(_check_range, start, end))
            for start, end in pairwise([*bounds, entry_count])
        ),
    ]


def _check_range(start: int, end: int, db: Database) -> Iterable[Problem]:
    return row_check.check_rows(db, start, end)


def _run_tasks(db: Database, tasks: list[_Task], indexes: Iterable[int]) -> dict[int, list[Problem]]:
    return {index: run_check(*tasks[index][:2], partial(tasks[index].check, db)) for index in indexes}


def _claim_tasks(queue_descriptor: int) -> Iterator[int]:
    while claimed := os.read(queue_descriptor, 1):
        yield claimed[0]


@contextmanager
def start_table_checks(target: AuditTarget, db: Database, entry_count: int) -> Iterator[Callable[[], list[Problem]]]:
    """Start the workers. Yield a function that runs the unclaimed tasks on `db` and returns the problems of all."""
    worker_count = min((os.process_cpu_count() or 1) - 1, entry_count // MIN_ENTRIES_PER_PROCESS, _MAX_WORKERS)
    tasks = _list_tasks(entry_count, worker_count)
    # -P: an agent may control the working directory, so it must not be on sys.path.
    arguments = encode_json([target.home.path, target.is_local, entry_count, worker_count])
    command = [sys.executable, "-P", "-m", __name__, arguments]
    with ExitStack() as stack:
        queue_descriptor, write_descriptor = os.pipe()
        stack.callback(os.close, queue_descriptor)
        with open(write_descriptor, "wb") as queue:
            queue.write(bytes(range(len(tasks))))
        workers = []
        for _ in range(worker_count):
            workers.append(stack.enter_context(Popen(command, stdin=queue_descriptor, stdout=PIPE, stderr=DEVNULL)))
            stack.callback(workers[-1].kill)
        yield partial(_collect_problems, db, tasks, queue_descriptor, workers)


def _collect_problems(
    db: Database, tasks: list[_Task], queue_descriptor: int, workers: list[Popen[bytes]]
) -> list[Problem]:
    results = _run_tasks(db, tasks, _claim_tasks(queue_descriptor))
    for worker in workers:
        output, _ = worker.communicate()
        if worker.returncode:
            get_logger(__name__).warning(f"A verification worker exited with {worker.returncode}; checking in process.")
        else:
            results |= {index: list(map(Problem._make, items)) for index, items in decode_stored_json(output.decode())}
    results |= _run_tasks(db, tasks, [index for index in range(len(tasks)) if index not in results])
    storage_problems, *groups = (results[index] for index in range(len(tasks)))
    table_groups, range_groups = groups[: len(_WHOLE_TABLE_TASKS) - 1], groups[len(_WHOLE_TABLE_TASKS) - 1 :]
    # A wrong row also makes its totals wrong, so rows are reported first.
    return [*[*chain(*range_groups)][:MAX_PROBLEMS_PER_CHECK], *chain(*table_groups), *storage_problems]


def _run_worker(path: str, is_local: bool, entry_count: int, worker_count: int) -> None:
    gc.disable()  # The checks create no cycles, and collection takes a tenth of their time.
    with AuditTarget(Home(path), is_local).open_snapshot() as db:
        if db.is_local:
            db.fetch_all(f"PRAGMA mmap_size = {_MAPPED_BYTES}")
        results = _run_tasks(db, _list_tasks(entry_count, worker_count), _claim_tasks(sys.stdin.fileno()))
    sys.stdout.buffer.write(encode_json(list(results.items())).encode())
    sys.stdout.flush()
    os._exit(0)  # The parent is waiting, and interpreter shutdown is slow.


if __name__ == "__main__":
    _run_worker(*decode_stored_json(sys.argv[1]))
