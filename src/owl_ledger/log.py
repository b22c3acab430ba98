"""Loggers for the package. `logging` is imported on first use, because most hook processes log nothing.

A warning is printed to stderr. An exception is stored in the home's error log for `owl doctor`, as its type and
stack frames: its message may quote a tool's arguments, so no handler receives it.
"""

import os
import sys
import time
from typing import Final
lazy import logging
lazy import traceback
lazy from contextlib import suppress

_ERROR_LOG: Final = "errors.log"
_MAX_LOG_BYTES: Final = 256 * 1024
_MAX_FRAMES: Final = 4
_REPORT_SECONDS: Final = 7 * 24 * 3600
_TIME_FORMAT: Final = "%Y-%m-%dT%H:%M:%SZ"

_home_path = ""


def set_log_directory(home_path: str) -> None:
    global _home_path
    _home_path = home_path


def get_logger(name: str) -> logging.Logger:
    package_logger, logger = logging.getLogger("owl_ledger"), logging.getLogger(name)
    if not package_logger.handlers:
        handler = logging.Handler(logging.WARNING)
        handler.emit = _print_record  # type: ignore[method-assign]
        package_logger.addHandler(handler)
    logger.addFilter(_store_exception)
    return logger


def list_logged_errors(home_path: str) -> list[str]:
    """Return the last week's lines of the error log, oldest first. Each is `TIMESTAMP LOGGER: MESSAGE`."""
    cutoff = time.strftime(_TIME_FORMAT, time.gmtime(time.time() - _REPORT_SECONDS))
    lines: list[str] = []
    for name in (f"{_ERROR_LOG}.1", _ERROR_LOG):
        with suppress(OSError), open(os.path.join(home_path, name), encoding="utf-8", errors="replace") as file:
            lines += (line.rstrip() for line in file if line >= cutoff)
    return lines


def _print_record(record: logging.LogRecord) -> None:
    """Print to the current stderr, unless the application's root logger does."""
    if not any(getattr(handler, "stream", None) is sys.stderr for handler in logging.root.handlers):
        with suppress(OSError, ValueError):
            print(f"owl-ledger: {record.getMessage()}", file=sys.stderr)


def _store_exception(record: logging.LogRecord) -> bool:
    if record.exc_info and (error := record.exc_info[1]):
        frames = traceback.extract_tb(error.__traceback__)[: -_MAX_FRAMES - 1 : -1]
        stack = " < ".join(f"{frame.filename.rpartition('/owl_ledger/')[2]}:{frame.lineno}" for frame in frames)
        record.msg, record.args, record.exc_info = f"{record.getMessage()} {type(error).__name__} at {stack}", (), None
        if _home_path:
            with suppress(OSError):
                _append_line(f"{time.strftime(_TIME_FORMAT, time.gmtime())} {record.name}: {record.msg}\n")
    return True


def _append_line(line: str) -> None:
    path = os.path.join(_home_path, _ERROR_LOG)
    with open(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
        file.write(line.encode(errors="replace"))
        if file.tell() > _MAX_LOG_BYTES:
            os.replace(path, f"{path}.1")
