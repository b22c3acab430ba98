"""The server's cache on PostgreSQL gives the decisions of a plain SQLite ledger, in a few round trips."""

import random
from contextlib import closing, suppress
from functools import partial

import pytest

from owl_ledger import Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger import review
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import set_budget, set_frozen
from owl_ledger.ledger.tokens import authenticate_token, create_token, revoke_token
from owl_ledger.model.errors import LedgerError, UnavailableError
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from owl_ledger.store import postgres as postgres_driver
from owl_ledger.store.write_cache import database as cache_module
from owl_ledger.store.write_cache.analysis import Dependency, analyze_statement
from tests.support.builders import list_payments, make_success_result, make_transfer_call, record_payment
from tests.support.cli import invoke_cli
from tests.support.committer import BatchRunner
from tests.support.tampering import START_TIME


@pytest.fixture
def servers(postgres, monkeypatch):
    monkeypatch.setattr(cache_module, "_MAX_AGE_SECONDS", 600)
    monkeypatch.setattr(cache_module, "_CONTENTION_SECONDS", 0)
    monkeypatch.setenv("OWL_DATABASE_URL", postgres.create_schema())
    with closing(BatchRunner()) as first, closing(BatchRunner()) as second:
        yield first, second


def check_call(call, client):
    decision = client.before(call)
    return decision.verdict, decision.reason.partition(" ")[0]


def report_result(call, result, client):
    return [(item["status"], item["amount"], item["context"]["user_request"]) for item in client.after(call, result)]


def preview_call(call, client):
    return client.preview_call(*client.analyze_call(call)).verdict


def generate_job(generator, started_calls):
    session, draw = f"s{generator.randrange(4)}", generator.random()
    if draw < 0.08:
        return partial(LedgerClient.prompt, session=session, text=f"request {generator.random()}")
    if draw < 0.5 and started_calls:
        results = [make_success_result(f"0x{generator.randrange(16, 99):064x}")] * 4
        results += [Result("Error: insufficient funds", True), Result("timeout", True), Result("", ran=False)]
        call = started_calls.pop(generator.randrange(len(started_calls)))
        return partial(report_result, call, generator.choice(results))
    call = make_transfer_call(
        generator.choice(("1", "2", "9")),
        f"0xcafe{generator.randrange(12):036x}",
        session,
        call_id=generator.choice(("", f"call{generator.random()}")),
        is_proxied=generator.random() < 0.1,
        can_ask=generator.random() < 0.2,
    )
    if draw > 0.95:
        return partial(preview_call, call)
    started_calls += [call] * generator.choice((0, 1, 1, 1, 1, 1, 2))
    return partial(check_call, call)


def change_policy(draw, context):
    if draw < 0.3:
        set_frozen(context, draw < 0.05)
    elif draw < 0.6:
        period = "session" if draw < 0.45 else "day"
        set_budget(context, Budget(parse_money(f"{int(draw * 600) - 160} USDC"), period))
    else:
        for (refusal_id,) in context.db.fetch_all("SELECT id FROM refusals ORDER BY seq DESC LIMIT 1"):
            with suppress(LedgerError):
                (review.approve_call if draw < 0.8 else review.reject_call)(context, refusal_id)


@pytest.mark.parametrize(("seed", "row_limit"), [(0, 4000), (1, 4000), (2, 4000), (3, 3)])
def test_decisions_equal_those_of_an_uncached_ledger(servers, seed, row_limit, tmp_path, monkeypatch):
    generator, started_calls, now, verdicts = random.Random(seed), [], START_TIME, set()
    monkeypatch.setattr(cache_module, "_MAX_LOADED_ROWS", row_limit)
    monkeypatch.setattr("owl_ledger.store.write_cache.reservation_sync.MAX_RESERVATIONS", row_limit)
    monkeypatch.setattr(cache_module, "_CONTENTION_SECONDS", 600 if seed == 2 else 0)
    monkeypatch.setattr(cache_module, "_MAX_KEY_HINTS", 20 if seed % 2 else 10_000)
    monkeypatch.setattr(LedgerContext, "get_unix_time", lambda _: now)
    direct = LedgerClient()
    with monkeypatch.context() as patch:
        patch.delenv("OWL_DATABASE_URL")
        reference = LedgerClient(tmp_path / "reference")
    with direct, reference:
        for _ in range(50):
            now += generator.choice((1, 1, 1, 1, 1, 1, 30, 400))
            if generator.random() < 0.25:
                draw = generator.random()
                change_policy(draw, direct.context), change_policy(draw, reference.context)
            jobs = [generate_job(generator, started_calls) for _ in range(generator.randint(1, 8))]
            writer = generator.choice((*[servers[0]] * 5, servers[1], None))
            outcomes = (
                writer.run_batch(jobs, generator.randrange(len(jobs))) if writer else [job(direct) for job in jobs]
            )
            assert outcomes == [job(reference) for job in jobs]
            verdicts.update(outcome[0] for outcome in outcomes if isinstance(outcome, tuple))
        actual, expected = (
            sorted((item["payee"], item["status"], item["amount"]["value"]) for item in list_payments(client.context))
            for client in (direct, reference)
        )
    assert actual == expected and verdicts >= {"allow", "deny"}
    assert invoke_cli("verify").exit_code == 0


