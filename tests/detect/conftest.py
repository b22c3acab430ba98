import pytest

from tests.support.scenarios import Scenario


@pytest.fixture
def scenario(home):
    instance = Scenario()
    with instance.ledger:
        yield instance
