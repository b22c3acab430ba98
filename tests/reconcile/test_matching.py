import random
from datetime import date, timedelta
from decimal import Decimal
from itertools import permutations

import pytest

from owl_ledger.reconcile.matcher import match_statement
from owl_ledger.reconcile.model import LedgerItem, Statement, StatementRow

START = date(2026, 3, 1)
WINDOW = 2


def make_row(day, amount=5, name="x", *references, **fields):
    return StatementRow(0, START + timedelta(days=day), name, Decimal(amount), "USD", references=references, **fields)


def make_item(day, amount=5, name="x", *references, **fields):
    value = None if amount is None else Decimal(amount)
    return LedgerItem(0, "", START.toordinal() + day, value, "USD", name, None, references)._replace(**fields)


def run_matcher(rows, payments):
    days = [item.day for item in rows] or [date.min]
    numbered_rows = [item._replace(line=number) for number, item in enumerate(rows)]
    statement = Statement("", "bank", numbered_rows, [], min(days), max(days))
    return match_statement(statement, [item._replace(id=number) for number, item in enumerate(payments)], WINDOW)


def summarize_matches(rows, payments):
    """Pairs as (row, payment), and the sizes of each ambiguous group."""
    result = run_matcher(rows, payments)
    pairs = sorted((pair.row.line, pair.payment.id) for pair in result.matches)
    return pairs, [(len(item.rows), len(item.payments)) for item in result.ambiguous_groups]


HASH, OTHER_HASH = "0x" + "a" * 64, "0x" + "b" * 64
CASES = {
    "an unrelated vendor is ambiguous": ([make_row(0, 5, "BLUE BOTTLE")], [make_item(0, 5, "Hetzner")], [], [(1, 1)]),
    "a shared first word is ambiguous": (
        [make_row(0, 5, "BLUE BOTTLE")],
        [make_item(0, 5, "Blue Apron")],
        [],
        [(1, 1)],
    ),
    "an unnamed vendor matches by amount": ([make_row(0, 5, "ACME")], [make_item(0, 5, "unknown")], [(0, 0)], []),
    "another amount is ambiguous": ([make_row(0, 5, "ACME GMBH")], [make_item(0, 50, "Acme")], [], [(1, 1)]),
    "a joined descriptor": ([make_row(0, 5, "DIGITALOCEAN.COM NY")], [make_item(0, 5, "Digital Ocean")], [(0, 0)], []),
    "a host name": ([make_row(0, 5, "POS OPENAI *CHATGPT")], [make_item(0, 5, "api.openai.com")], [(0, 0)], []),
    "a payee behind a processor": ([make_row(0, 5, "ACME")], [make_item(0, 5, "Stripe", payee="Acme")], [(0, 0)], []),
    "a reference beats amount and date": (
        [make_row(0, 5, "x", "ref-1")],
        [make_item(0), make_item(90, 7, "x", "REF-1")],
        [(0, 1)],
        [],
    ),
    "a reference in the description": (
        [make_row(0, 5, "ACME INV-0042")],
        [make_item(0), make_item(1, 5, "x", "inv-0042")],
        [(0, 1)],
        [],
    ),
    "two hashes are two payments": ([make_row(0, 5, "x", HASH)], [make_item(0, 5, "x", OTHER_HASH)], [], []),
    "a batch's legs by amount": (
        [make_row(0, 1, "x", HASH), make_row(0, 2, "x", HASH)],
        [make_item(0, 2, "x", HASH), make_item(0, 1, "x", HASH)],
        [(0, 1), (1, 0)],
        [],
    ),
    "a price and a fee are one": (
        [make_row(0, 4, "x", HASH), make_row(0, 1, "x", HASH)],
        [make_item(0, 5, "x", HASH)],
        [(0, 0)],
        [],
    ),
    "which transfer is unknown": (
        [make_row(0, 4, "x", HASH), make_row(0, 1, "x", HASH)],
        [make_item(0, None, "x", HASH)],
        [],
        [(2, 1)],
    ),
    "the try that paid": (
        [make_row(0, 5, "x", "pi_1", outcome="failed"), make_row(0, 5, "x", "pi_1")],
        [make_item(0, 5, "x", "pi_1")],
        [(1, 0)],
        [],
    ),
    "too far apart": ([make_row(0)], [make_item(3)], [], []),
    "another currency": ([make_row(0)], [make_item(0, currency="EUR")], [], [(1, 1)]),
    "a refund is not its payment": ([make_row(0, direction="refund")], [make_item(0)], [], []),
    "a rejected payment claims no row": ([make_row(0)], [make_item(0, is_unpaid=True)], [], []),
    "one row for two payments": ([make_row(1)], [make_item(0), make_item(1)], [], [(1, 2)]),
    "two rows for one payment": ([make_row(0), make_row(1)], [make_item(0)], [], [(2, 1)]),
    "a charge made twice": ([make_row(0), make_row(0)], [make_item(0)], [(0, 0)], []),
    "vendors distinguish equal amounts": (
        [make_row(0, 5, "BETA*SHOP")],
        [make_item(0, 5, "acme"), make_item(0, 5, "beta.io")],
        [(0, 1)],
        [],
    ),
    "the nearest match would leave another unmatched": (
        [make_row(2), make_row(4)],
        [make_item(0), make_item(2)],
        [(0, 0), (1, 1)],
        [],
    ),
    "an unknown amount may be the row": ([make_row(0, 5, "ACME")], [make_item(0, None, "acme")], [], [(1, 1)]),
    "a daily series runs past the month": (
        [make_row(day) for day in range(30)],
        [make_item(day) for day in range(-2, 32)],
        [(day, day + 2) for day in range(30)],
        [],
    ),
    "a daily series with a gap": (
        [make_row(day) for day in range(9)],
        [make_item(day) for day in range(9) if day != 4],
        [(day, day - (day > 4)) for day in range(9) if day != 4],
        [],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matcher_returns_expected_matches(name):
    rows, payments, pairs, group_sizes = CASES[name]
    assert summarize_matches(rows, payments) == (pairs, group_sizes)


@pytest.mark.parametrize("seed", range(10))
def test_matcher_agrees_with_exhaustive_search(seed):
    generator = random.Random(seed)
    for _ in range(150):
        rows = [make_row(generator.randrange(9), generator.choice((5, 5, 6))) for _ in range(generator.randrange(6))]
        payments = [
            make_item(generator.randrange(9), generator.choice((5, 5, 6))) for _ in range(generator.randrange(6))
        ]
        result = run_matcher(rows, payments)

        def is_compatible(row, payment):
            return row.amount == payment.amount and abs(row.day.toordinal() - payment.day) <= WINDOW

        lines = (
            [item.row for item in result.matches]
            + result.rows
            + [r for item in result.ambiguous_groups for r in item.rows]
        )
        ids = (
            [item.payment for item in result.matches]
            + result.payments
            + [p for t in result.ambiguous_groups for p in t.payments]
        )
        assert sorted(item.line for item in lines) == list(range(len(rows)))
        assert sorted(item.id for item in ids) == list(range(len(payments)))
        assert all(is_compatible(pair.row, pair.payment) for pair in result.matches)
        assert not any(is_compatible(row, payment) for row in result.rows for payment in result.payments)
        if len(rows) == len(payments) and any(
            all(map(is_compatible, rows, order, strict=False)) for order in permutations(payments)
        ):
            assert len(result.matches) == len(rows), (rows, payments)
