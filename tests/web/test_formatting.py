import json
import random
from datetime import date
from decimal import Decimal

import pytest

from owl_ledger.cli.demo.sample_data import generate_sample_month
from owl_ledger.ledger import queries as size
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import get_search_cutoff, iterate_payments, sum_payments
from owl_ledger.ledger.records import build_record
from owl_ledger.ledger.verification import load_last_verification
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.record import get_bucket
from owl_ledger.model.timestamps import DAY, format_timestamp, to_unix_time
from owl_ledger.reports import overview
from owl_ledger.reports.sample_marker import is_sample
from owl_ledger.web import chart
from owl_ledger.web.formatting import format_result, split_amount
from tests.support.builders import log_manual_payment
from tests.support.dashboard import PAGE_PATHS, populate_edge_cases


def open_ledger_at(time):
    return LedgerContext(clock=lambda: to_unix_time(time))


def test_day_totals_use_ledger_time_zone(home):
    with open_ledger_at(
        "2026-03-10T03:00:00Z"
    ) as context:  # Monday evening in Los Angeles, the day after its clocks went forward.
        for value, time in (("1", "03-08T07:59"), ("2", "03-08T08:00"), ("4", "03-09T06:59"), ("8", "03-09T07:00")):
            log_manual_payment(context, f"{value} USD", timestamp=f"2026-{time}:00Z")
        log_manual_payment(context, "16 USD")
        (home / "config.toml").write_text('timezone = "America/Los_Angeles"')
        today = date(2026, 3, 9)
        periods = overview.sum_current_periods(context, today)
        assert [period.totals["totals"]["USD"] for period in periods.values()] == ["24", "24", "31"]
        assert periods["this month"][:2] == (date(2026, 3, 1), date(2026, 3, 31))
        days = overview.sum_days(context, PaymentQuery())
        assert [(day.day, totals["totals"]["USD"]) for day, totals in days.items()] == [(9, "24"), (8, "6"), (7, "1")]
        assert list(overview.sum_recent_days(context, today).items())[-3:] == list(days.items())[::-1]


def test_queries_match_reference_filter(store, context):
    generator, start = random.Random(1), to_unix_time("2026-03-01")
    names = {"service": ("api", "api two"), "skill": ("x", "xy"), "tool": ("t", "tt"), "currency": ("USD", "JPY")}
    names["status"] = ("confirmed", "unknown", "unverified", "failed")
    records = []
    for number in range(300):
        fields = {name: generator.choice(values) for name, values in names.items()}
        record = {
            "service": {"name": fields["service"]},
            "amount": {"value": str(number), "currency": fields["currency"]},
        }
        record |= {"status": fields["status"], "context": {"skill": fields["skill"], "tool_name": fields["tool"]}}
        record = build_record(f"id{number}", format_timestamp(start + generator.uniform(0, 5 * DAY)), record)
        records.append((record, fields | {"bucket": get_bucket(record)}))
    with context.open_transaction() as transaction:
        transaction.append_payments([record for record, _ in records])
    names["bucket"] = ("spent", "none")
    for _ in range(150):
        filters = {
            name: generator.choice(names[name]) for name in generator.sample(sorted(names), generator.randint(0, 2))
        }
        quoted = {name: f'"{value}"' if name in ("service", "skill") else value for name, value in filters.items()}
        query = PaymentQuery(generator.choice(("", format_timestamp(start + generator.uniform(0, 3 * DAY)))), **quoted)
        expected = [
            item for item, fields in records if filters.items() <= fields.items() and item["timestamp"] >= query.starts
        ]
        assert [item["id"] for item in iterate_payments(context, query)] == [item["id"] for item in expected], query
        assert len(list(iterate_payments(context, query, newest_first=True))) == len(expected), query
        sums = sum_payments(context, query, generator.choice(("all", "day", "service", "skill", "tool")))
        assert sum(item.amount for item in sums) == sum(int(item["amount"]["value"]) for item in expected), query
        assert sum(item.payments for item in sums) == len(expected), query


