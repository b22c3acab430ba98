"""Download and submit community patterns, in Spend Ledger's format. The feed is unsigned and untrusted."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Final, NamedTuple

from owl_ledger.detect.patterns import validate_pattern
from owl_ledger.ledger.community_api import get_feed_url, send_request
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.patterns import (
    MAX_FIELD_LENGTH,
    MAX_PATTERNS,
    encode_pattern,
    find_ordinary_tool_matches,
    is_overly_broad,
)
from owl_ledger.ledger.settings import get_file_version
from owl_ledger.model.errors import InvalidInputError, LedgerError
from owl_ledger.model.json_codec import Json, decode_json, encode_json
from owl_ledger.model.payment import Pattern
from owl_ledger.store.files import write_atomically
from owl_ledger.store.home import Home
from owl_ledger.store.state import load_stored_patterns

_FETCH_STATUS_FILE: Final = "community-fetch.json"


class FetchStatus(NamedTuple):
    at: str
    error: str | None
    settings_version: str


def download_feed() -> list[Pattern]:
    return parse_feed(send_request("GET", get_feed_url()))


def parse_feed(data: bytes) -> list[Pattern]:
    """Return the feed's patterns, except those that are invalid RE2 or match an ordinary tool."""
    try:
        feed = decode_json(data)
    except InvalidInputError as error:
        raise InvalidInputError(f"The community list is malformed. {error}") from None
    items = feed.get("patterns") if isinstance(feed, dict) else None
    if not isinstance(items, list):
        raise InvalidInputError('The community list is malformed: it has no array "patterns".')
    if len(items) > MAX_PATTERNS:
        raise InvalidInputError(f"The community list has {len(items)} patterns, and the limit is {MAX_PATTERNS}.")
    patterns = list(
        {pattern.tool_name_pattern: pattern for pattern in map(_parse_feed_item, items) if pattern}.values()
    )
    if is_overly_broad(*patterns):
        raise InvalidInputError("The community list matches nearly every tool.")
    usable = [pattern for pattern in patterns if not find_ordinary_tool_matches(pattern)]
    if items and not usable:
        raise InvalidInputError("The community list is malformed: none of its patterns can be used.")
    return usable


def _parse_feed_item(item: Json) -> Pattern | None:
    if not isinstance(item, dict) or not isinstance(item.get("tool_name_pattern"), str):
        return None
    try:
        validate_pattern(item["tool_name_pattern"])
    except InvalidInputError:
        return None
    description, category = (
        text[:MAX_FIELD_LENGTH] if isinstance(text := item.get(name), str) else ""
        for name in ("description", "category")
    )
    return Pattern(item["tool_name_pattern"], description, category or None, community=True)


def refresh_feed(context: LedgerContext, download: Callable[[], list[Pattern]] = download_feed) -> int:
    """Return the pattern count. A failure is recorded and raised, and the previous feed stays."""
    try:
        patterns = download()
        store_feed(context, patterns)
    except LedgerError as error:
        _write_fetch_status(context, str(error))
        raise
    _write_fetch_status(context, None)
    return len(patterns)


def _write_fetch_status(context: LedgerContext, error: str | None) -> None:
    fetch = FetchStatus(context.get_timestamp(), error, get_file_version(context.home.config))
    write_atomically(
        os.path.join(context.home.create_directory(), _FETCH_STATUS_FILE), encode_json(fetch._asdict()).encode()
    )


def read_fetch_status(home: Home) -> FetchStatus | None:
    """Return the status of the last fetch, or None if the settings have changed since."""
    with suppress(OSError, InvalidInputError, TypeError), open(home.get_path(_FETCH_STATUS_FILE), "rb") as file:
        fetch = FetchStatus(**decode_json(file.read()))
        return fetch if fetch.settings_version == get_file_version(home.config) else None
    return None


@operation("owner", name="keep_feed")
def store_feed(context: LedgerContext, patterns: list[Pattern]) -> None:
    """Replace the stored feed. It is empty while the feed is disabled."""
    with context.open_transaction() as transaction:
        enabled = [item._replace(community=True) for item in patterns if context.load_settings().community_patterns]
        if enabled != load_stored_patterns(transaction.db, "community_patterns"):
            state = {"community_patterns": [encode_pattern(pattern) for pattern in enabled]}
            transaction.append({"entry": "feed", "timestamp": transaction.timestamp, "state": state})
