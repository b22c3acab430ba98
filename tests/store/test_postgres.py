"""What the store asks of a database, where PostgreSQL must behave as SQLite does."""

from contextlib import closing

import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.model.errors import UnavailableError
from owl_ledger.store.store import open_database

INSERT_STATE = "INSERT INTO state VALUES (?, ?, ?)"


@pytest.fixture
def db(store):
    with LedgerClient() as ledger:
        yield ledger.context.db


def test_sums_are_exact_and_canonical(db):
    largest = "9" * 78
    pairs = [("0.1", "0.2"), ("1.5", "1.5"), ("5", "-5"), (largest, "0." + "0" * 79 + "1"), ("90", "10")]
    sums = [db.fetch_all("SELECT exact_add(?, ?)", pair)[0][0] for pair in pairs]
    assert sums == ["0.3", "3", "0", f"{largest}.{'0' * 79}1", "100"]


def test_text_sorts_bytewise_and_quoted_placeholder_is_literal(db):
    keys = ["B", "a", "a:b", "a;", "é", "z"]
    db.execute_many(INSERT_STATE, [(key, 2**40, "?") for key in keys])
    found = db.fetch_all("SELECT key, seq FROM state WHERE value = '?' AND seq > ? ORDER BY key", (1,))
    assert found == [(key, 2**40) for key in sorted(keys)]


@pytest.mark.parametrize("in_transaction", [False, True])
def test_long_streams_interleave_with_each_other_and_with_statements(db, in_transaction):
    db.begin_write(durable=False)
    db.execute_many(INSERT_STATE, ((f"k{number:04}", number, "1") for number in range(1300)))
    db.commit()
    if in_transaction:
        db.begin_read()
    up, down = (
        db.iterate_rows(f"SELECT seq FROM state WHERE seq >= ? ORDER BY key {way}", (0,)) for way in ("", "DESC")
    )
    sums = [first + second + db.fetch_all("SELECT 1")[0][0] for (first,), (second,) in zip(up, down, strict=True)]
    assert sums == [1300] * 1300
    db.rollback()


def test_failed_transaction_is_rolled_back(db):
    db.begin_write(durable=True)
    with pytest.raises(UnavailableError):
        db.execute_many(INSERT_STATE, [("a", 1, "1"), ("a", 1, "1")])
        db.commit()
    db.rollback()
    db.begin_write(durable=True)
    db.execute(INSERT_STATE, ("b", 1, "1"))
    db.commit()
    assert db.fetch_all("SELECT key FROM state") == [("b",)]


def test_reader_keeps_its_snapshot_and_cannot_write(db):
    with closing(open_database(LedgerClient().context.home, read_only=True)) as reader:
        with pytest.raises(UnavailableError):
            reader.execute(INSERT_STATE, ("a", 1, "1"))
        reader.begin_read()
        assert reader.fetch_all("SELECT key FROM state") == []
        db.execute(INSERT_STATE, ("b", 1, "1"))
        assert reader.fetch_all("SELECT key FROM state") == []


@pytest.mark.postgres_only
def test_terminated_connection_fails_transaction_then_reconnects(db, postgres):
    def terminate_connection():
        postgres.execute_sql(f"SELECT pg_terminate_backend({db.fetch_all('SELECT pg_backend_pid()')[0][0]}, 5000)")

    terminate_connection()
    db.begin_write(durable=True)
    db.execute(INSERT_STATE, ("a", 1, "1"))
    terminate_connection()
    for step in (lambda: db.fetch_all("SELECT 1"), lambda: db.execute(INSERT_STATE, ("b", 1, "1")), db.commit):
        with pytest.raises(UnavailableError):
            step()
    assert db.fetch_all("SELECT key FROM state") == []


@pytest.mark.postgres_only
@pytest.mark.parametrize("durable", [False, True])
def test_commit_returns_only_once_the_log_is_flushed(db, durable):
    for number in range(20):
        db.begin_write(durable=durable)
        db.execute(INSERT_STATE, (f"k{number}", 1, "1"))
        (written,) = db.fetch_all("SELECT pg_current_wal_insert_lsn()::text")[0]
        db.commit()
        assert db.fetch_all("SELECT pg_current_wal_flush_lsn() > ?::pg_lsn", (written,)) == [(True,)]
