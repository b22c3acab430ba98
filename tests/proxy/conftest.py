import os

import pytest

from tests.proxy.mock_provider import MockProvider


@pytest.fixture(autouse=True)
def direct_network(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def provider(tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "provider.pem"))
    with MockProvider(tmp_path / "provider.pem") as server:
        yield server
