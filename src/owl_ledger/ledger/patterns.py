"""User patterns: regexes for the names of tools that pay."""

from contextlib import suppress
from typing import Final, NamedTuple

from owl_ledger.detect.patterns import find_pattern, validate_pattern
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.ledger.settings_editor import set_setting
from owl_ledger.model.errors import DuplicateRecordError, InvalidInputError, NotFoundError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import parse_currency
from owl_ledger.model.payment import Pattern
from owl_ledger.model.query import ActivityQuery
from owl_ledger.store.state import load_stored_patterns
from owl_ledger.store.store import Transaction
lazy from owl_ledger.ledger.community_api import post_pattern
lazy from owl_ledger.ledger.queries import get_activity_page, get_activity_stats, get_payment_details
lazy from owl_ledger.store.activity import find_activity_row

MAX_PATTERNS: Final = 500
MAX_FIELD_LENGTH: Final = 500
ID_LOOKUP_HINT: Final = "`owl ledger list --json` shows each call's id, and `owl spend list` each payment's."
# Common non-paying tools. A pattern that matches most of them is rejected.
ORDINARY_TOOLS: Final = (
    *("Bash", "Read", "Write", "Edit", "Glob", "Grep", "WebFetch", "WebSearch", "Agent", "TodoWrite"),
    *("exec", "process", "browser", "message", "web_fetch", "web_search", "memory_search", "apply_patch"),
    *("run_shell_command", "read_file", "write_file", "list_directory", "mcp__github__get_issue"),
)
_STORED_KEYS: Final = (
    "tool_name_pattern", "description", "category", "amount_path", "payee_path", "currency", "added_at", "community",
)  # fmt: skip


class PatternMatches(NamedTuple):
    calls: int
    by_tool: dict[str, int]  # Largest first.
    latest: list[JsonObject]  # Activity rows, newest first.


def encode_pattern(pattern: Pattern) -> JsonObject:
    """Return the stored and JSON form of `pattern`."""
    return dict(zip(_STORED_KEYS, pattern, strict=False))


def find_ordinary_tool_matches(*patterns: Pattern) -> list[str]:
    return [tool for tool in ORDINARY_TOOLS if find_pattern(tool, patterns)]


def is_overly_broad(*patterns: Pattern) -> bool:
    return 2 * len(find_ordinary_tool_matches(*patterns)) > len(ORDINARY_TOOLS)


@operation("agent", name="list_patterns")
def list_patterns(context: LedgerContext) -> list[Pattern]:
    """Return the user patterns, then the community patterns that are not adopted."""
    own = load_stored_patterns(context.db, "patterns")
    adopted = {pattern.tool_name_pattern for pattern in own}
    community = load_stored_patterns(context.db, "community_patterns")
    return own + [pattern for pattern in community if pattern.tool_name_pattern not in adopted]


@operation("owner", name="add_pattern")
def add_pattern(context: LedgerContext, pattern: Pattern) -> Pattern:
    """Raise DuplicateRecordError if a user pattern has the same `tool_name_pattern`."""
    pattern = validate_pattern_fields(pattern)
    with context.open_transaction() as transaction:
        return _append_pattern(
            transaction, "pattern add", pattern._replace(added_at=pattern.added_at or transaction.timestamp)
        )


@operation("owner", name="adopt_pattern")
def adopt_pattern(context: LedgerContext, tool_name_pattern: str) -> Pattern:
    """Copy a community pattern to the user patterns, so that its matches are guarded."""
    with context.open_transaction() as transaction:
        pattern = _find_pattern_by_text(
            load_stored_patterns(transaction.db, "community_patterns"), tool_name_pattern, "The community list has"
        )
        return _append_pattern(transaction, "pattern adopt", pattern._replace(added_at=transaction.timestamp))


@operation("owner", name="remove_pattern")
def remove_pattern(context: LedgerContext, tool_name_pattern: str) -> Pattern:
    with context.open_transaction() as transaction:
        own = load_stored_patterns(transaction.db, "patterns")
        pattern = _find_pattern_by_text(own, tool_name_pattern, "You have")
        _store_patterns(transaction, "pattern remove", [item for item in own if item is not pattern], pattern)
    return pattern


