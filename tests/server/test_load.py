"""Two servers on one database, with four clients and injected failures."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from owl_ledger import Result
from owl_ledger.ledger.policy import get_budget_status, remove_budget, set_budget
from owl_ledger.ledger.queries import iterate_activity, list_running_calls
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from owl_ledger.model.query import ActivityQuery
from owl_ledger.rpc.errors import ForbiddenError
from tests.support.builders import list_payments, make_success_result, make_transfer_call
from tests.support.postgres import PASSWORD, PostgresCluster, find_postgres_directory
from tests.support.requirements import require_available
from tests.support.server import make_lookup_call


def run_concurrently(work, clients):
    start = threading.Barrier(len(clients))

    def run_client(client):
        start.wait()
        return work(client)

    with ThreadPoolExecutor(len(clients)) as pool:
        return list(pool.map(run_client, clients))


def test_concurrent_clients_respect_duplicates_and_shared_budget(deployment_factory, postgres):
    deployment = deployment_factory(postgres.create_schema())
    urls = [deployment.start_server().url, deployment.start_server().url] * 2
    token = deployment.create_token()
    clients = [deployment.open_ledger(token, url) for url in urls]
    for call in (make_transfer_call("1") for _ in range(15)):
        verdicts = run_concurrently(lambda ledger, call=call: ledger.before(call).verdict, clients)
        assert sorted(verdicts) == ["allow", "deny", "deny", "deny"]
        clients[0].after(call, make_success_result())

    def count_payments(ledger):
        calls = (make_transfer_call("0.7") for _ in range(20))
        return sum(
            len(ledger.after(call, make_success_result())) for call in calls if ledger.before(call).verdict == "allow"
        )

    budget = set_budget(deployment.owner, Budget(parse_money("40 USDC"), "month"))
    clients = [deployment.open_ledger(url=url) for url in urls]
    assert sum(run_concurrently(count_payments, clients)) == 35
    assert [(each["used"], each["left"]) for each in get_budget_status(clients[0].context)] == [("39.5", "0.5")]
    with pytest.raises(ForbiddenError):
        set_budget(clients[0].context, Budget(parse_money("1000 USDC"), "month"))
    with pytest.raises(ForbiddenError):
        remove_budget(clients[0].context, budget.id)
    deployment.run_cli("verify")


class LoadWorker(threading.Thread):
    """Pays and looks things up until told to stop, and remembers what it did."""

    def __init__(self, ledger):
        super().__init__(daemon=True)
        self.ledger, self.hashes, self.lookups, self.is_running = ledger, [], [], True
        self.start()

    def run(self):
        while self.is_running:
            call, result, lookup = make_transfer_call("1"), make_success_result(), make_lookup_call()
            if self.ledger.before(call).verdict == "allow":
                self.ledger.after(call, result)
                self.hashes.append(result.value["tx_hash"])
            else:
                time.sleep(0.1)
            self.ledger.after(lookup, Result("found"))
            self.lookups.append(lookup.tool)


def wait_for_payments(workers):
    goals = [len(worker.hashes) + 5 for worker in workers]
    while any(len(worker.hashes) < goal for worker, goal in zip(workers, goals, strict=True)):
        assert all(worker.is_alive() for worker in workers)
        time.sleep(0.02)


@pytest.fixture
def dedicated_postgres():
    require_available(find_postgres_directory(), "PostgreSQL's initdb and postgres")
    cluster = PostgresCluster()
    yield cluster
    cluster.close()


def test_killing_a_server_or_the_database_under_load_loses_nothing(dedicated_postgres, deployment_factory):
    deployment = deployment_factory(dedicated_postgres.url)
    first, second = deployment.start_server(), deployment.start_server()
    workers = [LoadWorker(deployment.open_ledger(url=server.url)) for server in (first, second) * 2]
    wait_for_payments(workers)
    second.kill()
    deployment.start_server(port=second.port)
    wait_for_payments(workers)

    dedicated_postgres.crash()
    for answer in (
        deployment.http.get(f"{first.url}/health"),
        deployment.post("/v1/before", deployment.owner_token, {"tool": "x"}),
    ):
        assert answer.status_code == 503 and PASSWORD not in answer.text
    dedicated_postgres.start()
    wait_for_payments(workers)
    assert deployment.http.get(f"{first.url}/health").json()["status"] == "ok"

    for worker in workers:
        worker.is_running = False
        worker.join()
        worker.ledger.close()
        assert [record["tx_hash"] for record in list_payments(worker.ledger.context)] == worker.hashes
    tools = [row["tool"] for row in iterate_activity(deployment.owner, ActivityQuery()) if row["tool"] != "send_usdc"]
    assert sorted(tools) == sorted(tool for worker in workers for tool in worker.lookups)
    assert list_running_calls(deployment.owner) == []
    deployment.run_cli("verify")
    assert not any(PASSWORD in server.log.read_text() for server in deployment.servers)
