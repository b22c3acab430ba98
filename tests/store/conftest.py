import pytest

from tests.support.tampering import populate_ledger


@pytest.fixture
def populated_home(home):
    populate_ledger(home)
    return home


@pytest.fixture
def mirror_path(populated_home):
    return populated_home / "data" / "transactions.jsonl"
