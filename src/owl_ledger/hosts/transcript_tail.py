"""Tail a host's transcript for results that it does not send to hooks.

The formats are private to the hosts. After an unrecognized line, the reservation stays and becomes unknown.
"""

import os
from collections.abc import Iterator

from owl_ledger.hosts.state_files import StateFiles
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, decode_call_json
from owl_ledger.store.home import Home


def read_new_lines(home: Home, host: str, path: str, *, from_start: bool = False) -> Iterator[bytes]:
    """Yield the complete lines after the saved offset. Without one, start at the end unless `from_start`."""
    state_files = StateFiles(home, host)
    if not path:
        return
    offset_name = os.path.basename(path) + ".read"
    saved_offset, size = state_files.read(offset_name), os.path.getsize(path) if os.path.isfile(path) else 0
    if not saved_offset.isdecimal():
        state_files.delete_expired()
    offset = min(int(saved_offset), size) if saved_offset.isdecimal() else 0 if from_start else size
    try:
        if offset < size:
            with open(path, "rb") as file:
                file.seek(offset)
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    offset += len(line)
                    yield line
    except OSError:
        return
    finally:  # Also when the caller stops early.
        if str(offset) != saved_offset:
            state_files.write(offset_name, str(offset))


def parse_transcript_line(line: bytes) -> JsonObject:
    try:
        entry = decode_call_json(line)
    except InvalidInputError:
        return {}
    return entry if isinstance(entry, dict) else {}
