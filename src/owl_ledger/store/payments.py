"""Look up single payments, with their amendments applied."""

from collections.abc import Sequence
from typing import NamedTuple

from owl_ledger.model.json_codec import decode_stored_json
from owl_ledger.model.timestamps import MAX_TIMESTAMP
from owl_ledger.store.database import Database
from owl_ledger.store.rows import to_index_key, to_reference_key, to_search_text
lazy from owl_ledger.model.record import PaymentRecord

MAX_LEGS = 10_000  # Of one batch, which share a hash.
SELECT_PAYMENTS = "SELECT p.seq, coalesce(p.amended, e.body) FROM payments p JOIN entries e ON e.seq = p.seq"


class StoredPayment(NamedTuple):
    seq: int
    record: PaymentRecord


def select_payments(db: Database, clauses: str, params: Sequence[object]) -> list[StoredPayment]:
    return [
        StoredPayment(seq, decode_stored_json(body))
        for seq, body in db.fetch_all(f"{SELECT_PAYMENTS} {clauses}", params)
    ]


def find_by_id(db: Database, payment_id: str) -> StoredPayment | None:
    return next(iter(select_payments(db, "WHERE p.id = ?", (to_index_key(payment_id),))), None)


def find_by_reference(db: Database, reference: str) -> list[StoredPayment]:
    """Search both columns, because manual entries confuse hashes and provider ids."""
    value = to_reference_key(reference)
    return select_payments(db, f"WHERE p.tx_hash = ? OR p.confirmation_id = ? LIMIT {MAX_LEGS}", (value, value))


def find_by_idempotency_key(db: Database, key: str) -> list[StoredPayment]:
    """Return the newest first. A declined payment does not consume its key."""
    return select_payments(
        db, "WHERE p.idempotency_key = ? AND p.bucket <> 'none' ORDER BY p.seq DESC LIMIT 100", (to_index_key(key),)
    )


def find_charges(db: Database, service: str) -> list[StoredPayment]:
    """Return the card charges at `service`, which is in lowercase."""
    names = db.fetch_all("SELECT DISTINCT service FROM totals WHERE grain = 'names'")
    groups = (
        select_payments(db, "WHERE p.service = ?", name)
        for name in names
        if name[0].casefold() == to_index_key(service)
    )
    return [stored for group in groups for stored in group if stored.record.get("charge")]


def find_unresolved(db: Database, service: str, before: str) -> list[StoredPayment]:
    """Return the unknown and unverified payments whose service name or URL contains `service`."""
    clauses = (
        "WHERE p.review IN ('unknown', 'unverified') AND p.at < ? AND instr(p.service_words, ?) > 0 ORDER BY p.seq"
    )
    return select_payments(db, clauses, (before or MAX_TIMESTAMP, to_search_text(service)))


def load_amendment_entries(db: Database, payment_seq: int) -> list[tuple[int, str]]:
    """Return the seq and stored text of each amendment, in order."""
    sql = "SELECT e.seq, e.body FROM amendments a JOIN entries e ON e.seq = a.seq WHERE a.payment = ? ORDER BY a.seq"
    return db.fetch_all(sql, (payment_seq,))


def is_id_taken(db: Database, payment_id: str) -> bool:
    sql = "SELECT 1 FROM payments WHERE id = ? UNION ALL SELECT 1 FROM holds WHERE id = ?"
    return bool(db.fetch_all(sql, (to_index_key(payment_id),) * 2))


def find_recent_priced(db: Database, service: str, since: str) -> list[PaymentRecord]:
    """Return the records with an amount among the last 50 of `service`, except manual entries: agents write those."""
    sql = """SELECT coalesce(p.amended, e.body) FROM (SELECT seq, amount, bucket, source, amended FROM payments
             WHERE service = ? AND at >= ? ORDER BY at DESC LIMIT 50) p CROSS JOIN entries e WHERE e.seq = p.seq
             AND p.amount IS NOT NULL AND p.bucket IN ('spent', 'unverified', 'unknown') AND p.source <> 'manual'"""
    return [decode_stored_json(body) for (body,) in db.fetch_all(sql, (to_index_key(service), since))]


def has_paid_payee(db: Database, payee: str) -> bool:
    """`payee` may be a service's name, since a seller's host is both."""
    sql = "SELECT 1 FROM payments WHERE {} = ? AND bucket IN ('spent', 'unverified') AND source <> 'manual' LIMIT 1"
    return any(db.fetch_all(sql.format(name), (to_reference_key(payee),)) for name in ("payee", "service"))


def count_in_range(db: Database, start_time: str, end_time: str, max_count: int) -> int:
    """Count outgoing payments. A reverted transaction counts, because it was broadcast and cost a fee."""
    sql = f"""SELECT 1 FROM payments WHERE at > ? AND at <= ?
             AND bucket <> 'refund' AND (bucket <> 'none' OR tx_hash IS NOT NULL) LIMIT {max_count:d}"""
    return len(db.fetch_all(sql, (start_time, end_time)))


def find_by_idempotency_keys(db: Database, keys: Sequence[str]) -> list[PaymentRecord]:
    """Search the records of all tokens, because several may import the usage log of one machine."""
    clauses = f"WHERE p.idempotency_key IN ({', '.join('?' * len(keys))}) AND p.source <> 'manual'"
    return [record for _, record in select_payments(db, clauses, keys)] if keys else []


def find_unjoined(
    db: Database, service: str, token_name: str, start_time: str, end_time: str, *, from_log: bool
) -> list[PaymentRecord]:
    """Return the records of `service` that only a usage log, or only a tool call, has shown."""
    source = "p.source = 'log' AND p.tool = ''" if from_log else "p.source <> 'manual' AND p.idempotency_key IS NULL"
    clauses = f"""WHERE p.service = ? AND p.at >= ? AND p.at <= ? AND p.token = ? AND p.bucket <> 'none' AND {source}
                  ORDER BY p.at LIMIT 2000"""
    return [record for _, record in select_payments(db, clauses, (service, start_time, end_time, token_name))]
