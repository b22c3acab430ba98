"""The counts and notes of an import. The field names are keys of `--json` output."""

from dataclasses import dataclass, field
from typing import Final

MAX_NOTES: Final = 50


@dataclass
class ImportSummary:
    source: str  # The path that the user passed.
    kind: str
    files: int = 0
    read: int = 0  # Records, calls or patterns.
    added: int = 0
    already_present: int = 0
    payments: int = 0  # Added.
    for_review: int = 0
    notes: list[str] = field(default_factory=list)

    def add_note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes.append(text)
        elif len(self.notes) == MAX_NOTES:
            self.notes.append(f"Only the first {MAX_NOTES} notes are shown.")
