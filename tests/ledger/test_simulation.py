"""Concurrent agents, two servers, lost results and crashes, checked against an independent reference model."""

import random
from collections import Counter
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.guard.duplicates import _DECISION_TABLE
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.queries import get_activity_stats
from owl_ledger.ledger.review import resolve_payment
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.store.postgres import _WAIT_FOR_DISK
from tests.support.agent import DECLINED, TIMED_OUT, FakeClock, ScriptedAgent
from tests.support.builders import make_success_result
from tests.support.committer import BatchRunner

ZONE = ZoneInfo("America/New_York")
LIMIT = Decimal(40)
PAYEES = [f"0x{digit * 40}" for digit in "abc"]


class Crash(BaseException):
    """Simulates a killed process: the package catches only Exception."""


class SimulatedCall:
    """A call that was allowed, or that may have been reserved before its process died."""

    def __init__(self, call, start_time):
        self.call, self.start_time = call, start_time
        self.amount = Decimal(call.args["amount"])
        self.state = "running"  # Then paid, unknown or free, as the ledger was told.
        self.result = None  # The actual result, once the call has run.
        self.has_paid = False


class Simulation:
    def __init__(self, seed, home):
        self.rng = random.Random(seed)
        self.agent = ScriptedAgent(FakeClock("2026-03-07T20:00:00"))  # Daylight saving time starts that night.
        self.agent.set_budget(f"{LIMIT} USDC")
        (home / "config.toml").write_text(f'timezone = "{ZONE.key}"')
        self.ledgers = [LedgerClient(clock=self.agent.clock) for _ in range(3)]
        self.servers = [BatchRunner(self.agent.clock) for _ in range(2)]
        self.crashed_batch_count = 0
        self.calls = []
        self.steps = []
        self.search_count = 0

    def get_local_date(self, seconds):
        return datetime.fromtimestamp(seconds, ZONE).date()

    def predict_verdict(self, call):
        now, rules = self.agent.clock(), set()
        active_calls = [attempt for attempt in self.calls if attempt.state != "free"]
        for attempt in active_calls:
            state = "unknown" if attempt.state == "running" and now - attempt.start_time >= 900 else attempt.state
            is_same_session = attempt.call.session == call.session
            if attempt.call.args == call.args:
                if is_same_session:
                    rules.add("deny")
                elif state == "running" or (state == "unknown" and now - attempt.start_time < 86400):
                    rules.add("ask")
            elif attempt.call.args | {"memo": ""} == call.args | {"memo": ""} and (is_same_session or state != "paid"):
                rules.add("ask")
        used = sum(
            attempt.amount
            for attempt in active_calls
            if self.get_local_date(attempt.start_time) == self.get_local_date(now)
        )
        return "deny" if rules or used + Decimal(call.args["amount"]) > LIMIT else "allow"

    def run_with_crashes(self, action):
        """Run one step in a process or in a server's batch. Return (answered, committed, response)."""
        return self.run_in_batch(action) if self.rng.random() < 0.5 else self.run_in_process(action, 45)

    def run_in_process(self, action, max_statements):
        index = self.rng.randrange(len(self.ledgers))
        ledger = self.ledgers[index]
        if self.rng.random() > 0.25:
            return True, True, action(ledger)
        run_maintenance(ledger.context)
        self.ledgers[index] = LedgerClient(clock=self.agent.clock)
        return self.run_until_crash(ledger, ledger.context.db, lambda: action(ledger), max_statements)

    def run_in_batch(self, action):
        """Put `action` between two other requests. A server keeps its cache until it crashes."""
        index = self.rng.choice((0, 0, 0, 1))
        server = self.servers[index]

        def log_call(ledger):
            return ledger.after(Call("note", {"step": len(self.steps)}, "s1"), Result("ok"))

        def run_batch():
            first, response, last = server.run_batch([log_call, action, log_call])
            assert first == last == [] and not isinstance(response, Exception), response
            return response

        if self.rng.random() > 0.25:
            return True, True, run_batch()
        server.run_batch([log_call] * 2)
        self.servers[index] = BatchRunner(self.agent.clock)
        db = server.client.context.db
        outcome = self.run_until_crash(server.client, getattr(db, "_remote", db), run_batch, 45 if db.is_local else 20)
        self.crashed_batch_count += not outcome[0]
        return outcome

    def run_until_crash(self, ledger, db, function, max_statements):
        """Crash at a random statement of `db`, if `function` gets that far, and close `ledger` in either case."""
        remaining_statements, committed = [self.rng.randrange(max_statements)], []
        names = [
            name for name in ("fetch_all", "execute", "execute_many", "commit", "start_commit") if hasattr(db, name)
        ]
        for name in names:
            completed = committed if name.endswith("commit") else []
            setattr(db, name, self.inject_crash(getattr(db, name), remaining_statements, completed))
        try:
            return True, True, function()
        except Crash:
            return False, bool(committed), None
        finally:
            for name in names:
                delattr(db, name)
            ledger.context.store.unsynced_mirror_length = 0
            db.rollback()
            ledger.close(sign=False)

    @staticmethod
    def inject_crash(method, remaining_statements, completed):
        def call_method(*args):
            if args[:1] in (("COMMIT",), (_WAIT_FOR_DISK,)):  # Each is part of a driver's `commit`.
                return method(*args)
            if remaining_statements[0] <= 0:
                raise Crash
            remaining_statements[0] -= 1
            response = method(*args)
            completed.append(True)
            if remaining_statements[0] <= 0:
                raise Crash
            return response

        return call_method

    def start_call(self):
        choose = self.rng.choice
        args = {"to": choose(PAYEES), "amount": choose(["1", "2.5", "7"]), "memo": choose(["rent", "rent", "fee"])}
        call = Call("send_usdc", args, choose(["s1", "s2", "s3"]), f"c{len(self.steps)}")
        expected = self.predict_verdict(call)

        def admit_call(ledger):
            ledger.context.request_id = call.call_id
            try:
                return ledger.before(call)
            finally:
                ledger.context.request_id = ""

        answered, committed, decision = self.run_with_crashes(admit_call)
        if not answered and self.rng.random() < 0.5:  # A hook repeats the request of a worker that crashed.
            answered, committed, decision = True, True, admit_call(self.rng.choice(self.ledgers))
        if answered:
            assert decision.verdict == expected, (decision.reason, self.steps)
        if expected == "allow" and committed:
            attempt = SimulatedCall(call, self.agent.clock())
            self.calls.append(attempt)
            if answered:
                attempt.result, attempt.has_paid = choose(
                    [
                        (make_success_result(), True),
                        (make_success_result(), True),
                        (TIMED_OUT, True),
                        (TIMED_OUT, False),
                        (DECLINED, False),
                    ]
                )
            else:
                attempt.result = Result(ran=False)

    def deliver_result(self):
        """Deliver a result, for the first time or again. Some never arrive."""
        candidates = [attempt for attempt in self.calls if attempt.result][-6:]
        if not candidates:
            return
        attempt = self.rng.choice(candidates)
        _, committed, _ = self.run_with_crashes(lambda ledger: ledger.after(attempt.call, attempt.result))
        if committed and attempt.state == "running":
            attempt.state = "unknown" if attempt.result is TIMED_OUT else "paid" if attempt.has_paid else "free"

    def read_activity(self):
        """Log a call whose rows are deferred, then run a reader that may crash while it catches up."""
        self.agent.ledger.after(Call("search", {"step": len(self.steps)}, "s1"), Result("ok"))
        self.search_count += 1
        answered, _, stats = self.run_in_process(lambda ledger: get_activity_stats(ledger.context), 8)
        assert not answered or stats["by_tool"]["search"] == self.search_count

    def resolve_unknown(self):
        """Resolve some unknown payments with their actual outcome."""
        run_maintenance(self.agent.context)
        unknown = {
            (record["context"]["session_key"], record["context"]["tool_args_summary"]): record["id"]
            for record in self.agent.list_payments(status="unknown")
        }
        for attempt in self.calls:
            summary = '{{"to":"{to}","amount":"{amount}","memo":"{memo}"}}'.format(**attempt.call.args)
            record_id = attempt.state in ("running", "unknown") and unknown.get((attempt.call.session, summary))
            if record_id and self.rng.random() < 0.6:
                resolve_payment(self.agent.context, record_id, attempt.has_paid)
                attempt.state = "paid" if attempt.has_paid else "free"

    def run_steps(self, steps):
        def advance_clock():
            self.agent.advance_clock(self.rng.choice([1, 60, 899, 900, 3 * 3600, 9 * 3600]))

        try:
            for step in self.rng.choices(
                [self.start_call, self.deliver_result, advance_clock, self.resolve_unknown, self.read_activity],
                [10, 9, 3, 1, 3],
                k=steps,
            ):
                self.steps.append(step.__name__)
                step()
            self.check_invariants()
        finally:
            for ledger in (*self.ledgers, *self.servers, self.agent.ledger):
                ledger.close()

    def check_invariants(self):
        paid_calls = [attempt for attempt in self.calls if attempt.has_paid]
        payment_counts = Counter(
            (attempt.call.session, attempt.call.args["to"], attempt.amount) for attempt in paid_calls
        )
        assert set(payment_counts.values()) == {1} and self.crashed_batch_count
        for day in {self.get_local_date(attempt.start_time) for attempt in paid_calls}:
            assert (
                sum(attempt.amount for attempt in paid_calls if self.get_local_date(attempt.start_time) == day) <= LIMIT
            )
        self.agent.advance_clock(900)
        run_maintenance(self.agent.context)
        totals = self.agent.get_totals()
        for name, states in (("totals", {"paid"}), ("unknown", {"unknown", "running"})):
            expected = sum(attempt.amount for attempt in self.calls if attempt.state in states)
            assert Decimal(totals.get(name, {}).get("USDC", 0)) == expected
        assert verify_ledger(self.agent.context).problems == []


@pytest.mark.parametrize("seed", range(4))
def test_ledger_matches_reference_model(seed, home, monkeypatch):
    monkeypatch.setattr("owl_ledger.store.write_cache.database._CONTENTION_SECONDS", seed % 2 * 600)
    Simulation(seed, home).run_steps(250)


@pytest.mark.sqlite_only
def test_simulation_detects_release_on_timeout(home, monkeypatch):
    monkeypatch.setitem(_DECISION_TABLE, ("exact", "unknown"), (None, None))
    with pytest.raises(AssertionError, match="deny"):
        Simulation(0, home).run_steps(1000)
