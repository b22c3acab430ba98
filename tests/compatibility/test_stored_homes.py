"""A home of each storage format opens without loss. The signing keys are test values."""

import json
import shutil

import pytest

from owl_ledger import Ledger
from owl_ledger.store.schema import MIGRATIONS
from tests.support.cli import run_program
from tests.support.requirements import ROOT
from tests.support.tampering import START_TIME, make_numbered_transfer, record_numbered_payment

HOMES = sorted((ROOT / "tests/data/homes").iterdir())


def test_every_format_has_a_home():
    assert [home.name for home in HOMES] == [f"format-{number}" for number in range(1, len(MIGRATIONS) + 1)]


@pytest.mark.parametrize("stored", HOMES, ids=lambda home: home.name)
def test_stored_home_verifies_and_blocks_duplicates(stored, home):
    shutil.copytree(stored, home)
    checkpoint_option = ("--checkpoint", home / "kept.checkpoint")
    run_program("owl", "verify", *checkpoint_option)
    with Ledger(clock=lambda: START_TIME + 600) as ledger:
        assert "already executed" in ledger.before(make_numbered_transfer(0)).reason
        assert "still without a result" in ledger.before(make_numbered_transfer(9)).reason
        record_numbered_payment(ledger, 5)
    assert json.loads(run_program("query-log.sh", "--summary", "monthly").stdout)["totals"] == {
        "USDC": "7.5",
        "USD": "9.5",
    }
    assert [budget["limit"] for budget in json.loads(run_program("owl", "budget", "list", "--json").stdout)] == ["1000"]
    assert run_program("owl", "ledger", "stats").stdout.startswith("Total: 24  Errors: 4")
    run_program("owl", "verify", *checkpoint_option)
