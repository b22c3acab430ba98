"""Read the key-value state that entries set."""

from functools import lru_cache
from typing import Final

from owl_ledger.model.json_codec import Json, decode_stored_json
from owl_ledger.model.payment import Pattern
from owl_ledger.store.database import Database

# SQLite builds a temporary b-tree for each IN list, so a few keys are faster as UNION ALL.
_MAX_UNION_KEYS: Final = 8
_SELECT_PATTERN_SEQS: Final = """
    SELECT seq FROM state WHERE key = 'patterns' UNION ALL SELECT seq FROM state WHERE key = 'community_patterns'"""


def get_patterns_version(db: Database) -> int:
    rows = db.fetch_all(_SELECT_PATTERN_SEQS)
    return int(max(rows)[0]) if rows else 0


def load_stored_patterns(db: Database, key: str) -> list[Pattern]:
    return [Pattern(**fields) for fields in load_state(db, key).get(key, ())]


@lru_cache(maxsize=16)
def _build_state_sql(key_count: int) -> str:
    if 0 < key_count <= _MAX_UNION_KEYS:
        return " UNION ALL ".join(["SELECT key, value FROM state WHERE key = ?"] * key_count)
    return f"SELECT key, value FROM state WHERE key IN ({', '.join('?' * key_count)})"


def load_state(db: Database, *keys: str) -> dict[str, Json]:
    return {key: decode_stored_json(value) for key, value in db.fetch_all(_build_state_sql(len(keys)), keys)}


def load_state_by_prefix(db: Database, prefix: str) -> dict[str, Json]:
    """Return the values of the keys `prefix:NAME`, by NAME."""
    rows = db.fetch_all(
        "SELECT key, value FROM state WHERE key > ? AND key < ? ORDER BY seq", (f"{prefix}:", f"{prefix};")
    )
    return {key[len(prefix) + 1 :]: decode_stored_json(value) for key, value in rows}
