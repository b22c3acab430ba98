"""A trigram index that narrows a text search to a few candidate payments.

It is a disposable cache in the home, for either database. The ledger's own filter still decides every match.
A document's rowid is its payment's hour, then its seq, so the index returns the newest matches without reading others.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import batched, product
from typing import Final, NamedTuple
from zlib import crc32

import apsw

from owl_ledger.log import get_logger
from owl_ledger.model.timestamps import MAX_TIMESTAMP, normalize_timestamp
from owl_ledger.store.database import Database, Row
from owl_ledger.store.home import Home
from owl_ledger.store.payment_search import SEARCH_COLUMNS, find_reference_matches, parse_search_amount
from owl_ledger.store.rows import to_search_text

INDEX_FILE: Final = "search-index-2.db"
_OLD_INDEX_FILE: Final = "search-index-1.db"
MIN_PAYMENT_COUNT: Final = 5000  # A scan of fewer payments is as fast.
MAX_CANDIDATE_COUNT: Final = 1000  # For a query that needs every match.
BATCH_SIZE: Final = 5000
_MAX_TRIGRAM_COUNT: Final = 24
_SEQ_BITS: Final = 36
_SEQ_MASK: Final = (1 << _SEQ_BITS) - 1
_SCHEMA: Final = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS position (payment_seq INTEGER, amendment_seq INTEGER, leaf BLOB, last_line_hash TEXT);
CREATE VIRTUAL TABLE IF NOT EXISTS documents USING fts5(
    text, content = '', contentless_delete = 1, detail = none, tokenize = 'trigram case_sensitive 1'
)"""
_SELECT_DOCUMENTS: Final = f"SELECT p.seq, p.at, p.amount, {', '.join(SEARCH_COLUMNS)} FROM payments p"


class Candidates(NamedTuple):
    """A superset of the payments that match a text, in the hours before the search reached `end_hour`."""

    seqs: list[int]
    end_hour: int | None  # None if the search reached the end of its range.
    is_descending: bool

    def is_complete_through(self, timestamp: str) -> bool:
        hour = _compute_hour(timestamp)
        return self.end_hour is None or (hour > self.end_hour if self.is_descending else hour < self.end_hour)


def find_search_candidates(home: Home, db: Database, text: str) -> list[int] | None:
    """Return the seqs of a superset of the payments that match `text`, or None if the caller must scan."""
    candidates = find_first_candidates(home, db, text, MAX_CANDIDATE_COUNT)
    return candidates.seqs if candidates and candidates.end_hour is None else None


def find_first_candidates(
    home: Home,
    db: Database,
    text: str,
    limit: int,
    bounds: tuple[str, str] = ("", MAX_TIMESTAMP),
    *,
    is_descending: bool = True,
) -> Candidates | None:
    """Return about `limit` candidates from one end of the inclusive timestamp `bounds`, or None without an index."""
    folded = to_search_text(text)
    if len(folded) < 3 or not _is_index_useful(home, db):
        return None
    amount = parse_search_amount(text)
    expression = " OR ".join(map(_build_match_expression, [folded, *([_hash_amount(amount[0])] if amount else [])]))
    # A bound that is not a timestamp, from a client or an edited cursor, is left to the ledger's filter.
    start, end = (bound[:13] if (normalize_timestamp(bound) or "")[:13] == bound[:13] else None for bound in bounds)
    first_rowid, last_rowid = _compute_rowid(start or "", 0), _compute_rowid(end or MAX_TIMESTAMP, _SEQ_MASK)
    sql = f"""SELECT rowid FROM documents WHERE documents MATCH ? AND rowid BETWEEN ? AND ?
              ORDER BY rowid {"DESC" if is_descending else "ASC"} LIMIT ?"""
    with _open_index(home) as index:
        if index and _index_next_batch(index, db):
            rowids = [rowid for (rowid,) in index.execute(sql, (expression, first_rowid, last_rowid, limit + 1))]
            reference_seqs = find_reference_matches(db, text, MAX_CANDIDATE_COUNT + 1)
            if len(reference_seqs) <= MAX_CANDIDATE_COUNT:
                seqs = sorted(reference_seqs.union(rowid & _SEQ_MASK for rowid in rowids))
                return Candidates(seqs, rowids[-1] >> _SEQ_BITS if len(rowids) > limit else None, is_descending)
    return None


def _compute_hour(timestamp: str) -> int:
    """Return a number that increases with the hour of an index timestamp. "" sorts first."""
    year, month, day, hour = timestamp[:4], timestamp[5:7], timestamp[8:10], timestamp[11:13]
    return ((int(year or 0) * 13 + int(month or 0)) * 32 + int(day or 0)) * 24 + int(hour or 0)


def _compute_rowid(timestamp: str, seq: int) -> int:
    return _compute_hour(timestamp) << _SEQ_BITS | seq


def _hash_amount(amount: str) -> str:
    """Return one trigram of private-use characters. Those of the digits would occur in most payments."""
    checksum = crc32(amount.encode())
    return "".join(chr(0xE000 + (checksum >> shift & 0x7FF)) for shift in (0, 11, 22))


