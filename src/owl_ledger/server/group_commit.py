"""The thread that takes all queued tool-call requests as one batch, and delivers their results after its commit."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.server.batch import BatchExecutor, Job, JobResult, ResultReceiver
from owl_ledger.server.monitoring import BATCH_SIZE

QUEUE_TIMEOUT_SECONDS: Final = 3.0
_MAX_BATCH_SIZE: Final = 64


class GroupCommitter:
    def __init__(self, client: LedgerClient, deliver_results: ResultReceiver) -> None:
        """`deliver_results` is called in the committer's thread."""
        self._executor = BatchExecutor(client, self._report_results, self._poll_queue)
        self._is_closing = False
        self._deliver_results = deliver_results
        self._queue: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[LedgerClient], Any], handle: object) -> None:
        self._queue.put(Job(function, time.monotonic() + QUEUE_TIMEOUT_SECONDS, handle))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join(QUEUE_TIMEOUT_SECONDS)

    def _report_results(self, results: list[tuple[Job, JobResult]]) -> None:
        BATCH_SIZE.observe(len(results))
        self._deliver_results(results)

    def _poll_queue(self, *, wait: bool = False) -> None:
        pending = self._executor.pending
        with suppress(Empty):
            while len(pending) < _MAX_BATCH_SIZE and not self._is_closing:
                if job := self._queue.get(block=wait and not pending):
                    pending.append(job)
                else:
                    self._is_closing = True

    def _run_loop(self) -> None:
        with closing(self._executor):
            while not self._is_closing:
                self._poll_queue(wait=self._executor.is_idle)
                self._executor.advance()
