import os

import pytest

from tests.support.agent import ScriptedAgent


@pytest.fixture(autouse=True)
def _both_stores(store):
    """Every test in this directory runs on SQLite and on PostgreSQL."""
    assert ("OWL_DATABASE_URL" in os.environ) == (store == "postgres")


@pytest.fixture
def agent():
    agent = ScriptedAgent()
    yield agent
    agent.ledger.close()