def _append_pattern(transaction: Transaction, action: str, pattern: Pattern) -> Pattern:
    own, pattern = (
        load_stored_patterns(transaction.db, "patterns"),
        pattern._replace(community=False, provider_rules=""),
    )
    if any(item.tool_name_pattern == pattern.tool_name_pattern for item in own):
        raise DuplicateRecordError(f"{pattern.tool_name_pattern!r} is already tracked. To change it, remove it first.")
    if len(own) >= MAX_PATTERNS:
        raise InvalidInputError(f"There are {MAX_PATTERNS} patterns already, which is the limit. Join some with |.")
    _store_patterns(transaction, action, [*own, pattern], pattern)
    return pattern


def _store_patterns(transaction: Transaction, action: str, patterns: list[Pattern], changed: Pattern) -> None:
    state = {"patterns": [encode_pattern(pattern) for pattern in patterns]}
    log_owner_action(transaction, action, state, pattern=changed.tool_name_pattern)


def _find_pattern_by_text(patterns: list[Pattern], text: str, error_prefix: str) -> Pattern:
    for pattern in patterns:
        if pattern.tool_name_pattern == text:
            return pattern
    raise NotFoundError(
        f"{error_prefix} no pattern {text[:80]!r}. `owl patterns list` shows each one as it must be typed."
    )


def validate_pattern_fields(pattern: Pattern) -> Pattern:
    validate_pattern(pattern.tool_name_pattern)
    for name in ("description", "category", "amount_path", "payee_path", "currency"):
        if len(getattr(pattern, name) or "") > MAX_FIELD_LENGTH:
            raise InvalidInputError(f"The pattern's {name} is longer than the limit of {MAX_FIELD_LENGTH} characters.")
    if is_overly_broad(pattern):
        tools = ", ".join(find_ordinary_tool_matches(pattern)[:4])
        raise InvalidInputError(
            f"{pattern.tool_name_pattern!r} matches most ordinary tools ({tools}), "
            "so nearly every repeated call would be blocked. A pattern matches any part of a name: narrow it."
        )
    is_code = pattern.currency and "." not in pattern.currency
    for path in filter(None, (pattern.amount_path, pattern.payee_path, None if is_code else pattern.currency)):
        root, *keys = path.split(".")
        if root not in ("args", "result") or not (keys and all(keys)):
            raise InvalidInputError(f"{path!r} is not a path: write it like args.total or result.charge.amount.")
    return pattern._replace(currency=parse_currency(pattern.currency or "")) if is_code else pattern


@operation("viewer", name="matching_calls")
def find_matching_calls(context: LedgerContext, tool_name_pattern: str, limit: int = 20) -> PatternMatches:
    validate_pattern(tool_name_pattern)
    patterns = (Pattern(tool_name_pattern),)
    by_tool = {
        tool: calls for tool, calls in get_activity_stats(context)["by_tool"].items() if find_pattern(tool, patterns)
    }
    pages = (get_activity_page(context, ActivityQuery(tool=tool), "", limit) for tool in list(by_tool)[:MAX_PATTERNS])
    rows = sorted((row for page in pages for row in page.items), key=lambda row: (row["timestamp"], row["id"]))
    return PatternMatches(sum(by_tool.values()), by_tool, rows[::-1][:limit])


@operation("viewer", name="logged_call")
def load_logged_call(context: LedgerContext, call_id: str) -> JsonObject:
    """Return the activity row of `call_id`, which is the id of a row or of a payment."""
    row: JsonObject | None = None
    if call_id.isascii() and call_id.isdigit() and len(call_id) < 19:
        row = find_activity_row(context.db, int(call_id))
    else:
        with suppress(NotFoundError):
            row = get_payment_details(context, call_id)["call"]
    if row is None:
        raise NotFoundError(f"No logged call has the id {call_id!r}. {ID_LOOKUP_HINT}")
    return row


def set_community_feed(context: LedgerContext, is_enabled: bool) -> None:
    """Disabling the feed removes its patterns, except adopted ones."""
    set_setting(context, "community_patterns", is_enabled)


def submit_pattern(context: LedgerContext, tool_name_pattern: str) -> None:
    """Send a user pattern to the community list. Raise UnavailableError if the request fails."""
    post_pattern(context.home, record_submission(context, tool_name_pattern))


@operation("owner", name="note_submission")
def record_submission(context: LedgerContext, tool_name_pattern: str) -> Pattern:
    """Append an entry before the pattern is sent."""
    with context.open_transaction() as transaction:
        pattern = _find_pattern_by_text(load_stored_patterns(transaction.db, "patterns"), tool_name_pattern, "You have")
        log_owner_action(transaction, "pattern submit", {}, pattern=tool_name_pattern)
    return pattern
