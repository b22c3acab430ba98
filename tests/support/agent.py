"""A scripted agent on a ledger with a fake clock."""

import itertools
from datetime import UTC, datetime
from decimal import Decimal

from owl_ledger import Call, Ledger, Result
from owl_ledger.client.ledger import get_client
from owl_ledger.ledger.events import CallReport
from owl_ledger.ledger.policy import get_budget_status, set_budget
from owl_ledger.ledger.queries import iterate_payments, sum_payments
from owl_ledger.ledger.tool_calls import record_result
from owl_ledger.model.money import parse_money
from owl_ledger.model.payment import CallAnalysis, Intent, ResultAnalysis
from owl_ledger.model.policy import Budget
from owl_ledger.model.query import PaymentQuery
from owl_ledger.reports.spending import compute_totals
from tests.support.builders import make_address, make_success_result

__all__ = ["make_address"]

ALICE, BOB = "0x" + "a1" * 20, "0x" + "b2" * 20
DECLINED = Result("Error: insufficient funds", is_error=True)
TIMED_OUT = Result("Error: request timed out", is_error=True)
_counter = itertools.count(1)


class FakeClock:
    def __init__(self, start="2026-03-10T12:00:00"):
        self.set_time(start)

    def set_time(self, timestamp):
        self.seconds = datetime.fromisoformat(timestamp).replace(tzinfo=UTC).timestamp()

    def __call__(self):
        return self.seconds


class ScriptedAgent:
    def __init__(self, clock=None):
        self.clock = clock or FakeClock()
        self.ledger = Ledger(clock=self.clock)
        self.client = get_client(self.ledger)
        self.context = self.client.context

    def make_call(self, tool, args, session="s1", **fields):
        return Call(tool, args, session, **{"call_id": f"c{next(_counter)}", **fields})

    def make_transfer(self, amount="5", to=ALICE, session="s1", memo=None, tool="send_usdc", **fields):
        args = {"to": to, "amount": amount} | ({"memo": memo} if memo else {})
        return self.make_call(tool, args, session, **fields)

    def probe_verdict(self, call):
        """Return the verdict for a host that can ask, and release the reservation."""
        call = call._replace(can_ask=True, call_id=f"c{next(_counter)}")
        decision = self.ledger.before(call)
        if decision.verdict != "deny":
            self.ledger.after(call, Result(ran=False))
        return decision.verdict

    def run_call(self, call, result=None):
        """Run a call that must be allowed, and return the records that it added."""
        decision = self.ledger.before(call)
        assert decision.verdict == "allow", decision.reason
        return self.ledger.after(call, result or make_success_result())

    def admit_payment(self, payment, **call_fields):
        """Admit a call that expects `payment`, without detection. Return its verdict, call and analysis."""
        call, analysis = self.client.analyze_call(self.make_call("pay", {"payment": repr(payment)}, **call_fields))
        analysis = CallAnalysis(analysis.args, analysis.fingerprint, Intent("test", (payment,)))
        decision = self.client.before(call, analysis)
        return decision.verdict, decision.host_call or call, analysis

    def report_payments(self, call, analysis, *payments):
        """Record `payments` as the result of `call`, without detection."""
        report = CallReport(call, analysis.fingerprint, analysis.intent, Result(""), ResultAnalysis(payments))
        return record_result(self.context, report)

    def get_budget_amounts(self):
        return [(status["used"], status["held"], status["left"]) for status in get_budget_status(self.context)]

    def advance_clock(self, seconds):
        self.clock.seconds += seconds

    def set_budget(self, limit, per="day", rates=(), assume=None, **fields):
        budget = Budget(parse_money(limit), per, rates=tuple(map(parse_money, rates)), **fields)
        return set_budget(self.context, budget._replace(assume=assume and Decimal(assume)))

    def list_payments(self, **query):
        return list(iterate_payments(self.context, PaymentQuery(**query)))

    def get_totals(self, **query):
        return compute_totals(sum_payments(self.context, PaymentQuery(**query)))
