"""Run several requests under one lock, signature and commit, so that one of them can still fail alone."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from types import TracebackType
from typing import Any, Final, NamedTuple, Self

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.tokens import ApiToken
from owl_ledger.model.errors import UnavailableError
from owl_ledger.model.timestamps import format_timestamp
from owl_ledger.server.ledger_pool import set_caller
from owl_ledger.server.monitoring import BATCH_RETRIES, LOCK_WAIT_SECONDS, measure_lock_waits
from owl_ledger.store.store import Store, Transaction
lazy from owl_ledger.store.postgres import RolledBackError
lazy from owl_ledger.store.write_cache.database import CachingDatabase

BUSY_MESSAGE: Final = "The ledger is busy, or its database does not respond."
_MAX_BATCH_SECONDS: Final = 0.2  # Other servers wait for the lock meanwhile.
_MAX_SPECULATIVE_RUNS: Final = 2


class Job(NamedTuple):
    function: Callable[[LedgerClient], Any]  # It runs again if its first run is rolled back.
    deadline: float  # The monotonic time after which it is not started, because its client has timed out.
    handle: Any  # Identifies the job to the receiver of the results.


class JobResult(NamedTuple):
    value: Any
    error: Exception | None


type ResultReceiver = Callable[[list[tuple[Job, JobResult]]], object]


class BatchTransaction(Transaction):
    """A transaction that each request enters in turn. The first takes the lock, and only `commit` releases it."""

    is_open = has_failed = is_verified = False

    @cached_property
    def verified_headers(self) -> dict[tuple[str, str], ApiToken]:
        """The token of each secret and patterns version that passed its checks. No request in a batch alters them."""
        return {}

    def __enter__(self) -> Self:
        if not self.is_open:
            self.verified_headers.clear()  # Another writer may commit before the lock is acquired.
            super().__enter__()
            self.is_open = True
        self.unix_time = self._clock()
        self.timestamp = format_timestamp(self.unix_time)
        return self

    def __exit__(self, error_type: type[BaseException] | None, error: object, traceback: TracebackType | None) -> None:
        self.has_failed |= error_type is not None

    def get_integrity_error(self) -> str | None:
        error = None if self.is_verified else super().get_integrity_error()
        self.is_verified = error is None
        return error

    def commit(self) -> None:
        super().__exit__(None, None, None)


class BatchExecutor:
    """On PostgreSQL, a batch runs while the commit of the previous batch is still in flight."""

    def __init__(self, client: LedgerClient, deliver_results: ResultReceiver, poll_queue: Callable[[], None]) -> None:
        """`deliver_results` gets each job once, after its commit. `poll_queue` adds new jobs to `pending`."""
        self.pending: deque[Job] = deque()
        self._client, self._deliver_results, self._poll_queue = client, deliver_results, poll_queue
        self._rejected_jobs: list[Job] = []  # Of a batch that PostgreSQL rolled back.
        self._store: Store | None = None
        self._cache: CachingDatabase | None = None  # SQLite's reads are in-process, and need none.

    @property
    def is_idle(self) -> bool:
        return not (self.pending or self._rejected_jobs or (self._cache and self._cache.is_committing))

    def advance(self) -> None:
        """Run the next batch or, if there is none, wait for the commit in flight."""
        if self._rejected_jobs:
            jobs, self._rejected_jobs = self._rejected_jobs, []
            self._run_separately(jobs)
        elif self.pending:
            self._run_pending_jobs()
        elif self._cache:
            self._cache.finish_commit()

    def close(self) -> None:
        self._reset_cache(is_speculative=False)
        while not self.is_idle:
            self.advance()
        self._reset_cache(is_speculative=False)
        set_caller(self._client.context, "", "owner")
        self._client.close()

    def _open_store(self) -> Store:
        store = self._client.context.store
        if store is not self._store:
            self._store = store
            if store.db.is_local:
                measure_lock_waits(store.db)
            else:
                store.db = self._cache = CachingDatabase(store.db, LOCK_WAIT_SECONDS.observe)  # type: ignore[arg-type]
        return store

    def _reset_cache(self, *, is_speculative: bool) -> None:
        if self._cache:
            self._cache.start_batch(is_speculative=is_speculative)

    def _run_pending_jobs(self) -> None:
        jobs: list[Job] = []
        try:
            self._run_with_retries(jobs)
        except Exception as error:  # The database is unavailable, or the commit's outcome is unknown.
            jobs = jobs or [self.pending.popleft() for _ in range(len(self.pending))]
            self._deliver_results([(job, JobResult(None, error)) for job in jobs])

    def _run_with_retries(self, jobs: list[Job]) -> None:
        """Move jobs from `pending` to `jobs`, and run them."""
        store = self._open_store()
        if len(self.pending) == 1 and not self._cache:  # Its own transaction lets an ordinary call skip the sync.
            job = self.pending.popleft()
            self._deliver_results([(job, self._run_job(job))])
            return
        for run_index in range(_MAX_SPECULATIVE_RUNS + 1):
            self.pending.extendleft(reversed(jobs))
            jobs.clear()
            self._reset_cache(is_speculative=run_index < _MAX_SPECULATIVE_RUNS)
            if self._run_batch(store, jobs):
                return
            store.db.rollback()
            if not (self._cache and self._cache.is_mispredicted):
                break
            BATCH_RETRIES.labels("cache_miss").inc()
        self._run_separately(jobs)

    def _run_separately(self, jobs: list[Job]) -> None:
        """Give each job its own transaction, so that one fails alone."""
        BATCH_RETRIES.labels("error").inc()
        self._reset_cache(is_speculative=False)
        for job in jobs:
            self._deliver_results([(job, self._run_job(job))])

    def _run_batch(self, store: Store, jobs: list[Job]) -> bool:
        """Return False if nothing was committed and the jobs must run again."""
        context, cache = self._client.context, self._cache
        context.batch_transaction = batch = BatchTransaction(store, context.get_unix_time)
        try:
            results = list(self._iterate_results(batch, jobs))
        finally:
            context.batch_transaction = None
        if batch.has_failed:
            return False
        try:
            if cache:
                cache.validate_assumptions()
                cache.on_next_commit = partial(self._complete_batch, results) if batch.is_open else None
            if batch.is_open:
                batch.commit()
        except UnavailableError:
            if cache is None or cache.may_have_committed:
                raise
            return False
        if not (cache and batch.is_open):
            self._deliver_results(results)
        return True

    def _iterate_results(self, batch: BatchTransaction, jobs: list[Job]) -> Iterator[tuple[Job, JobResult]]:
        cache, deadline = self._cache, time.monotonic() + _MAX_BATCH_SECONDS
        while self.pending and not (jobs and (batch.has_failed or time.monotonic() > deadline)):
            jobs.append(self.pending.popleft())
            yield jobs[-1], self._run_job(jobs[-1])
            if cache and cache.is_committing:
                cache.finish_commit(wait=not self.pending)
                if not self.pending:  # The position is validated later, so jobs that arrived meanwhile may join.
                    self._poll_queue()

    def _complete_batch(self, results: list[tuple[Job, JobResult]], error: UnavailableError | None) -> None:
        if isinstance(error, RolledBackError):
            self._rejected_jobs += [job for job, _ in results]
        else:
            self._deliver_results([(job, JobResult(None, error)) for job, _ in results] if error else results)

    def _run_job(self, job: Job) -> JobResult:
        if time.monotonic() > job.deadline:
            return JobResult(None, UnavailableError(BUSY_MESSAGE))
        try:
            return JobResult(job.function(self._client), None)
        except Exception as error:
            return JobResult(None, error)
