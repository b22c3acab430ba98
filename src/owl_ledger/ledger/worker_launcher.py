"""Start the detached worker that sends alerts and fetches the community feed.

Files in the home's `background/`: the worker holds `lock`; `news` marks unread entries; `due` has the time of its
next job and the settings version; `starting` exists until a new worker runs; `errors` is its stderr.
"""

import os
import sys
import time
from contextlib import suppress
from typing import Final
lazy import fcntl
lazy import json
lazy import subprocess
lazy from _thread import start_new_thread

from owl_ledger.ledger.settings import get_file_version, read_settings_text
from owl_ledger.store.files import open_private, write_atomically
from owl_ledger.store.home import Home

WORKER_DIRECTORY: Final = "background"
_START_TIMEOUT_SECONDS: Final = 10


def has_alert_urls(home: Home) -> bool:
    """A substring test, because parsing TOML would add a third to a hook's time."""
    return "://" in _read_uncommented_settings(home)


def _read_uncommented_settings(home: Home) -> str:
    return "\n".join(line for line in read_settings_text(home.config).split("\n") if not line.lstrip().startswith("#"))


def is_worker_due(home: Home) -> bool:
    try:
        due_time, version = home.read_text(f"{WORKER_DIRECTORY}/due").split(" ")
        return float(due_time) <= time.time() or version != get_file_version(home.config) or has_pending_events(home)
    except ValueError:
        return has_alert_urls(home) or "community_patterns" in _read_uncommented_settings(home)


def set_due_time(home: Home, unix_time: float, settings_version: str) -> None:
    """A worker calls this first, which also confirms its start."""
    write_atomically(home.get_path(WORKER_DIRECTORY, "due"), f"{unix_time} {settings_version}".encode())
    _remove_flag(home, "starting")


def has_pending_events(home: Home) -> bool:
    return os.access(home.get_path(WORKER_DIRECTORY, "news"), os.F_OK)


def signal_worker(home: Home) -> None:
    """Set the flag first: an exiting worker checks it again after it has released the lock."""
    set_pending_flag(home)
    start_worker(home)


def set_pending_flag(home: Home) -> None:
    _create_flag(home, "news")


def clear_pending_flag(home: Home) -> bool:
    return _remove_flag(home, "news")


def _create_flag(home: Home, name: str) -> None:
    open(os.path.join(home.create_directory(WORKER_DIRECTORY), name), "ab", opener=open_private).close()


def _remove_flag(home: Home, name: str) -> bool:
    with suppress(FileNotFoundError):
        os.unlink(home.get_path(WORKER_DIRECTORY, name))
        return True
    return False


def acquire_worker_lock(home: Home) -> int | None:
    """Return the file descriptor that holds the lock, or None if another process holds it."""
    descriptor = open_private(os.path.join(home.create_directory(WORKER_DIRECTORY), "lock"), os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def start_worker(home: Home) -> None:
    """The child inherits the lock as its stdin, so a looping agent cannot start a second worker while it loads."""
    lock = acquire_worker_lock(home)
    if lock is None:
        return
    with open(lock, "rb"), open(home.get_path(WORKER_DIRECTORY, "errors"), "wb", opener=open_private) as error_log:
        _create_flag(home, "starting")
        try:
            # A host waits for a hook's pipes to close, and may kill its process group. -P ignores the agent's cwd.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "owl_ledger", "background"],
                env=_build_environment(home),
                stdin=lock,
                stdout=error_log,
                stderr=error_log,
                start_new_session=True,
            )
        except Exception as error:
            error_log.write(f"{type(error).__name__}: {error}\n".encode(errors="replace"))
            raise
    start_new_thread(process.wait, ())


def _build_environment(home: Home) -> dict[str, str]:
    """Undo the variables that `owl run` sets, because the worker outlives its proxy."""
    original = json.loads(os.environ.get("OWL_RUN_ORIGINAL_ENVIRONMENT", "{}"))
    environment = os.environ | original | {"OWL_HOME": home.path, "OWL_SERVER": ""}
    return {name: value for name, value in environment.items() if value is not None}


def find_start_failure(home: Home) -> str | None:
    """Return the last error line of a worker that failed to start. Waits for a start in progress."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while os.path.exists(flag_path := home.get_path(WORKER_DIRECTORY, "starting")):
        if (lock := acquire_worker_lock(home)) is not None:
            with open(lock, "rb"):
                last_line = home.read_text(f"{WORKER_DIRECTORY}/errors").rpartition("\n")[2]
                return (last_line or "The process exited without output.") if os.path.exists(flag_path) else None
        if time.monotonic() > deadline:
            return f"The process did not start within {_START_TIMEOUT_SECONDS} seconds."
        time.sleep(0.05)
    return None
