import os
import signal

import pytest

from tests.support.requirements import BIN, require_available

STORES = ("sqlite", "postgres")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A ledger home and a user's home for this test alone, with our commands first on the path."""
    root = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(("OWL_", "SPEND_LEDGER_", "XDG_")) and not name.startswith("OWL_TEST_"):
            monkeypatch.delenv(name)
    (root / "user").mkdir()
    monkeypatch.setenv("HOME", str(root / "user"))
    monkeypatch.setenv("OWL_HOME", str(root / "owl"))
    monkeypatch.setenv("TZ", "UTC")
    monkeypatch.setenv("OWL_HOOK_WORKER", "0")  # A resident worker would outlive its test.
    monkeypatch.setenv("SPEND_LEDGER_API_URL", "unset://")  # A test that enables the feed must make no request.
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    return root / "owl"


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import PostgresCluster, find_postgres_directory

    require_available(find_postgres_directory(), "PostgreSQL's initdb and postgres")
    cluster = PostgresCluster()
    yield cluster
    cluster.close()


@pytest.fixture
def store(request, home, monkeypatch):
    """Runs the test on "sqlite" and on "postgres", in this process and in those that it starts."""
    if request.param == "postgres":
        monkeypatch.setenv("OWL_DATABASE_URL", request.getfixturevalue("postgres").create_schema())
    return request.param


@pytest.fixture(autouse=True)
def _store_selection(request):
    """The store is chosen before any other fixture opens a ledger."""
    if "store" in request.fixturenames:
        request.getfixturevalue("store")


def pytest_configure(config):
    # A background job ignores SIGINT, and `nohup` SIGHUP, which every process under test would inherit.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for name in STORES:
        config.addinivalue_line("markers", f"{name}_only: it is about this store, and runs on no other")


def pytest_generate_tests(metafunc):
    """A test that uses `store` runs on both stores."""
    if "store" in metafunc.fixturenames:
        marked = [name for name in STORES if metafunc.definition.get_closest_marker(f"{name}_only")]
        metafunc.parametrize("store", marked or STORES, indirect=True)
