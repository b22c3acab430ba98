"""Synthetic datasets of any size: a year of payments in Spend Ledger's format, and of ordinary calls."""

import hashlib
import json
import random
import shutil
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import batched
from pathlib import Path

import apsw

from owl_ledger import Call
from owl_ledger.ledger.activity import log_call
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.model.timestamps import DAY, format_timestamp
from owl_ledger.store.schema import MIGRATIONS
from owl_ledger.store.search_index import update_search_index

_YEAR = 365 * DAY
_SKILLS = ("research", "travel", "reporting", "errands", "market-data", None)
_TOOLS = ("Bash", "Read", "Edit", "Grep", "WebFetch", "mp_token_balance", "mcp__notes__search")


def generate_payments(count: int) -> Iterator[tuple[dict, str]]:
    """Yield each record with its line."""
    generator, prev_hash, start = random.Random(count), "sha256:genesis", time.time() - _YEAR
    for number in range(count):
        unix_time, service = start + _YEAR * number / count, int(generator.paretovariate(0.7)) % 60
        is_card = service % 5 == 0
        record = {
            "id": f"txn_{int(unix_time)}_{number % 65536:04x}",
            "timestamp": format_timestamp(unix_time),
            "prev_hash": prev_hash,
            "service": {"url": f"https://api{service}.example/v1", "name": f"Service {service}", "category": None},
            "amount": {
                "value": f"{generator.randrange(30)}.{generator.randrange(1, 100):02d}"
                if is_card
                else f"0.{generator.randrange(1, 500):03d}",
                "currency": "USD" if is_card else "USDC",
                "chain": None if is_card else "base",
            },
            "tx_hash": None if is_card else f"0x{generator.getrandbits(256):064x}",
            **dict.fromkeys(("idempotency_key", "receipt_url", "confirmation_id")),
            "context": {
                "session_key": f"session-{number // 50}",
                "skill": generator.choice(_SKILLS),
                "user_request": f"look up item {number // 10}",
                "tool_name": "checkout" if is_card else "x402_fetch",
                "tool_args_summary": None,
                "input_hash": f"{generator.getrandbits(256):064x}",
            },
            "execution_time_ms": generator.randrange(90, 2000),
            "failure_type": None,
            "status": "unverified" if number % 50 == 0 else "confirmed",
            "source": "auto",
        }
        line = json.dumps(record, separators=(",", ":"))
        prev_hash = f"sha256:{hashlib.sha256(line.encode()).hexdigest()}"
        yield record, line


def write_payments(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{line}\n" for _, line in generate_payments(count))


def store_payments(home: Path, count: int) -> None:
    """Store the payments that importing `write_payments` would, without the import's checks and pauses."""
    with LedgerContext(home) as context:
        context.db.execute("PRAGMA cache_size = -400000")
        for batch in batched(generate_payments(count), 20_000, strict=False):
            with context.open_transaction() as txn:
                txn.append_payments(*zip(*batch, strict=True))
        update_search_index(context.home, context.db)


def copy_in_format_1(home: Path, copy: Path) -> None:
    """Copy a home, with the schema of the first release and the columns that it has."""
    shutil.copytree(home, copy, ignore=shutil.ignore_patterns("*.db*"))
    with closing(apsw.Connection(str(copy / "ledger.db"))) as db:
        db.execute(f"{MIGRATIONS[0]}; PRAGMA user_version = 1; ATTACH ? AS source", (str(home / "ledger.db"),))
        for (table,) in db.execute("SELECT name FROM main.sqlite_master WHERE type = 'table'").fetchall():
            columns = ", ".join(row[1] for row in db.execute(f"PRAGMA main.table_info({table})"))
            db.execute(f"INSERT INTO main.{table} SELECT {columns} FROM source.{table}")
        db.execute("PRAGMA main.journal_mode = WAL").fetchall()


def log_calls(home: Path, count: int) -> None:
    generator, start = random.Random(count), time.time() - _YEAR
    with LedgerContext(home) as context, context.open_transaction() as txn:
        for number in range(count):
            call = Call(generator.choice(_TOOLS), {"query": f"item {number}"}, f"session-{number // 50}")
            log_call(
                txn,
                call,
                "ran",
                "three lines found",
                number % 40 == 0,
                timestamp=format_timestamp(start + _YEAR * number / count),
            )
