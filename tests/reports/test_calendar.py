import json
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.queries import get_payment_page, iterate_payments, sum_payments
from owl_ledger.model.query import PaymentQuery
from owl_ledger.reports.filters import build_payment_query
from tests.support.builders import log_manual_payment
from tests.support.cli import invoke_cli, run_program

ZONES = ["America/Los_Angeles", "Asia/Kathmandu", "Europe/Berlin", "Pacific/Kiritimati", "Pacific/Pago_Pago"]


@pytest.mark.parametrize("zone_name", ZONES)
def test_sums_and_lists_agree_with_each_payments_local_date(store, zone_name):
    generator, local_dates = random.Random(zone_name), []
    with LedgerContext() as context:
        for index in range(60):  # The period includes the end of a month, and a change to summer time.
            instant = datetime(2026, 3, 27, tzinfo=UTC) + timedelta(minutes=15 * generator.randrange(600))
            is_date_only = index % 3 == 0
            timestamp = str(instant.date()) if is_date_only else instant.isoformat()
            log_manual_payment(context, "1 USD", timestamp=timestamp)
            local_dates.append(str((instant if is_date_only else instant.astimezone(ZoneInfo(zone_name))).date()))
        invoke_cli("config", "set", "timezone", zone_name)
        assert {total.group: total.amount for total in sum_payments(context, PaymentQuery(), "day")} == Counter(
            local_dates
        )
        months = {total.group: total.amount for total in sum_payments(context, PaymentQuery(), "month")}
        assert months == Counter(f"{day[:7]}-01" for day in local_dates)
        for first_offset in range(6):
            first = date(2026, 3, 28) + timedelta(first_offset)
            last = first + timedelta(generator.randrange(3))
            query = build_payment_query(str(first), str(last))
            expected = Counter(day for day in local_dates if str(first) <= day <= str(last))
            assert sum(total.amount for total in sum_payments(context, query)) == expected.total()
            assert {total.day: total.amount for total in sum_payments(context, query, "payee", True)} == expected
            assert len(list(iterate_payments(context, query))) == expected.total()
            for is_ascending in (True, False):
                page = get_payment_page(context, query, "", 4, oldest_first=is_ascending)
                ids = [record["id"] for record in page.items]
                while page.cursor:
                    page = get_payment_page(context, query, page.cursor, 4, oldest_first=is_ascending)
                    ids += [record["id"] for record in page.items]
                assert len(ids) == len(set(ids)) == expected.total()


def test_typed_time_is_local_and_query_log_stays_in_utc():
    invoke_cli("config", "set", "timezone", "America/Los_Angeles")
    invoke_cli("spend", "add", "1", "USD", "--service", "Acme", "--date", "2026-03-31T18:00")
    assert list(json.loads(invoke_cli("spend", "summary", "--json").stdout)["periods"]) == ["2026-03"]
    assert list(json.loads(run_program("query-log.sh", "--summary", "monthly").stdout)["periods"]) == ["2026-04"]
