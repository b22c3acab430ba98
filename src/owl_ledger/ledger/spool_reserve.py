"""Preallocated files that let a payment's result be spooled on a full disk.

A slot is claimed by renaming it and is overwritten in place, so neither step needs a free block.
"""

import os
from contextlib import suppress
from typing import Final

from owl_ledger.model.errors import LedgerError
from owl_ledger.store.files import fsync_path, open_private
from owl_ledger.store.home import Home

SLOT_BYTES: Final = 16 * 1024
_SLOT_COUNT: Final = 16
_RESERVE_DIRECTORY: Final = "spool-reserve"
_SPARE_DIRECTORY: Final = "directory"  # Becomes `spool/`, since a new directory needs a block too.
_LOST_PREFIX: Final = "lost-"


def allocate_reserve(home: Home) -> None:
    """Create the missing slots. The last slot is claimed first, so one access check covers them all."""
    if os.access(_get_slot_path(home, _SLOT_COUNT - 1), os.F_OK):
        return
    with suppress(OSError, LedgerError):
        home.create_directory(_RESERVE_DIRECTORY, _SPARE_DIRECTORY)
        home.create_directory(home.paid_scripts)
        for path in (_get_slot_path(home, index) for index in range(_SLOT_COUNT)):
            if not os.path.exists(path):
                _create_slot(path)


def _create_slot(path: str) -> None:
    temporary_path = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(temporary_path, "xb", opener=open_private) as file:
            file.write(b" " * SLOT_BYTES)  # JSON ignores the padding that a shorter event leaves.
        os.rename(temporary_path, path)
    except OSError:
        os.unlink(temporary_path)
        raise


def write_from_reserve(home: Home, path: str, data: bytes) -> bool:
    """Store `data` at `path`, in `spool/`. Return False if no slot is left. More than SLOT_BYTES needs free space."""
    claimed_path = home.get_path(_RESERVE_DIRECTORY, os.path.basename(path))
    for index in reversed(range(_SLOT_COUNT)):
        try:
            os.rename(_get_slot_path(home, index), claimed_path)
        except FileNotFoundError:
            continue
        with open(claimed_path, "r+b") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if not os.path.isdir(home.spool):
            with suppress(OSError):  # Another process may have moved it first.
                os.rename(home.get_path(_RESERVE_DIRECTORY, _SPARE_DIRECTORY), home.spool)
        os.rename(claimed_path, os.path.join(home.create_directory("spool"), os.path.basename(path)))
        fsync_path(home.spool)
        return True
    return False


def mark_result_lost(home: Home, fingerprint: str) -> None:
    """Leave an empty file, which needs no block, for a payment that could be neither recorded nor spooled."""
    with suppress(OSError):
        open(get_lost_marker_path(home, fingerprint), "ab", opener=open_private).close()


def get_lost_marker_path(home: Home, fingerprint: str) -> str:
    return f"{home.paid_scripts}/{_LOST_PREFIX}{fingerprint}"


def list_lost_markers(home: Home) -> list[str]:
    with suppress(OSError):
        return sorted(entry.path for entry in os.scandir(home.paid_scripts) if entry.name.startswith(_LOST_PREFIX))
    return []


def _get_slot_path(home: Home, index: int) -> str:
    return f"{home.path}/{_RESERVE_DIRECTORY}/{index}"
