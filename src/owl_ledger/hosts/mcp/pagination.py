"""Split a tool's response into pages that are each valid JSON or CSV."""

from collections.abc import Callable, Iterable
from typing import Final

from owl_ledger.ledger.queries import MAX_PAGE_SIZE
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.query import Page

# Claude Code rejects a response over 25,000 tokens, and a hash costs one token per two characters.
MAX_PAGE_CHARACTERS: Final = 50_000
_INITIAL_ROW_COUNT: Final = 250

type PageReader = Callable[[str, int], Page]
type PageFormatter = Callable[[list[JsonObject]], str]


def render_page(
    read_page: PageReader, format_rows: PageFormatter, cursor: str, limit: int, *, report_remaining: bool = False
) -> list[str]:
    """Return up to `limit` rows (all if negative) as one text, then a text with the next cursor if they do not fit.

    With `report_remaining`, the cursor is also returned if there are rows past `limit`.
    """
    if limit == 0:
        return [format_rows([])]
    max_count = MAX_PAGE_SIZE if limit < 0 else min(limit, MAX_PAGE_SIZE)
    page = read_page(cursor, min(max_count, _INITIAL_ROW_COUNT))
    text = format_rows(page.items)
    if page.cursor and len(page.items) < max_count and len(text) < MAX_PAGE_CHARACTERS:
        page = read_page(cursor, max_count)
        text = format_rows(page.items)
    while len(text) > MAX_PAGE_CHARACTERS and len(page.items) > 1:
        page = read_page(cursor, max(len(page.items) * MAX_PAGE_CHARACTERS // len(text), 1))
        text = format_rows(page.items)
    remaining_count = limit - len(page.items)
    if not page.cursor or (remaining_count == 0 and not report_remaining):
        return [text]
    limit_hint = f" and limit={remaining_count}" if remaining_count > 0 else ""
    return [
        text,
        f"This page has {len(page.items)} rows, and there are more. For the next page, "
        f'call this tool again with the same filters, with cursor="{page.cursor}"{limit_hint}.',
    ]


def create_list_reader(rows: list[JsonObject]) -> PageReader:
    def read_page(cursor: str, size: int) -> Page:
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 10):
            raise InvalidInputError(f"{cursor[:60]!r} is not the cursor of a page.")
        start = int(cursor or 0)
        return Page(rows[start : start + size], str(start + size) if start + size < len(rows) else "")

    return read_page


def create_formatter(export: Callable[[list[JsonObject]], Iterable[bytes]]) -> PageFormatter:
    return lambda rows: b"".join(export(rows)).decode().removesuffix("\n")
