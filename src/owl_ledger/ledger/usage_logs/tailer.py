"""Read the new lines of the usage log. If there are none, this lists the directory and opens no file."""

import os
import time
from collections.abc import Iterator
from hashlib import sha256
from typing import BinaryIO, Final

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.settings import get_file_version
from owl_ledger.ledger.usage_logs.positions import LogPosition, get_usage_positions
from owl_ledger.log import get_logger
from owl_ledger.rpc.errors import ForbiddenError
lazy from owl_ledger.ledger.settings_editor import get_masked_settings
lazy from owl_ledger.ledger.usage_logs.clawrouter import parse_lines
lazy from owl_ledger.ledger.usage_logs.recorder import record_usage

BATCH_BYTES: Final = 1 << 17  # About 700 lines, which bounds the time that one batch holds the write lock.
_TAIL_BYTES: Final = 1 << 14


def read_usage_log(context: LedgerContext, directory: str, timeout_seconds: float | None) -> int:
    """Record new lines, and return the number of payments. With a timeout, the newest file is read first."""
    deadline = time.monotonic() + (timeout_seconds or float("inf"))
    location = f"{os.uname().nodename}:{directory}"
    positions = get_usage_positions(context, location)
    changed_names = [
        name
        for name in sorted(filter(_is_log_file, os.listdir(directory)), reverse=bool(timeout_seconds))
        if get_file_version(os.path.join(directory, name)) != positions.get(name, LogPosition()).version
    ]
    if not changed_names or not get_masked_settings(context)["clawrouter_log"]:
        return 0
    payment_count = 0
    for name in changed_names:
        path = os.path.join(directory, name)
        try:
            for batch_count in _read_file(context, location, path, positions.get(name, LogPosition())):
                payment_count += batch_count
                if time.monotonic() > deadline:
                    return payment_count
        except ForbiddenError:  # A viewer's token cannot write.
            break
        except FileNotFoundError:
            pass
        except OSError as error:
            get_logger(__name__).warning(f"Cannot read {path}, so its spending is missing: {error.strerror}.")
    return payment_count


def _is_log_file(name: str) -> bool:
    """Match a daily file, or a rotated one such as `.jsonl.1`."""
    return name.startswith("usage-") and name.rstrip("0123456789.-").endswith(".jsonl")


def _read_file(context: LedgerContext, location: str, path: str, position: LogPosition) -> Iterator[int]:
    version = get_file_version(path)
    if not os.path.isfile(path):  # Opening a FIFO would block.
        return
    with open(path, "rb") as file:
        tail = _read_tail(file, position.offset)
        offset, tail = (position.offset, tail) if _compute_digest(tail) == position.tail else (0, b"")
        file.seek(offset)
        while True:
            batch, is_last = _read_complete_lines(file)
            usages, invalid_count = parse_lines(batch.split(b"\n"), tail.split(b"\n"))
            offset, tail = offset + len(batch), (tail + batch)[-_TAIL_BYTES:]
            new_position = LogPosition(offset, _compute_digest(tail), version if is_last else "")
            yield record_usage(context, location, os.path.basename(path), new_position, usages)
            if invalid_count:
                get_logger(__name__).warning(
                    f"{path}: skipped {invalid_count} lines without a valid timestamp and cost."
                )
            if is_last:
                return


def _read_complete_lines(file: BinaryIO) -> tuple[bytes, bool]:
    """Return the next batch and whether it is the last. An incomplete line is deferred unless it fills the batch."""
    data = file.read(BATCH_BYTES)
    is_last = len(data) < BATCH_BYTES
    length = data.rfind(b"\n") + 1 or (0 if is_last else len(data))
    file.seek(length - len(data), os.SEEK_CUR)
    return data[:length], is_last


def _read_tail(file: BinaryIO, offset: int) -> bytes:
    return os.pread(file.fileno(), min(offset, _TAIL_BYTES), max(offset - _TAIL_BYTES, 0))


def _compute_digest(data: bytes) -> str:
    return sha256(data).hexdigest()[:16]
