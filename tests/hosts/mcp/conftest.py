import pytest

from owl_ledger.client.ledger_client import LedgerClient


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def ledger():
    with LedgerClient() as opened:
        yield opened
