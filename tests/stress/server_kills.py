"""Kill one of two servers on one PostgreSQL in mid-batch, while clients race for the same payments and one budget."""

import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, cycle
from pathlib import Path
from threading import Event

from owl_ledger.ledger.maintenance import flush_spool
from owl_ledger.ledger.policy import set_budget
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from tests.stress import crashing_server
from tests.support.builders import list_payments, make_success_result, make_transfer_call
from tests.support.postgres import PostgresCluster
from tests.support.server import Deployment

CLIENT_PAIRS = 4
PAYMENTS_PER_ROUND = 15
TIMEOUT_SECONDS = 60


def kill_servers(directory, kill_count):
    """Return the number of payments that ran."""
    with (
        closing(PostgresCluster()) as cluster,
        closing(Deployment(Path(directory), cluster.create_schema())) as servers,
    ):
        return _run_rounds(servers, kill_count)


def _run_rounds(deployment, kill_count):
    def start_victim(port):
        return deployment.start_server(
            "--rate", "100000", port=port, program=(sys.executable, crashing_server.__file__)
        )

    survivor, victim = deployment.start_server("--rate", "100000"), start_victim(0)
    token, charges, stopped, generator = deployment.create_token(), [], Event(), random.Random(0)
    clients = [deployment.open_ledger(token, server.url) for server in (survivor, victim) * CLIENT_PAIRS]

    paid_indexes = [[] for _ in range(CLIENT_PAIRS)]

    def run_client(client_index):
        """Clients 2n and 2n+1 try the same calls, through different servers. Every third is an earlier call again."""
        client, replay_generator = clients[client_index], random.Random(client_index)
        for step in count():
            index = step if step % 3 else replay_generator.choice(paid_indexes[client_index // 2] or [step])
            if stopped.is_set():
                return
            call = make_transfer_call("1", to=f"0xcafe{client_index // 2:018x}{index:018x}")
            if client.before(call).verdict == "allow":
                paid_indexes[client_index // 2].append(index)
                result = make_success_result()
                charges.append((call.args["to"], result.value["tx_hash"]))
                client.after(call, result)
            else:
                time.sleep(0.02)

    def wait_for_charges(charge_count):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while len(charges) < charge_count:
            assert time.monotonic() < deadline, f"{len(charges)} of {charge_count} payments ran"
            time.sleep(0.002)

    def set_limit(limit):
        set_budget(deployment.owner, Budget(parse_money(f"{limit} USDC"), "session"))

    def spend_up_to(limit):
        set_limit(limit)
        wait_for_charges(limit)
        time.sleep(0.1)
        assert len(charges) == limit, "the budget was exceeded"

    limit, crash_points = 1, cycle(crashing_server.CRASH_POINTS)
    set_limit(limit)
    with ThreadPoolExecutor(len(clients)) as executor:
        futures = [executor.submit(run_client, index) for index in range(len(clients))]
        try:
            for _ in range(kill_count):
                spend_up_to(limit := limit + generator.randint(1, PAYMENTS_PER_ROUND))  # Fills the cache.
                (deployment.home / crashing_server.CRASH_POINT_FILE).write_text(next(crash_points))
                deadline = time.monotonic() + TIMEOUT_SECONDS
                while victim.process.poll() is None:
                    assert time.monotonic() < deadline, "the server did not reach its crash point"
                    assert len(charges) <= limit, "the budget was exceeded"
                    if len(charges) == limit:
                        set_limit(limit := limit + PAYMENTS_PER_ROUND)
                    time.sleep(0.01)
                assert victim.process.returncode == -signal.SIGKILL
                victim = start_victim(victim.port)
                spend_up_to(limit)
        finally:
            stopped.set()
    for future, client in zip(futures, clients, strict=True):
        future.result()
        while not flush_spool(client.context):
            pass
    assert len(dict(charges)) == len(charges), "a duplicate ran"
    records = list_payments(deployment.owner)
    assert sorted((record["payee"], record["tx_hash"]) for record in records) == sorted(charges)
    deployment.run_cli("verify")
    return len(charges)
