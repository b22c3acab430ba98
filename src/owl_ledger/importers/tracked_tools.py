"""Import Spend Ledger's `tracked-tools.json` as patterns."""

from pathlib import Path

from owl_ledger.detect.patterns import validate_pattern
from owl_ledger.importers.jsonl_reader import FileImport
from owl_ledger.ledger.patterns import MAX_PATTERNS, is_overly_broad
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import decode_json, get_string
from owl_ledger.model.payment import Pattern
from owl_ledger.model.redact import redact_text
from owl_ledger.store.state import load_stored_patterns
from owl_ledger.store.store import Transaction


def read_patterns(path: Path, file_import: FileImport) -> list[Pattern]:
    patterns = []
    for number, item in enumerate(decode_json(path.read_bytes()), start=1):
        description, category = redact_text(get_string(item, "description")), get_string(item, "category") or None
        pattern = Pattern(
            get_string(item, "tool_name_pattern"), description, category, added_at=get_string(item, "added_at")
        )
        if not pattern.tool_name_pattern:
            file_import.report_damage(number, "has no tool_name_pattern", "it is left out", "Item")
        elif is_overly_broad(pattern):  # It would block nearly every repeated call as a duplicate.
            file_import.summary.add_note(
                f"{pattern.tool_name_pattern[:80]!r} matches most ordinary tools, and is left out."
            )
        else:
            patterns.append(pattern)
            _warn_if_not_re2(pattern, file_import)
    return patterns


def _warn_if_not_re2(pattern: Pattern, file_import: FileImport) -> None:
    try:
        validate_pattern(pattern.tool_name_pattern)
    except InvalidInputError as error:
        file_import.summary.add_note(f"{error} It will match only a tool of exactly that name.")


def import_patterns(transaction: Transaction, patterns: list[Pattern], file_import: FileImport) -> None:
    merged = {stored.tool_name_pattern: stored._asdict() for stored in load_stored_patterns(transaction.db, "patterns")}
    initial_count = len(merged)
    for pattern in patterns:
        merged.setdefault(pattern.tool_name_pattern, pattern._asdict())
    if len(merged) > MAX_PATTERNS:
        raise InvalidInputError(
            f"That would make {len(merged)} patterns, and the limit is {MAX_PATTERNS}. Join some with |."
        )
    file_import.summary.read += len(patterns)
    file_import.summary.added += len(merged) - initial_count
    file_import.summary.already_present += len(patterns) - (len(merged) - initial_count)
    if len(merged) > initial_count:
        log_owner_action(transaction, "patterns import", {"patterns": list(merged.values())})
