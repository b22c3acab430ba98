"""Kill a reader in the middle of its catch-up: of the deferred activity rows, or of the search index."""

import multiprocessing
import os
import random
import signal
from pathlib import Path
from unittest import mock

import apsw

from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import set_budget
from owl_ledger.ledger.queries import get_activity_stats
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from owl_ledger.store import search_index
from tests.support.builders import list_payments, make_transfer_call, record_payment
from tests.support.tampering import verify_home

PAYMENTS_PER_KILL = 3


def count_searches(context):
    return get_activity_stats(context)["by_tool"]["search"]


def find_indexed_payments(context):
    with mock.patch.object(search_index, "MIN_PAYMENT_COUNT", 0):
        return search_index.find_search_candidates(context.home, context.db, "send_usdc")


def read_until_killed(home, read, write_count):
    """Die before the statement that follows the `write_count`th write, or at the latest just after the commit."""
    writes = []

    def trace_statement(cursor, sql, bindings):
        is_catching_up = cursor.connection.in_transaction and sql.split()[0] in ("INSERT", "DELETE", "COMMIT")
        if len(writes) >= write_count or (writes and writes[-1] == "COMMIT"):
            os.kill(os.getpid(), signal.SIGKILL)
        if is_catching_up:
            writes.append(sql.split()[0])
        return True

    apsw.connection_hooks.append(lambda connection: setattr(connection, "exec_trace", trace_statement))
    read(LedgerContext(home))
    if writes:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_readers(directory, kill_count, seed=0):
    """Return the number of payments that ran."""
    home, generator = Path(directory, "readers"), random.Random(seed)
    process_context = multiprocessing.get_context("forkserver")
    records, search_count, idle_count = [], 0, 0
    with LedgerClient(home) as ledger:
        for round_index in range(kill_count):
            set_budget(ledger.context, Budget(parse_money(f"{len(records) + PAYMENTS_PER_KILL} USDC"), "session"))
            calls = [make_transfer_call("1") for _ in range(PAYMENTS_PER_KILL)]
            records += [record_payment(ledger, call) for call in calls]
            for _ in range(3):  # Without an id, the rows of these calls are deferred.
                search_count += 1
                ledger.after(Call("search", {"number": search_count}, "s1"), Result("text"))
            read = (count_searches, find_indexed_payments)[round_index % 2]
            reader = process_context.Process(target=read_until_killed, args=(home, read, generator.randint(1, 8)))
            reader.start()
            reader.join()
            assert reader.exitcode in (0, -signal.SIGKILL)
            idle_count += reader.exitcode == 0  # A writer projects every 256th entry's batch itself.
            assert verify_home(home).problems == []
            assert count_searches(ledger.context) == search_count, "a call was lost or counted twice"
            assert len(find_indexed_payments(ledger.context)) == len(records), "a payment is missing from the index"
            assert "Duplicate" in ledger.before(calls[-1]).reason
            assert "budget" in ledger.before(make_transfer_call("1")).reason
        assert list_payments(ledger.context) == records
    assert idle_count <= kill_count // 10, f"{idle_count} readers had nothing to catch up on"
    return len(records)
