"""Activity queries, in OWL's row format. Rows of OWL's own table are merged in."""

from collections import Counter
from collections.abc import Iterator
from typing import Final

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, decode_stored_json, encode_json
from owl_ledger.model.query import ActivityQuery, Page
from owl_ledger.model.timestamps import MAX_TIMESTAMP
from owl_ledger.store import legacy_owl
from owl_ledger.store.database import Database, Row
from owl_ledger.store.payment_search import parse_cursor
from owl_ledger.store.rows import to_index_key

# OWL keeps assigning ids in its table, so entry ids are offset when that table exists.
_OWL_ID_OFFSET: Final = 1_000_000_000
_SELECT_ACTIVITY: Final = "SELECT a.seq, e.body FROM activity a CROSS JOIN entries e WHERE e.seq = a.seq"
_MAX_MATCHING_TOOLS: Final = 1000
_STATUS_CONDITIONS: Final = {"": "", "ok": " AND a.failed IS NULL", "error": " AND a.failed IS NOT NULL"}


def list_activity_page(db: Database, query: ActivityQuery, cursor: str, limit: int) -> Page:
    """Return one page of rows, newest first."""
    timestamp, last_id = parse_cursor(cursor) if cursor else (MAX_TIMESTAMP + "~", 0)
    has_owl_table = legacy_owl.has_owl_table(db)
    offset = _OWL_ID_OFFSET if has_owl_table else 0
    filters = {name: to_index_key(value) for name in ("tool", "wallet", "chain") if (value := getattr(query, name))}
    where = "".join(f" AND a.{name} = ?" for name in filters) + _STATUS_CONDITIONS.get(query.status, " AND 0 = 1")
    tools = _find_tools(db, query.tool_substring) if query.tool_substring else None
    if tools is not None:
        where += f" AND a.tool IN ({', '.join('?' * len(tools))})" if tools else " AND 0 = 1"
    sql = f"{_SELECT_ACTIVITY}{where} AND a.at >= ? AND (a.at, a.seq) < (?, ?) ORDER BY a.at DESC, a.seq DESC LIMIT ?"
    params = (*filters.values(), *(tools or ()), query.since, timestamp, last_id - offset, limit + 1)
    rows = [_build_activity_row(seq + offset, decode_stored_json(body)) for seq, body in db.fetch_all(sql, params)]
    if has_owl_table:
        filters |= {"status": to_index_key(query.status)} if query.status else {}
        for tool_filter in [{}] if tools is None else [{"tool": tool} for tool in tools]:
            rows += legacy_owl.list_owl_rows(db, filters | tool_filter, query.since, (timestamp, last_id), limit + 1)
        rows.sort(key=lambda row: (row["timestamp"], row["id"]), reverse=True)
    last_row = rows[limit - 1] if len(rows) > limit else None
    return Page(rows[:limit], f"{last_row['timestamp']}_{last_row['id']}" if last_row else "")


def _find_tools(db: Database, substring: str) -> list[str]:
    tools = [tool for tool in compute_activity_stats(db, "")["by_tool"] if substring.casefold() in tool.casefold()]
    if len(tools) > _MAX_MATCHING_TOOLS:
        raise InvalidInputError(f"The tool filter matches more than {_MAX_MATCHING_TOOLS} tools. Make it longer.")
    return tools


def _build_activity_row(row_id: int, entry: JsonObject) -> JsonObject:
    names = (*legacy_owl.ACTIVITY_FIELDS, "token") if "token" in entry else legacy_owl.ACTIVITY_FIELDS
    return {name: entry.get(name) for name in names} | {"id": row_id, "args": encode_json(entry["args"])}


def find_activity_row(db: Database, row_id: int) -> JsonObject | None:
    """Return the call that has the id `row_id` in a listing."""
    if legacy_owl.has_owl_table(db):
        if row_id < _OWL_ID_OFFSET:
            return legacy_owl.find_owl_row(db, row_id)
        row_id -= _OWL_ID_OFFSET
    rows = db.fetch_all("SELECT body FROM entries WHERE seq = ? AND kind = 'activity' AND body IS NOT NULL", (row_id,))
    return decode_stored_json(rows[0][0]) if rows else None


def compute_activity_stats(db: Database, since: str) -> JsonObject:
    by_tool: Counter[str] = Counter()
    by_chain: Counter[str] = Counter()
    errors = 0
    for tool, chain, calls, failed in _iterate_counts(db, since):
        by_tool[tool] += int(calls)
        by_chain[chain] += int(calls)
        errors += int(failed)
    del by_chain[""]
    return {
        "total": by_tool.total(),
        "errors": errors,
        "by_tool": _sort_by_count(by_tool),
        "by_chain": _sort_by_count(by_chain),
    }


def _sort_by_count(counts: Counter[str]) -> dict[str, int]:
    return {name: count for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])) if count}


def _iterate_counts(db: Database, since: str) -> Iterator[Row]:
    is_whole_day = not since or since.endswith("T00:00:00.000Z")
    day_condition = f"day {'>=' if is_whole_day else '>'} ?"
    sql = f"SELECT tool, chain, sum(calls), sum(errors) FROM activity_counts WHERE {day_condition} GROUP BY 1, 2"
    yield from db.fetch_all(sql, (since[:10],))
    if not is_whole_day:
        sql = "SELECT tool, coalesce(chain, ''), count(*), count(failed) FROM activity WHERE at >= ? AND at <= ?"
        yield from db.fetch_all(f"{sql} GROUP BY 1, 2", (since, f"{since[:10]}T23:59:59.999Z"))
    yield from legacy_owl.count_owl_calls(db, since)
