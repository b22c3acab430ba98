"""`owl serve`, which kills itself at the point of a batch that the file CRASH_POINT_FILE in its home names."""

import os
import signal
from functools import wraps
from pathlib import Path

from owl_ledger.cli.entry import run_owl
from owl_ledger.server.batch import BatchExecutor
from owl_ledger.store.postgres import PostgresDatabase
from owl_ledger.store.write_cache.database import CachingDatabase

CRASH_POINT_FILE = "crash-point"
CRASH_POINTS = ("between_requests", "under_lock", "before_commit", "commit_in_flight", "after_commit")


def install_crash_points(path):
    """A crash needs a batch of two or more requests, one of which has reserved or recorded a payment."""
    batch = {"job_count": 0, "has_payment": False}

    def is_armed(point):
        return batch["job_count"] >= 2 and batch["has_payment"] and path.exists() and path.read_text() == point

    def crash_if_armed(point):
        if is_armed(point):
            path.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    def intercept(owner, name):
        def install_interceptor(interceptor):
            method = getattr(owner, name)
            setattr(owner, name, wraps(method)(lambda *args: interceptor(method, *args)))

        return install_interceptor

    @intercept(BatchExecutor, "_run_batch")
    def run_batch(method, *args):
        batch.update(job_count=0, has_payment=False)
        try:
            return method(*args)
        finally:
            batch.update(job_count=0)

    @intercept(BatchExecutor, "_run_job")
    def run_job(method, *args):
        batch["job_count"] += 1
        crash_if_armed("between_requests")
        return method(*args)

    @intercept(CachingDatabase, "_buffer_insert")
    def buffer_insert(method, db, plan, sql, row):
        batch["has_payment"] |= plan.insert_table == "entries" and row[1] in ("reserve", "payment")
        return method(db, plan, sql, row)

    @intercept(CachingDatabase, "commit")
    def flush_and_commit(method, db):
        crash_if_armed("under_lock")
        method(db)

    @intercept(PostgresDatabase, "start_commit")
    def start_commit(method, db, on_result):
        if is_armed("before_commit"):
            db.fetch_all("SELECT 1")  # PostgreSQL has now run the writes.
            crash_if_armed("before_commit")
        if is_armed("after_commit"):
            db.commit()
            crash_if_armed("after_commit")
        method(db, on_result)
        crash_if_armed("commit_in_flight")


if __name__ == "__main__":
    install_crash_points(Path(os.environ["OWL_HOME"], CRASH_POINT_FILE))
    run_owl()
