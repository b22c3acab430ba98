"""Maintenance without a daemon: the process that starts a turn or requests a report runs what is due.

All of it is on a hook's path, so it imports little until there is work, and never raises to its caller.
"""

import os
from contextlib import suppress
from typing import Final

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.usage_logs import LOG_DIRECTORY
from owl_ledger.log import get_logger
from owl_ledger.model.errors import LedgerError
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home
from owl_ledger.store.reservations import find_older_than
lazy from owl_ledger.ledger.reservations import expire_overdue_reservations, find_overdue_reservations
lazy from owl_ledger.ledger.spool import deliver_events
lazy from owl_ledger.ledger.usage_logs.tailer import read_usage_log
lazy from owl_ledger.ledger.worker_launcher import WORKER_DIRECTORY, has_alert_urls, is_worker_due, signal_worker

VERIFICATION_FAILURE_FILE: Final = "failed-verification"

_SPOOL_TIMEOUT_SECONDS: Final = 2.0
_USAGE_LOG_TIMEOUT_SECONDS: Final = 1.0


def run_maintenance(context: LedgerContext, *, in_hook: bool = False) -> None:
    """Update the ledger before a turn or a report. With `in_hook`, a long backlog is left to later turns."""
    _wake_worker(context, has_new_entries=record_pending_events(context, in_hook=in_hook))


def record_pending_events(context: LedgerContext, *, in_hook: bool) -> bool:
    """Return whether payments may have been recorded. Errors are logged, so a read-only ledger stays readable."""
    has_new_entries = os.access(context.home.spool, os.F_OK)
    try:
        flush_spool(context)
        has_new_entries |= _read_usage_log(context, _USAGE_LOG_TIMEOUT_SECONDS if in_hook else None)
        if not context.server_url:
            expire_reservations(context)
    except Exception as error:
        get_logger(__name__).warning(f"The ledger may be out of date. {error}")
    return has_new_entries


def flush_spool(context: LedgerContext) -> bool:
    """Return whether all of the caller's spooled events are recorded."""
    return not os.access(context.home.spool, os.F_OK) or deliver_events(context, _SPOOL_TIMEOUT_SECONDS)


def _read_usage_log(context: LedgerContext, timeout_seconds: float | None) -> bool:
    directory = os.path.expanduser(LOG_DIRECTORY)
    if context.token_name or not os.path.isdir(directory):  # A server's log does not belong to its caller.
        return False
    return read_usage_log(context, directory, timeout_seconds) > 0


@operation("agent", name="expire_holds")
def expire_reservations(context: LedgerContext) -> None:
    has_reservations = find_older_than(context.db, context.get_timestamp(), 1)  # Imports less than the exact test.
    if has_reservations and find_overdue_reservations(context.db, context.get_unix_time()):
        with context.open_transaction() as transaction:
            expire_overdue_reservations(transaction)
        notify_worker(context)


def notify_worker(context: LedgerContext) -> None:
    """Call once a refusal or a payment is on disk."""
    _wake_worker(context, has_new_entries=True)


def start_worker_if_due(context: LedgerContext) -> None:
    _wake_worker(context, has_new_entries=False)


def _wake_worker(context: LedgerContext, *, has_new_entries: bool) -> None:
    # A server sends its own alerts, and without a settings file the worker has no job.
    if context.server_url or not os.access(context.home.config, os.F_OK):
        return
    try:
        if (has_new_entries and has_alert_urls(context.home)) or is_worker_due(context.home):
            signal_worker(context.home)
    except Exception as error:
        get_logger(__name__).warning(f"Cannot start the worker for alerts and community patterns. {error}")


def report_verification_failure(home: Home, cause: str) -> None:
    """Queue an alert in a file, because the ledger may be impossible to open."""
    with suppress(OSError, LedgerError):
        if has_alert_urls(home):
            path = os.path.join(home.create_directory(WORKER_DIRECTORY), VERIFICATION_FAILURE_FILE)
            write_atomically(path, cause.encode(errors="replace"))
            signal_worker(home)