def update_search_index(home: Home, db: Database) -> None:
    """Index every new payment. A search indexes at most one batch, so call this after a bulk write."""
    if _is_index_useful(home, db):
        with _open_index(home) as index:
            batch_count = 1
            while index and not _index_next_batch(index, db):
                batch_count += 1
            if index and batch_count > 1:  # Each batch adds a segment, and a search seeks in each.
                index.execute("INSERT INTO documents (documents) VALUES ('optimize')")


def delete_search_index(home: Home) -> None:
    _delete_databases(home, (INDEX_FILE, _OLD_INDEX_FILE))


def _delete_databases(home: Home, names: Iterable[str]) -> None:
    for name, suffix in product(names, ("", "-wal", "-shm")):
        with suppress(OSError):
            os.unlink(home.get_path(name + suffix))


def _is_index_useful(home: Home, db: Database) -> bool:
    sql = "SELECT 1 FROM payments LIMIT 1 OFFSET ?"
    return os.path.exists(home.get_path(INDEX_FILE)) or bool(db.fetch_all(sql, (MIN_PAYMENT_COUNT,)))


@contextmanager
def _open_index(home: Home) -> Iterator[apsw.Connection | None]:
    """Suppress the index's errors, because a scan gives the same result. Yield None if it cannot be created."""
    path = home.get_path(INDEX_FILE)
    try:
        if not os.path.exists(path):  # Closing a second descriptor would drop this process's SQLite locks.
            os.close(os.open(path, os.O_CREAT, 0o600))
            _delete_databases(home, [_OLD_INDEX_FILE])
        index = apsw.Connection(path)
    except OSError, apsw.Error:
        yield None
        return
    try:
        with closing(index):
            index.set_busy_timeout(50)
            yield index
    except apsw.BusyError, apsw.ReadOnlyError:
        pass
    except apsw.Error as error:
        get_logger(__name__).warning(f"The search index is unusable and will be rebuilt: {error}")
        delete_search_index(home)


def _build_match_expression(term: str) -> str:
    trigrams = dict.fromkeys(term[start : start + 3] for start in range(len(term) - 2))
    quoted = ['"' + trigram.replace('"', '""') + '"' for trigram in trigrams]
    return f"({' AND '.join(quoted[-_MAX_TRIGRAM_COUNT:])})"


def _load_position(index: apsw.Connection, db: Database) -> tuple[int, int] | None:
    """Return the last indexed payment and amendment, or None if the index is empty or of another history."""
    rows: list[Row] = index.execute("SELECT payment_seq, amendment_seq, leaf FROM position").fetchall()
    for payment_seq, amendment_seq, leaf in rows:
        if _load_leaf(db, max(payment_seq, amendment_seq)) == leaf:
            return payment_seq, amendment_seq
    return None


def _load_leaf(db: Database, seq: int) -> bytes:
    """A line includes the previous line's hash, so its leaf identifies all earlier payments and amendments."""
    return b"".join(bytes(leaf) for (leaf,) in db.fetch_all("SELECT leaf FROM entries WHERE seq = ?", (seq,)))


def _index_next_batch(index: apsw.Connection, db: Database) -> bool:
    """Return whether the index is now complete."""
    if not index.table_exists("main", "documents"):
        index.execute(_SCHEMA).fetchall()
    # Each payment and amendment changes this hash.
    last_line_hashes = db.fetch_all("SELECT next_prev_hash FROM head")
    if last_line_hashes and index.execute("SELECT last_line_hash FROM position").fetchall() == last_line_hashes:
        return True
    sql = """SELECT (SELECT coalesce(max(seq), -1) FROM payments), (SELECT coalesce(max(seq), -1) FROM amendments),
                    (SELECT max(next_prev_hash) FROM head)"""
    last_payment_seq, last_amendment_seq, last_line_hash = db.fetch_all(sql)[0]
    index.execute("PRAGMA synchronous = NORMAL; BEGIN IMMEDIATE")
    position = _load_position(index, db)
    if position is None:
        index.execute("INSERT INTO documents (documents) VALUES ('delete-all')")
    payment_seq, amendment_seq = position or (-1, last_amendment_seq)
    rows = db.fetch_all(f"{_SELECT_DOCUMENTS} WHERE p.seq > ? ORDER BY p.seq LIMIT ?", (payment_seq, BATCH_SIZE))
    amended = db.fetch_all(
        "SELECT DISTINCT payment FROM amendments WHERE seq > ? AND payment <= ?", (amendment_seq, payment_seq)
    )
    payment_seq = rows[-1][0] if rows else payment_seq
    for batch in batched(amended, 500, strict=False):
        rows += db.fetch_all(f"{_SELECT_DOCUMENTS} WHERE p.seq IN ({', '.join(str(seq) for (seq,) in batch)})")
    # An amended timestamp leaves a second document, which only adds a candidate.
    documents = sorted(
        (_compute_rowid(timestamp, seq), "\n".join(filter(None, (*texts, amount and _hash_amount(amount)))))
        for seq, timestamp, amount, *texts in rows
    )
    index.executemany("INSERT OR REPLACE INTO documents (rowid, text) VALUES (?, ?)", documents)
    is_complete = bool(payment_seq >= last_payment_seq)
    leaf = _load_leaf(db, max(payment_seq, last_amendment_seq))
    index.execute(
        "DELETE FROM position; INSERT INTO position VALUES (?, ?, ?, ?); COMMIT",
        (payment_seq, last_amendment_seq, leaf, last_line_hash if is_complete else None),
    )
    return is_complete
