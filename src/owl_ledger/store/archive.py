"""Select and delete archived activity. Each entry keeps its leaf hash, so the Merkle tree is unchanged."""

from collections.abc import Iterator

from owl_ledger.model.errors import VerificationError
from owl_ledger.proof.tree import hash_leaf
from owl_ledger.store.database import Database


def iterate_archivable_entries(
    db: Database, before: str, live_turns_since: str, entry_count: int
) -> Iterator[tuple[int, str]]:
    """Yield the calls logged before `before` and their turns, except current turns since `live_turns_since`."""
    sql = """SELECT (SELECT max(seq) FROM activity WHERE at < ? AND seq < ?),
                    EXISTS (SELECT 1 FROM activity WHERE at >= ?)"""
    last_seq, has_later_calls = db.fetch_all(sql, (before, entry_count, before))[0]
    for seq, body, leaf, is_current in db.iterate_rows(
        """SELECT seq, body, leaf, kind = 'turn' AND seq IN (SELECT seq FROM state) FROM entries e
           WHERE seq <= ? AND body IS NOT NULL
           AND (kind = 'turn' OR EXISTS (SELECT 1 FROM activity a WHERE a.seq = e.seq AND a.at < ?)) ORDER BY seq""",
        (last_seq if has_later_calls else entry_count - 1, before),
    ):
        if hash_leaf(body.encode()) != leaf or not body.startswith(('{"entry":"activity"', '{"entry":"turn"')):
            raise VerificationError(f"Entry {seq} was changed, so nothing was cleared. Run `owl verify`.")
        if not (is_current and body[len('{"entry":"turn","timestamp":"') :] >= live_turns_since):
            yield seq, body


def delete_archived_entries(db: Database, seqs: tuple[int, ...]) -> None:
    """Delete the bodies of `seqs` and the rows derived from them. Deleting an entry twice has no effect."""
    db.enable_secure_delete()
    where = f"WHERE seq IN ({', '.join('?' * len(seqs))})"
    sql = f"SELECT count(*), count(failed), substr(at, 1, 10), tool, coalesce(chain, '') FROM activity {where}"
    counts = db.fetch_all(f"{sql} GROUP BY 3, 4, 5", seqs)
    key = "day = ? AND tool = ? AND chain = ?"
    db.execute_many(f"UPDATE activity_counts SET calls = calls - ?, errors = errors - ? WHERE {key}", counts)
    db.execute_many(f"DELETE FROM activity_counts WHERE {key} AND calls = 0", [row[2:] for row in counts])
    for statement in ("DELETE FROM activity", "DELETE FROM state", "UPDATE entries SET body = NULL"):
        db.execute(f"{statement} {where}", seqs)
