import pytest

from owl_ledger import Ledger
from tests.support.integrations import MockWallet


@pytest.fixture(autouse=True)
def disabled_tracing(monkeypatch):
    """The frameworks would send their traces to their makers."""
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def ledger():
    with Ledger() as opened:
        yield opened


@pytest.fixture
def wallet():
    return MockWallet()
