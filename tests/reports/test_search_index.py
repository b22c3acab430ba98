import random

import pytest

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.editing import edit_payment
from owl_ledger.ledger.queries import get_payment_page, sum_payments
from owl_ledger.model.query import PaymentQuery
from owl_ledger.store import search_index
from tests.support.builders import list_payments, log_manual_payment

WORDS = ["Zürich", 'say "hi"', "東京タワー", "100%", "AND", "a*b", "hosting", "half \ud83d"]


@pytest.fixture
def context(store, monkeypatch):
    monkeypatch.setattr(search_index, "BATCH_SIZE", 16)
    with LedgerContext() as context:
        yield context


def search_payments(context, text):
    sums = sum_payments(context, PaymentQuery(text=text), "day")
    return [record["id"] for record in list_payments(context, text=text)], sums


def test_indexed_search_returns_what_a_scan_returns(context, monkeypatch):
    generator = random.Random(1)
    records = [
        log_manual_payment(
            context,
            f"{generator.randrange(9)}.50 USD",
            generator.choice(WORDS),
            timestamp=f"2026-03-{generator.randrange(10, 20)}",
            tx_hash=f"0x{generator.getrandbits(256):064X}",
            context={"user_request": " ".join(generator.choices(WORDS, k=2))},
        )
        for _ in range(40)
    ]
    tx_hash = records[7]["tx_hash"]
    texts = [*WORDS, "ZÜRI", "ing zü", "3.5", "3.500 usd", tx_hash, tx_hash[:10], tx_hash[2:10], records[9]["id"][:16]]
    expected = {text: search_payments(context, text) for text in texts}
    assert [text for text in texts if not expected[text][0]] in ([], ["ing zü"])
    monkeypatch.setattr(search_index, "MIN_PAYMENT_COUNT", 1)
    assert search_index.find_search_candidates(context.home, context.db, "nowhere") is None  # The first batch.
    assert {text: search_payments(context, text) for text in texts} == expected
    assert search_index.find_search_candidates(context.home, context.db, "nowhere") == []
    edit_payment(context, records[0]["id"], "Test", payee="Nowhere Ltd")
    added = log_manual_payment(context, service="Nowhere")
    assert search_payments(context, "nowhere")[0] == [records[0]["id"], added["id"]]


def list_pages(context, query, oldest_first):
    pages = [get_payment_page(context, query, "", 3, oldest_first=oldest_first)]
    while pages[-1].cursor:
        pages.append(get_payment_page(context, query, pages[-1].cursor, 3, oldest_first=oldest_first))
    return pages


def test_pages_of_a_common_word_equal_those_of_a_scan(context, monkeypatch):
    generator = random.Random(2)
    for _ in range(260):
        time = generator.choice(["", f"T{generator.randrange(24):02d}:{generator.randrange(60):02d}:00Z"])
        timestamp = f"2026-03-{generator.randrange(10, 20)}{time}"
        service = generator.choice(["hosting", "hosting", "hosting", "hos ost sti tin ing", "other"])
        record = log_manual_payment(context, f"{generator.randrange(1, 9)} USD", service, timestamp=timestamp)
    monkeypatch.setattr(search_index, "MIN_PAYMENT_COUNT", 0)
    search_index.update_search_index(context.home, context.db)
    edit_payment(context, record["id"], "Test", payee="hosting", date="2026-03-01")
    queries = [PaymentQuery(text="hosting"), PaymentQuery("2026-03-11", "2026-03-19", text="hosting")]
    indexed = [list_pages(context, query, oldest_first) for query in queries for oldest_first in (False, True)]
    assert search_index.find_first_candidates(context.home, context.db, "hosting", 106).end_hour
    monkeypatch.setattr(search_index, "_is_index_useful", lambda *arguments: False)
    assert indexed == [list_pages(context, query, oldest_first) for query in queries for oldest_first in (False, True)]


@pytest.mark.sqlite_only
@pytest.mark.parametrize("is_corrupt", [True, False])
def test_foreign_or_corrupt_index_is_rebuilt(context, home, tmp_path, monkeypatch, is_corrupt):
    monkeypatch.setattr(search_index, "MIN_PAYMENT_COUNT", 0)
    with LedgerContext(tmp_path / "other") as other:
        log_manual_payment(other, service="Beta")
        search_index.update_search_index(other.home, other.db)
    record = log_manual_payment(context, service="Acme")
    foreign_index = (tmp_path / "other" / search_index.INDEX_FILE).read_bytes()
    (home / search_index.INDEX_FILE).write_bytes(b"x" * 5000 if is_corrupt else foreign_index)
    assert search_payments(context, "acme")[0] == [record["id"]]
    assert len(search_index.find_search_candidates(context.home, context.db, "acme")) == 1
