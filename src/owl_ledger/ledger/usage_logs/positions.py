"""The saved read position of each usage log file."""

from hashlib import sha256
from typing import NamedTuple

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.store.state import load_state_by_prefix


class LogPosition(NamedTuple):
    offset: int = 0
    tail: str = ""  # A hash of the bytes before `offset`. A mismatch means that the file was replaced.
    version: str = ""  # The file's version, if it was read to its end.


def build_positions_prefix(token_name: str, location: str) -> str:
    return f"usage_log:{sha256(ascii((token_name, location)).encode()).hexdigest()[:16]}"


@operation("agent", name="usage_positions")
def get_usage_positions(context: LedgerContext, place: str) -> dict[str, LogPosition]:
    """Return the position of each file in `place`, which is `HOSTNAME:DIRECTORY`."""
    stored = load_state_by_prefix(context.db, build_positions_prefix(context.token_name, place))
    return {name: LogPosition(*position) for name, position in stored.items()}