def test_round_trips_do_not_depend_on_batch_size(servers, monkeypatch):
    invoke_cli("budget", "set", "1000", "USDC", "--per", "day")
    monkeypatch.setattr("os.urandom", random.Random(0).randbytes)  # A repeated payment id costs a round trip.
    servers[0].run_batch([record_payment] * 2)
    round_trips, receive_results = [], postgres_driver._PipelineSession.receive_results
    monkeypatch.setattr(
        postgres_driver._PipelineSession, "receive_results", lambda self: round_trips.append(1) or receive_results(self)
    )
    records = servers[0].run_batch([record_payment] * 20)
    assert len(round_trips) == 2
    assert list_payments()[2:] == records


def test_counter_created_without_an_entry_is_updated(servers):
    """A preview stores a budget's counter and appends nothing."""
    invoke_cli("budget", "set", "10", "USDC", "--per", "session")
    first, second = (partial(report_result, make_transfer_call("4"), make_success_result()) for _ in range(2))
    servers[0].run_batch([first])
    servers[1].run_batch([partial(preview_call, make_transfer_call("1"))])
    servers[0].run_batch([second])
    assert servers[1].run_batch([partial(check_call, make_transfer_call("4"))])[0][0] == "deny"


def test_revocation_reaches_a_batch_that_only_reads(servers):
    with LedgerContext() as context:
        secret = create_token(context, "buyer")
        jobs = [lambda client: authenticate_token(client.context, secret)]
        servers[0].run_batch([record_payment] * 2)
        assert servers[0].run_batch(jobs)[0].name == "buyer"
        revoke_token(context, "buyer")
    assert servers[0].run_batch(jobs) == [None]


@pytest.mark.parametrize("split_index", [0, 2])
def test_row_that_postgres_rejects_fails_alone(servers, split_index):
    def append_oversized_key(client):
        with client.context.open_transaction() as transaction:
            state = {f"mark:{random.Random(0).randbytes(9000).hex()}": 1}  # Too large for an index row.
            transaction.append({"entry": "mark", "timestamp": transaction.timestamp, "state": state})

    first, error, last = servers[0].run_batch([record_payment, append_oversized_key, record_payment], split_index)
    assert isinstance(error, LedgerError) and list_payments() in ([first, last], [last, first])
    assert invoke_cli("verify").exit_code == 0


def test_batch_after_a_lost_commit_does_not_rely_on_it(servers, monkeypatch):
    """The connection fails with the first batch's commit in flight, while the second runs on its cached writes."""
    call, start_commit = make_transfer_call(), postgres_driver.PostgresDatabase.start_commit

    def lose_commit(db, on_result):
        monkeypatch.setattr(postgres_driver.PostgresDatabase, "start_commit", start_commit)
        db.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        start_commit(db, on_result)

    servers[0].run_batch([record_payment])
    monkeypatch.setattr(postgres_driver.PostgresDatabase, "start_commit", lose_commit)
    error, decision = servers[0].run_batch([partial(check_call, call)] * 2, 1)
    assert isinstance(error, UnavailableError) and decision == ("allow", "")
    assert invoke_cli("verify").exit_code == 0


@pytest.mark.parametrize("text", ['a"b', "back\\slash\\", "{a,b}", "NULL", " é𝄞\n", "'; --"])
def test_text_is_unchanged_by_array_encoding(servers, text):
    jobs = [partial(record_payment, call=make_transfer_call(session=text, skill=text)) for _ in range(2)]
    assert servers[0].run_batch(jobs) == list_payments()
    assert invoke_cli("verify").exit_code == 0


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT 1 FROM memory WHERE session = ?",
        "SELECT 1 FROM memory WHERE key = ? OR session = ?",
        "SELECT 1 FROM memory WHERE NOT key = ?",
        "SELECT 1 FROM memory WHERE key = ? || 'x'",
        "SELECT 1 FROM memory WHERE (key = ? OR session = ?)",
        "SELECT 1 FROM memory m, payments p WHERE m.key = ?",
        "SELECT 1 FROM memory m LEFT JOIN payments p ON p.seq = m.payment WHERE m.key = ?",
        "SELECT 1 FROM payments p JOIN holds h ON h.seq = p.seq WHERE h.id = ?",
        "SELECT 1 FROM holds h CROSS JOIN entries e WHERE e.seq > h.seq",
        "SELECT 1 FROM holds WHERE id IN (SELECT id FROM payments)",
        "SELECT 1 FROM holds UNION SELECT 1 FROM payments",
        "SELECT 1 FROM holds WHERE id = ? ORDER BY id UNION ALL SELECT 1 FROM payments",
        "SELECT count(*) FROM entries",
        "SELECT count(*) FROM activity WHERE inner_key IS NOT NULL",
        "SELECT * FROM totals",
        "DELETE FROM memory WHERE key = ?",
        "DELETE FROM state",
        "UPDATE state SET key = ? WHERE key = ?",
        "UPDATE holds SET seq = p.seq FROM payments p",
        "INSERT INTO holds SELECT * FROM payments",
        "INSERT INTO memory VALUES (?, ?, ?, ?) ON CONFLICT (key) DO UPDATE SET state = 'paid'",
    ],
)
def test_statement_that_may_depend_on_uncached_rows_runs_in_postgres(sql):
    assert analyze_statement(sql).dependencies is None


def test_each_subquery_has_its_own_dependency():
    sql = """SELECT EXISTS (SELECT 1 FROM memory WHERE state > 'free' AND key IN (?, ?)),
                    (SELECT seq FROM payments p WHERE p.tx_hash = ? OR p.id = 'x' LIMIT 1)"""
    assert analyze_statement(sql).dependencies == (
        Dependency("memory", "equal", "key", (0, 1)),
        Dependency("payments", "equal", "tx_hash", (2,)),
        Dependency("payments", "equal", "id", ("x",)),
    )