def test_every_page_renders_on_each_store(store, home, owner_client):
    populate_edge_cases(home)
    for path in (
        *PAGE_PATHS,
        "/payments/odd",
        "/payments?q=sum&status=unknown",
        "/spending/day?currency=jpy&source=auto",
    ):
        assert owner_client.get(path).status_code == 200, path
    assert (
        len(owner_client.get("/export/payments.json").json())
        == owner_client.get("/api/summary/monthly").json()["grand_count"]
    )


def test_search_matches_text_and_references(store, context, monkeypatch):
    first = log_manual_payment(context, "1 USD", "Acme", tx_hash="0x" + "AB" * 32, idempotency_key="order")["id"]
    second = log_manual_payment(
        context, "1 USD", "Other", context={"user_request": "Order 100% of it"}, payee="0xDEAD"
    )["id"]
    for text, ids in {"0x" + "ab" * 32: [first], second: [second], "order": [first, second], "dead": [second]}.items():
        assert [item["id"] for item in iterate_payments(context, PaymentQuery(text=text))] == ids
    monkeypatch.setattr(size, "MAX_SCANNED_PAYMENTS", 1)
    queries = (PaymentQuery(text="order"), PaymentQuery(text=first), PaymentQuery(service='"Acme"'))
    assert [bool(get_search_cutoff(context, query)) for query in queries] == [True, False, False]


@pytest.mark.parametrize(
    ("value", "currency", "expected"),
    [
        ("1234.5", "USD", "1,234.50"),
        ("5000", "JPY", "5,000"),
        ("0.001", "USDC", "0.001"),
        ("1E-18", "ETH", "0.000000000000000001"),
        ("1" + "0" * 30 + ".123456789", "ETH", "1" + ",000" * 10 + ".123456789"),
        ("0", "BHD", "0.000"),
    ],
)
def test_amount_is_not_rounded(value, currency, expected):
    figure = split_amount(value, currency)
    assert figure.head + figure.tail == expected


@pytest.mark.parametrize("highest", ["0", "1E-18", "0.07", "1", "4", "4.01", "99", "1E+40"])
def test_chart_axis_covers_maximum(highest):
    ticks, (height,) = chart.build_bar_chart([Decimal(highest)])
    assert ticks[0] >= Decimal(highest) and ticks[-1] == 0 and len(ticks) <= 5
    assert height == round(100 * Decimal(highest) / ticks[0], 2)


@pytest.mark.parametrize("now", ["2026-03-01T00:05:00Z", "2026-07-31T18:00:00Z"])
def test_sample_month_covers_each_review_kind(now):
    with open_ledger_at(now) as context:
        generate_sample_month(context)
        assert is_sample(context.home) and load_last_verification(context.home).valid
        assert [item["kind"] for item in overview.load_dashboard_status(context).queue] == [
            "held",
            "unknown",
            "unverified",
        ]
        assert (
            overview.load_recent_refusals(context, date.fromisoformat(now[:10])).blocked_duplicate_totals["USDC"] >= 44
        )
        assert sum(bool(totals["totals"]) for totals in overview.sum_days(context, PaymentQuery()).values()) >= 28
        assert (
            max(record["timestamp"] for record in iterate_payments(context, PaymentQuery())) < context.get_timestamp()
        )


def test_mcp_result_formatting_is_lossless():
    blocks = [{"type": "text", "text": '{"paid":true}'}, {"type": "text", "text": "Thanks"}]
    texts = '{\n  "paid": true\n}\n\nThanks'
    assert format_result(json.dumps(blocks)) == texts
    assert format_result(json.dumps({"content": blocks, "isError": True})) == texts + '\n\n{\n  "isError": true\n}'
    for other in ([{"text": "A post", "id": 7}], {"content": "plain"}, [], [1]):
        assert json.loads(format_result(json.dumps(other))) == other
