from owl_ledger.ledger import policy
from owl_ledger.ledger.events import AdmissionRequest
from owl_ledger.ledger.queries import list_refusals
from owl_ledger.ledger.review import approve_call
from owl_ledger.ledger.tool_calls import preview_call
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.policy import Limits
from owl_ledger.model.timestamps import HOUR
from tests.support.agent import BOB


def test_observing_records_payments_and_would_be_refusals(agent):
    agent.set_budget("12 USDC")
    policy.set_limits(agent.context, Limits(refused_payees=(BOB,)))
    policy.set_observing(agent.context, True)
    for call in (agent.make_transfer(), agent.make_transfer(), agent.make_transfer(to=BOB)):
        agent.run_call(call)
        agent.advance_clock(1)
    assert [(refusal["state"], refusal["rules"]) for refusal in list_refusals(agent.context)] == [
        ("observed", ["refused_payee", "budget"]),
        ("observed", ["duplicate"]),
    ]
    assert (list_refusals(agent.context, held_only=True), agent.get_totals()["totals"]) == ([], {"USDC": "15"})
    policy.set_observing(agent.context, False)
    assert agent.probe_verdict(agent.make_transfer()) == "deny"
    assert verify_ledger(agent.context).problems == []


def test_freeze_and_self_protection_apply_while_observing(agent):
    policy.set_observing(agent.context, True)
    policy.set_frozen(agent.context, True)
    assert "frozen" in agent.ledger.before(agent.make_transfer()).reason
    assert agent.probe_verdict(agent.make_call("Bash", {"command": "owl unfreeze"})) == "deny"


def test_agent_cannot_turn_enforcement_off(agent):
    assert agent.probe_verdict(agent.make_call("Bash", {"command": "owl observe"})) == "deny"


def test_observed_duplicate_can_get_a_recurring_approval_before_enforcing(agent):
    policy.set_observing(agent.context, True)
    for _ in range(2):
        agent.run_call(agent.make_transfer())
    approve_call(agent.context, list_refusals(agent.context)[0]["id"], HOUR)
    policy.set_observing(agent.context, False)
    agent.run_call(agent.make_transfer())


def test_preview_reserves_nothing_and_consumes_no_approval(agent):
    call, analysis = agent.client.analyze_call(agent.make_transfer())
    request = AdmissionRequest(call, analysis.fingerprint, analysis.intent, None, analysis.keys)
    agent.set_budget("1 USDC")
    decision = preview_call(agent.context, request)
    assert (decision.verdict, agent.get_budget_amounts()) == ("ask", [("0", "0", "1")])
    approve_call(agent.context, decision.id)
    assert preview_call(agent.context, request).verdict == "allow"
    agent.run_call(call)
    assert (preview_call(agent.context, request).verdict, len(list_refusals(agent.context))) == ("deny", 1)
