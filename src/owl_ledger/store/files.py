"""Private file modes, atomic writes and fsync."""

import os
from collections.abc import Iterable


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open` that creates the file with mode 0600."""
    return os.open(path, flags, 0o600)


def write_atomically(path: str, data: bytes | Iterable[bytes], *, durable: bool = True, mode: int = 0o600) -> None:
    """Replace `path` with `data`, or leave it unchanged. `durable` syncs the file and its directory."""
    temporary_path = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary_path, "xb", opener=open_private) as file:
            os.fchmod(file.fileno(), mode)
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(temporary_path, path)
    finally:
        if os.path.exists(temporary_path):
            os.unlink(temporary_path)
    if durable:
        fsync_path(os.path.dirname(path) or ".")


def get_file_signature(path: str) -> str:
    """Return a string that changes whenever the file is created, deleted, replaced or modified."""
    try:
        status = os.stat(path)
    except OSError:
        return path
    return f"{path}:{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"


def fsync_path(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
