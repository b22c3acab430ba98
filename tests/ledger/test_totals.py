import random
from collections import Counter
from decimal import Decimal

import pytest

from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.queries import get_payment_page, sum_payments
from owl_ledger.ledger.review import resolve_payment
from owl_ledger.model.money import parse_money
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.timestamps import DAY, format_timestamp


def test_totals_are_grouped_by_bucket(agent):
    for value, currency, fields in [
        ("0.1", "USD", {}),
        ("0.2", "usd", {"status": "pending"}),
        ("5000", "JPY", {"status": "failed", "failure_type": "post_payment"}),
        ("1", "USD", {"status": "failed", "failure_type": "pre_payment"}),
        ("2", "USD", {"status": "unverified"}),
        ("3", "USD", {"status": "unknown"}),
        ("4", "USD", {"kind": "swap"}),
        ("5", "USD", {"kind": "refund"}),
        ("6", "USD", {"test": True}),
        ("7", None, {}),
        (None, "USD", {}),
    ]:
        log_payment(agent.context, {"amount": {"value": value, "currency": currency}, **fields})
    secondary_totals = {
        name: {"USD": value}
        for name, value in zip(("unverified", "unknown", "swap", "refund", "test"), "23456", strict=True)
    }
    assert agent.get_totals() == {
        "count": 11,
        "totals": {"USD": "0.3", "JPY": "5000"},
        **secondary_totals,
        "unknown_amounts": 2,
    }


@pytest.mark.parametrize("seed", range(3))
def test_totals_and_pages_match_reference_sums(agent, seed):
    rng, start, expected_payments = random.Random(seed), agent.clock(), {}
    for _ in range(120):
        at, service = format_timestamp(start + rng.uniform(0, 4 * DAY)), rng.choice("abc")
        amount = {"value": str(Decimal(rng.randrange(1, 999)) / 100), "currency": "USD"}
        record = log_payment(agent.context, {"timestamp": at, "service": {"name": service}, "amount": amount})
        expected_payments[record["id"]] = (at, service, Decimal(amount["value"]))
        if rng.random() < 0.2:
            resolve_payment(agent.context, record["id"], True, parse_money("1.5 USD"))
            expected_payments[record["id"]] = (at, service, Decimal("1.5"))
    for _ in range(20):
        starts, ends = sorted(format_timestamp(start + rng.uniform(-DAY, 5 * DAY)) for _ in range(2))
        query = rng.choice([PaymentQuery(), PaymentQuery(starts), PaymentQuery(ends=ends), PaymentQuery(starts, ends)])
        in_range = {
            key: each for key, each in expected_payments.items() if query.starts <= each[0] < (query.ends or "9")
        }
        for by, name_of in (("day", lambda each: each[0][:10]), ("service", lambda each: each[1])):
            expected = Counter()
            for each in in_range.values():
                expected[name_of(each)] += each[2]
            assert {each.group: each.amount for each in sum_payments(agent.context, query, by)} == expected
        for newest_first, order in ((False, list(in_range)), (True, sorted(in_range, key=in_range.get, reverse=True))):
            seen, cursor = [], None
            while cursor != "":
                items, cursor = get_payment_page(agent.context, query, cursor or "", 25, newest_first)
                seen += [record["id"] for record in items]
            assert seen == order
