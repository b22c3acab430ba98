import pytest

from owl_ledger import Ledger


@pytest.fixture
def ledger(store):
    with Ledger() as ledger:
        yield ledger
