"""Map OpenClaw's session keys to ledger sessions.

A `sessionKey` does not change on `/new`, so resets are counted here and the second conversation is `KEY#2`. The
count is persisted, so that duplicate detection survives a restart.
"""

from hashlib import sha256
from typing import Final

from owl_ledger.hosts.state_files import StateFiles
from owl_ledger.model.json_codec import JsonObject, decode_stored_json, encode_json, get_object, get_string

_MAX_HOST_IDS: Final = 50


class SessionResolver:
    """A key's state is its conversation `count` and the conversation number of each of `ids`, or else its `parent`."""

    def __init__(self, state_files: StateFiles) -> None:
        self._state_files = state_files

    def resolve_session(self, key: str, host_id: str = "") -> str:
        """Return the ledger session. An unseen `host_id` (`sessionId`) starts a new one, except after a compaction."""
        state = self._load_state(key)
        if parent := get_string(state, "parent"):
            return parent
        ids, count = get_object(state, "ids"), state.get("count", 1)
        if host_id and host_id not in ids:
            count += bool(ids) and not state.get("compacted")
            self._save_state(key, {"count": count, "ids": dict([*ids.items(), (host_id, count)][-_MAX_HOST_IDS:])})
        number = ids.get(host_id, count)
        return key if number == 1 else f"{key}#{number}"

    def record_reset(self, key: str) -> None:
        state = self._load_state(key)
        if "parent" not in state:
            self._save_state(key, {"count": state.get("count", 1) + 1})

    def record_compaction(self, key: str) -> None:
        """Mark that the conversation continues, possibly under a new `sessionId`."""
        self._save_state(key, self._load_state(key) | {"compacted": True})

    def set_parent(self, child_key: str, parent: str) -> None:
        if child_key and parent:
            self._save_state(child_key, {"parent": parent})

    def _load_state(self, key: str) -> JsonObject:
        try:
            state = decode_stored_json(self._state_files.read(_compute_file_name(key)))
        except ValueError:
            return {}
        return state if isinstance(state, dict) and isinstance(state.get("count", 1), int) else {}

    def _save_state(self, key: str, state: JsonObject) -> None:
        self._state_files.write(_compute_file_name(key), encode_json(state))


def _compute_file_name(key: str) -> str:
    return sha256(key.encode(errors="replace")).hexdigest()[:32]
