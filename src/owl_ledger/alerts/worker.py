"""The background process. It sends alerts and fetches the community feed, and exits when nothing is due soon.

Network requests run in their own threads. Only the main thread uses the ledger and the outbox.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Final

from owl_ledger.alerts.destinations import send_notification
from owl_ledger.alerts.messages import build_digest, build_verification_alert, collect_alerts
from owl_ledger.alerts.outbox import DeliveryQueue, load_outbox, save_outbox
from owl_ledger.guard.budgets import compute_period_bounds
from owl_ledger.ledger.community_feed import download_feed, read_fetch_status, refresh_feed, store_feed
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import VERIFICATION_FAILURE_FILE, record_pending_events
from owl_ledger.ledger.settings import Settings, compute_destination_id, get_file_version
from owl_ledger.ledger.threads import run_in_thread
from owl_ledger.ledger.worker_launcher import (
    WORKER_DIRECTORY,
    acquire_worker_lock,
    clear_pending_flag,
    has_pending_events,
    set_due_time,
    set_pending_flag,
)
from owl_ledger.log import get_logger
from owl_ledger.model.errors import ConfigurationError, LedgerError
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE, to_unix_time
from owl_ledger.store.home import Home
from owl_ledger.store.search_index import update_search_index
from owl_ledger.store.state import load_stored_patterns

_TICK_SECONDS: Final = 0.1
_IDLE_TIMEOUT_SECONDS: Final = 2.0  # Events come in bursts, and a restart costs more than waiting.
_MAX_RETRY_WAIT_SECONDS: Final = 5 * MINUTE  # For a later retry, a turn or a report restarts the worker.
_ERROR_BACKOFF_SECONDS: Final = 10 * MINUTE
_JOB_TIMEOUT_SECONDS: Final = 30 * MINUTE
_NEVER: Final = float("inf")


def run_worker(context: LedgerContext) -> None:
    """Run the due work, unless another process holds the worker lock."""
    home = context.home
    if not os.path.exists(home.config):  # Nothing is enabled, or the home was deleted and must not be recreated.
        return
    lock = _take_inherited_lock(home)
    if lock is None:
        set_pending_flag(home)
        lock = acquire_worker_lock(home)
    while lock is not None:
        try:
            AlertWorker(context).run_until_idle()
        finally:
            os.close(lock)
        lock = acquire_worker_lock(home) if has_pending_events(home) else None


def _take_inherited_lock(home: Home) -> int | None:
    with suppress(OSError):
        if os.path.samestat(os.fstat(0), os.stat(home.get_path(WORKER_DIRECTORY, "lock"))):
            lock = os.dup(0)
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            return lock
    return None


class AlertWorker:
    def __init__(self, context: LedgerContext) -> None:
        self.context, self.home = context, context.home
        self.outbox = load_outbox(self.home)
        self.settings, self.settings_version = Settings(), "unread"
        self.jobs: dict[str, tuple[Future[Any], Callable[[Future[Any]], None], float]] = {}
        self.next_scan_time = 0.0  # When to scan the ledger even without pending events.
        self.digest_retry_time = 0.0

    def run_until_idle(self) -> None:
        # Back off if this process crashes.
        set_due_time(self.home, time.time() + _ERROR_BACKOFF_SECONDS, get_file_version(self.home.config))
        last_event_time = time.monotonic()
        try:
            while os.path.isdir(self.home.get_path(WORKER_DIRECTORY)):
                if self.run_iteration():
                    last_event_time = time.monotonic()
                wait_limit = self.context.get_unix_time() + _MAX_RETRY_WAIT_SECONDS
                is_waiting = self.jobs or self.outbox.get_next_due_time() <= wait_limit
                if not is_waiting and (
                    not self.outbox.queues or time.monotonic() > last_event_time + _IDLE_TIMEOUT_SECONDS
                ):
                    set_due_time(self.home, self.get_next_due_time(), self.settings_version)
                    return
                time.sleep(_TICK_SECONDS)
        except ConfigurationError:
            set_due_time(self.home, _NEVER, get_file_version(self.home.config))
            raise

    def get_next_due_time(self) -> float:
        return min(
            self.outbox.get_next_due_time(), self.next_scan_time, self._get_digest_due_time(), self._get_feed_due_time()
        )

    def run_iteration(self) -> bool:
        """Run one non-blocking iteration. Return whether there were pending events."""
        now, has_events = self.context.get_unix_time(), clear_pending_flag(self.home)
        has_events |= self._reload_settings()
        has_finished_jobs = self._finish_jobs()
        is_due = has_events or self.next_scan_time <= now
        if is_due:
            self.next_scan_time = _NEVER
            self._run_catching_errors(self._scan_ledger)
        if is_due or has_finished_jobs or self.outbox.get_next_due_time() <= now:
            self._flush_outbox(now)
        self._start_jobs(now)
        return has_events

    def _reload_settings(self) -> bool:
        version = get_file_version(self.home.config)
        if version == self.settings_version:
            return False
        self.settings, self.settings_version = self.context.load_settings(), version
        self.outbox = self.outbox.select_destinations([compute_destination_id(url) for url in self.settings.alert_urls])
        self.outbox.digest_from = self.outbox.digest_from or self._compute_today_bounds()[0]
        return True

    def _run_catching_errors(self, work: Callable[[], None]) -> None:
        """An unreadable ledger must not prevent delivery of the outbox."""
        try:
            work()
        except Exception as error:  # A tampered entry can cause any exception.
            get_logger(__name__).warning(f"{type(error).__name__}: {error}")
            self.next_scan_time = self.context.get_unix_time() + _ERROR_BACKOFF_SECONDS

    def _scan_ledger(self) -> None:
        if not self.settings.community_patterns and load_stored_patterns(self.context.db, "community_patterns"):
            store_feed(self.context, [])
        if self.outbox.queues:
            record_pending_events(self.context, in_hook=True)
            collect_alerts(self.context, self.outbox, self.context.get_unix_time())

    def _flush_outbox(self, now: float) -> None:
        path, cause = self.home.get_path(WORKER_DIRECTORY, VERIFICATION_FAILURE_FILE), None
        with suppress(FileNotFoundError), open(path, encoding="utf-8") as file:
            cause = file.read()
            self.outbox.add_alert(build_verification_alert(cause), now)
        self.outbox.flush_groups(now)
        save_outbox(self.home, self.outbox)
        if cause is not None:
            os.unlink(path)

    def _start_jobs(self, now: float) -> None:
        for url in self.settings.alert_urls:
            name = compute_destination_id(url)
            queue = self.outbox.queues[name]
            if queue.pending and queue.due_time <= now:
                message = queue.pending[0]
                work = partial(send_notification, url, message.title, message.body, urgent=message.urgent)
                self._start_job(name, work, partial(self._record_delivery, queue))
        if self._get_digest_due_time() <= now:
            self._start_job("digest", self._run_daily_maintenance, self._post_digest)
        if self._get_feed_due_time() <= now:
            self._start_job("feed", download_feed, self._store_feed)

    def _start_job(self, name: str, work: Callable[[], Any], callback: Callable[[Future[Any]], None]) -> None:
        if name not in self.jobs:
            self.jobs[name] = (run_in_thread(work), callback, time.monotonic() + _JOB_TIMEOUT_SECONDS)

    def _finish_jobs(self) -> bool:
        ended = [name for name, (job, _, deadline) in self.jobs.items() if job.done() or time.monotonic() > deadline]
        for name in ended:
            job, callback, _ = self.jobs.pop(name)
            self._run_catching_errors(partial(callback, job))
        return bool(ended)

    def _record_delivery(self, queue: DeliveryQueue, job: Future[str | None]) -> None:
        error = job.result() if job.done() and job.exception() is None else "apprise gave no answer"
        queue.record_attempt(error, self.context.get_unix_time())

    def _compute_today_bounds(self) -> tuple[str, str]:
        return compute_period_bounds("day", self.context.get_timestamp(), self.settings.zone)

    def _get_digest_due_time(self) -> float:
        if not self.outbox.queues:
            return _NEVER
        midnight = to_unix_time(compute_period_bounds("day", self.outbox.digest_from, self.settings.zone)[1])
        return max(midnight, self.digest_retry_time)

    def _run_daily_maintenance(self) -> None:
        """Verify in a subprocess, which stores its result and raises its own alert. Then index new payments."""
        environment = {**os.environ, "OWL_HOME": self.home.path}
        command = [sys.executable, "-P", "-m", "owl_ledger", "verify"]
        subprocess.run(command, env=environment, capture_output=True, timeout=_JOB_TIMEOUT_SECONDS, check=False)
        with LedgerContext(self.home) as context:  # This thread cannot share the main thread's connection.
            update_search_index(self.home, context.db)

    def _post_digest(self, _: Future[None]) -> None:
        today = self._compute_today_bounds()[0]
        self.digest_retry_time = self.context.get_unix_time() + _ERROR_BACKOFF_SECONDS
        if self.outbox.digest_from < today:
            self.outbox.broadcast_message(
                build_digest(self.context, self.outbox.digest_from, today), self.context.get_unix_time()
            )
            self.outbox.digest_from = today

    def _get_feed_due_time(self) -> float:
        if not self.settings.community_patterns:
            return _NEVER
        last = read_fetch_status(self.home)
        return 0 if last is None else to_unix_time(last.at) + (HOUR if last.error else DAY)

    def _store_feed(self, job: Future[Any]) -> None:
        with suppress(LedgerError):  # `owl patterns list` shows the cause.
            refresh_feed(self.context, partial(job.result, 0))
