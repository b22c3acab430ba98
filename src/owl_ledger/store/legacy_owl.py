"""Every query on OWL's `ledger` table, which may share the SQLite file."""

from collections.abc import Iterator
from typing import Final

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, decode_call_json, encode_json
from owl_ledger.model.json_normalize import normalize_json
from owl_ledger.model.redact import is_key_export_command, mask_key_material, redact_json, redact_text
from owl_ledger.model.redact.sensitive_keys import REDACTED
from owl_ledger.store.database import Database, Row

ACTIVITY_FIELDS: Final = ("id", "timestamp", "tool", "args", "result", "wallet", "chain", "status", "agent")
_SELECT: Final = f"SELECT {', '.join(ACTIVITY_FIELDS)} FROM ledger"


def has_owl_table(db: Database) -> bool:
    return db.is_local and db.has_table("ledger")  # In PostgreSQL, that table would be another program's.


def redact_owl_row(values: Row) -> JsonObject:
    """OWL stored secrets unredacted, so its rows are redacted on read."""
    row = dict(zip(ACTIVITY_FIELDS, values, strict=True))
    try:
        args = normalize_json(decode_call_json(row["args"]))
        redacted_args = mask_key_material(redact_json(args))
        row["args"] = row["args"] if redacted_args == args else encode_json(redacted_args)
    except InvalidInputError:
        row["args"] = mask_key_material(redact_text(str(row["args"])))
    is_key = is_key_export_command(row["tool"])
    row["result"] = REDACTED if is_key else mask_key_material(redact_text(str(row["result"])))
    return row


def list_owl_rows(
    db: Database, filters: dict[str, str], since: str, cursor: tuple[str, int], limit: int
) -> list[JsonObject]:
    where = "".join(f"{name} = ? AND " for name in filters) + "timestamp >= ? AND (timestamp, id) < (?, ?)"
    sql = f"{_SELECT} WHERE {where} ORDER BY timestamp DESC, id DESC LIMIT ?"
    return list(map(redact_owl_row, db.fetch_all(sql, (*filters.values(), since, *cursor, limit))))


def find_owl_row(db: Database, row_id: int) -> JsonObject | None:
    return next(map(redact_owl_row, db.fetch_all(f"{_SELECT} WHERE id = ?", (row_id,))), None)


def iterate_owl_rows(db: Database, before: str) -> Iterator[JsonObject]:
    if has_owl_table(db):
        yield from map(redact_owl_row, db.iterate_rows(f"{_SELECT} WHERE timestamp < ? ORDER BY id", (before,)))


def delete_owl_rows(db: Database, row_ids: tuple[int, ...]) -> None:
    db.enable_secure_delete()
    db.execute(f"DELETE FROM ledger WHERE id IN ({', '.join('?' * len(row_ids))})", row_ids)


def count_owl_calls(db: Database, since: str) -> list[Row]:
    """Return (tool, chain, call count, error count) rows."""
    sql = "SELECT tool, chain, count(*), sum(status = 'error') FROM ledger WHERE timestamp >= ? GROUP BY 1, 2"
    return db.fetch_all(sql, (since,)) if has_owl_table(db) else []


def count_owl_rows(db: Database) -> int:
    return sum(row[2] for row in count_owl_calls(db, ""))


def has_owl_row(db: Database, row_id: int, timestamp: str, tool: str) -> bool:
    """Return True if OWL wrote this row in this database, where it is already listed as activity."""
    sql = "SELECT 1 FROM ledger WHERE id = ? AND timestamp = ? AND tool = ?"
    return has_owl_table(db) and bool(db.fetch_all(sql, (row_id, timestamp, tool)))
