"""The owner's decision is bound to what the owner saw."""

import math
import random

import pytest

from owl_ledger import LedgerError, Result
from owl_ledger.ledger import policy
from owl_ledger.ledger.approvals import build_recurring_approval_state, list_recurring_approvals
from owl_ledger.ledger.queries import list_refusals
from owl_ledger.ledger.review import approve_call, reject_call, resolve_payment
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Limits
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE
from tests.support.agent import TIMED_OUT

PRICE = Result('{"price": 187.2}')


def make_request(agent, flags="", query=""):
    return agent.make_call("Bash", {"command": f"npx awal x402 pay 'https://data.example.com/price{query}' {flags}"})


def test_rejection_holds_for_24_hours_in_every_session_whatever_the_budget(agent):
    agent.set_budget("1 USDC")
    reject_call(agent.context, agent.ledger.before(agent.make_transfer()).id)
    agent.set_budget("100 USDC")
    agent.advance_clock(DAY - 1)
    calls = (agent.make_transfer(session="s2"), agent.make_transfer(session="s2", memo="again"))
    assert [agent.probe_verdict(call) for call in calls] == ["deny", "ask"]
    agent.advance_clock(1)
    assert [agent.probe_verdict(call) for call in calls] == ["allow", "allow"]


def test_approval_replaces_a_rejection(agent):
    agent.set_budget("1 USDC")
    refusal_id = agent.ledger.before(agent.make_transfer()).id
    reject_call(agent.context, refusal_id)
    approve_call(agent.context, refusal_id)
    agent.run_call(agent.make_transfer(session="s2"))


@pytest.mark.parametrize("is_finished", [True, False])
def test_approval_of_a_call_that_has_since_run_is_refused(agent, is_finished):
    agent.set_budget("1 USDC")
    refusal_id = agent.ledger.before(agent.make_transfer()).id
    agent.set_budget("5 USDC")
    retry = agent.make_transfer(session="s2")
    agent.run_call(retry) if is_finished else agent.ledger.before(retry)
    with pytest.raises(LedgerError, match="has run since"):
        approve_call(agent.context, refusal_id)


def test_approval_is_consumed_by_a_call_that_no_longer_needs_it(agent):
    agent.set_budget("1 USDC")
    approve_call(agent.context, agent.ledger.before(agent.make_transfer()).id)
    agent.set_budget("5 USDC")
    agent.run_call(agent.make_transfer())
    assert agent.probe_verdict(agent.make_transfer(session="s2")) == "ask"


def test_retry_with_a_higher_cap_does_not_change_what_an_id_approves(agent):
    agent.set_budget("1 USDC")
    shown_id = agent.ledger.before(make_request(agent, "--max-amount 2000000")).id
    agent.ledger.before(make_request(agent, "--max-amount 95000000"))
    approve_call(agent.context, shown_id)
    assert agent.probe_verdict(make_request(agent, "--max-amount 95000000")) == "ask"


def test_approval_of_a_capped_call_does_not_cover_an_uncapped_call(agent):
    policy.set_limits(agent.context, Limits(ask_above=(parse_money("1 USDC"),)))
    approve_call(agent.context, agent.ledger.before(make_request(agent, "--max-amount 2000000")).id)
    assert agent.probe_verdict(make_request(agent)) == "ask"


def test_decision_on_a_changed_row_is_refused(agent):
    agent.set_budget("1 USDC")
    agent.ledger.before(agent.make_transfer())
    (shown,) = list_refusals(agent.context)
    agent.ledger.before(agent.make_transfer())
    reject_call(agent.context, shown["id"], shown["version"])
    with pytest.raises(LedgerError, match="now rejected"):
        approve_call(agent.context, shown["id"], version=shown["version"])
    (record,) = agent.run_call(agent.make_transfer("1"), TIMED_OUT)
    resolve_payment(agent.context, record["id"], True, amendment_count=0)
    with pytest.raises(LedgerError, match="now confirmed"):
        resolve_payment(agent.context, record["id"], False, amendment_count=0)


