import pytest

from tests.support.server import Deployment, FaultyProxy


@pytest.fixture(scope="session")
def deployment(tmp_path_factory, postgres):
    """A shared server. Each test creates its own tokens, and changes nothing that other tokens see."""
    deployment = Deployment(tmp_path_factory.mktemp("team"), postgres.create_schema())
    deployment.start_server("--rate", "100000")
    yield deployment
    deployment.close()


@pytest.fixture
def deployment_factory(tmp_path):
    deployments = []

    def create_deployment(database_url=None):
        (directory := tmp_path / f"team{len(deployments)}").mkdir()
        deployments.append(Deployment(directory, database_url))
        return deployments[-1]

    yield create_deployment
    for deployment in deployments:
        deployment.close()


@pytest.fixture
def faulty_proxy(deployment):
    proxy = FaultyProxy(deployment.servers[0].port)
    yield proxy
    proxy.close()
