"""The fuzz targets reach their parsers and pass on their seeds."""

from decimal import Decimal

import pytest

from tests.fuzz.targets import HEADERS, INVOICES, TARGETS, check_header, check_invoice


@pytest.mark.parametrize("name", TARGETS)
def test_target_accepts_truncated_seeds(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        for length in range(0, len(seed) + 1, 3):
            check(seed[:length])


def test_seeds_produce_expected_amounts():
    assert [payment.amount for payment in check_header(HEADERS[3])] == [Decimal(3)]
    assert [payment.currency for payment in check_header(HEADERS[0])] == ["USDC"]
    assert [payment.amount for payment in check_invoice(INVOICES[0])] == [Decimal("0.0025")]