@pytest.mark.parametrize("seed", range(3))
def test_recurring_approval_tolerates_jitter(agent, seed):
    rng, start_time = random.Random(seed), agent.clock()
    agent.run_call(agent.make_transfer())
    approve_call(agent.context, agent.ledger.before(agent.make_transfer()).id, MINUTE)
    for index in range(1, 40):
        agent.clock.seconds = start_time + index * MINUTE + rng.uniform(-9, 9)
        agent.run_call(agent.make_transfer())


def test_jitter_does_not_raise_the_approved_rate(agent):
    agent.run_call(agent.make_transfer())
    approve_call(agent.context, agent.ledger.before(agent.make_transfer()).id, MINUTE)
    for _ in range(120):
        call = agent.make_transfer()
        if agent.ledger.before(call).verdict == "allow":
            agent.ledger.after(call, Result({"status": "success"}))
        agent.advance_clock(5)
    assert len(agent.list_payments()) == 1 + 11


def test_recurring_approval_can_cover_every_query_of_a_url(agent):
    agent.run_call(make_request(agent, query="?symbol=A"), PRICE)
    refusal_id = agent.ledger.before(make_request(agent, query="?symbol=A")).id
    approve_call(agent.context, refusal_id, MINUTE, any_query=True)
    for _ in range(3):
        for symbol in "AB":
            agent.run_call(make_request(agent, query=f"?symbol={symbol}"), PRICE)
        assert agent.probe_verdict(make_request(agent, query="?symbol=B")) == "deny"
        agent.advance_clock(MINUTE)
    reject_call(agent.context, refusal_id)
    assert agent.probe_verdict(make_request(agent, query="?symbol=B")) == "deny"


def test_recurring_approvals_can_be_listed_removed_and_restored(agent):
    def replace_approvals(items):
        with agent.context.open_transaction() as transaction:
            state = build_recurring_approval_state(transaction.db, items)
            policy.log_owner_action(transaction, "policy", state)
        return state

    agent.run_call(agent.make_transfer())
    approve_call(agent.context, agent.ledger.before(agent.make_transfer()).id, HOUR)
    items = list_recurring_approvals(agent.context.db)
    assert replace_approvals(items) == {}
    replace_approvals([])
    assert agent.probe_verdict(agent.make_transfer()) == "deny"
    replace_approvals(items)
    assert (agent.probe_verdict(agent.make_transfer()), list_recurring_approvals(agent.context.db)) == ("allow", items)


@pytest.mark.sqlite_only
@pytest.mark.parametrize("seed", range(6))
def test_every_allowed_call_is_consistent_with_the_decisions_made(agent, seed):
    """Above the threshold a call needs an unused approval of at least its cap, and no rejection may be in force."""
    rng, shown_caps, approved_caps, rejected_until, threshold = random.Random(seed), {}, [], 0, 0
    policy.set_limits(agent.context, Limits(ask_above=(parse_money("0 USDC"),)))
    for index in range(150):
        action = rng.choices(["call", "approve", "reject", "threshold", "wait"], [10, 5, 1, 1, 3])[0]
        if action == "call":
            cap = rng.choice([1, 2, 3, math.inf])
            call = make_request(agent, f"--max-amount {cap}000000" * (cap != math.inf))._replace(session=f"s{index}")
            decision = agent.ledger.before(call)
            if decision.verdict == "allow":
                assert agent.clock() >= rejected_until
                if cap > threshold:
                    assert approved_caps and max(approved_caps) >= cap
                    approved_caps.remove(min(value for value in approved_caps if value >= cap))
                agent.ledger.after(call, Result(ran=False))
            elif "owl approve" in decision.reason:
                assert agent.clock() >= rejected_until
                shown_caps[decision.id] = cap
        elif action == "approve" and shown_caps:
            refusal_id = rng.choice(list(shown_caps))
            approve_call(agent.context, refusal_id)
            approved_caps.append(shown_caps[refusal_id])
            rejected_until = 0
        elif action == "reject" and shown_caps:
            reject_call(agent.context, rng.choice(list(shown_caps)))
            approved_caps, rejected_until = [], agent.clock() + DAY
        elif action == "threshold":
            threshold = rng.choice([0, 2])
            policy.set_limits(agent.context, Limits(ask_above=(parse_money(f"{threshold} USDC"),)))
        elif action == "wait":
            agent.advance_clock(rng.choice([1, 10 * HOUR]))
