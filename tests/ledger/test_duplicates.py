import json

import pytest

from owl_ledger import LedgerError, Result
from owl_ledger.ledger.archival import archive_activity
from owl_ledger.ledger.queries import list_refusals
from owl_ledger.ledger.review import approve_call, reject_call, resolve_payment
from owl_ledger.model.money import parse_money
from owl_ledger.model.timestamps import DAY, HOUR, MINUTE
from tests.support.agent import ALICE, BOB, DECLINED, TIMED_OUT
from tests.support.builders import make_success_result

SCRIPT_PAID = Result("Amount: 0.5 USDC\nTransaction confirmed")


def run_until_state(agent, call, state):
    assert agent.ledger.before(call).verdict == "allow"
    results = {
        "paid": make_success_result(),
        "timed out": TIMED_OUT,
        "declined": DECLINED,
        "never ran": Result(ran=False),
    }
    if state in results:
        agent.ledger.after(call, results[state])
    elif state == "in the background":
        agent.ledger.after(call, Result("working", running=True))
    elif state == "expired":
        agent.advance_clock(15 * MINUTE)


@pytest.mark.parametrize(
    ("earlier", "same_session", "other_session", "rewritten_same_session", "rewritten_other_session"),
    [
        ("paid", "deny", "allow", "ask", "allow"),
        ("running", "deny", "ask", "ask", "ask"),
        ("in the background", "deny", "ask", "ask", "ask"),
        ("timed out", "deny", "ask", "ask", "ask"),
        ("expired", "deny", "ask", "ask", "ask"),
        ("declined", "allow", "allow", "allow", "allow"),
        ("never ran", "allow", "allow", "allow", "allow"),
    ],
)
def test_decision_table(agent, earlier, same_session, other_session, rewritten_same_session, rewritten_other_session):
    run_until_state(agent, agent.make_transfer(), earlier)
    assert agent.probe_verdict(agent.make_transfer()) == same_session
    assert agent.probe_verdict(agent.make_transfer(session="s2")) == other_session
    assert agent.probe_verdict(agent.make_transfer(memo="again")) == rewritten_same_session
    assert agent.probe_verdict(agent.make_transfer(memo="again", session="s2")) == rewritten_other_session
    assert agent.probe_verdict(agent.make_transfer(amount="6")) == "allow"
    assert agent.probe_verdict(agent.make_transfer(to=BOB)) == "allow"


def test_duplicate_reason_has_documented_prefix_and_approve_command(agent):
    (record,) = agent.run_call(agent.make_transfer())
    decision = agent.ledger.before(agent.make_call("send_usdc", {"amount": 5.0, "to": ALICE}))
    assert decision.reason.startswith(
        f"Duplicate payment blocked — identical payment to {record['service']['name']} "
        "already executed at 2026-03-10T12:00:00.000Z in this session"
    )
    assert f"`owl approve {decision.id}`" in decision.reason


def test_unknown_outcome_denies_in_session_until_resolved(agent):
    (record,) = agent.run_call(agent.make_transfer(), TIMED_OUT)
    agent.advance_clock(DAY)
    assert agent.probe_verdict(agent.make_transfer(session="s2")) == "allow"
    decision = agent.ledger.before(agent.make_transfer())
    assert (decision.verdict, decision.id) == ("deny", record["id"])
    with pytest.raises(LedgerError, match="owl resolve"):
        approve_call(agent.context, decision.id)
    resolve_payment(agent.context, decision.id, paid=False)
    assert agent.probe_verdict(agent.make_transfer()) == "allow"
    assert agent.get_totals() == {"count": 1, "totals": {}, "unknown_amounts": 0}


def test_resolve_paid_corrects_amount_and_still_denies_duplicate(agent):
    (record,) = agent.run_call(agent.make_transfer(), TIMED_OUT)
    assert agent.get_totals()["unknown"] == {"USDC": "5"}
    resolve_payment(agent.context, record["id"], True, parse_money("4.5 usdc"))
    assert agent.get_totals() == {"count": 1, "totals": {"USDC": "4.5"}, "unknown_amounts": 0}
    assert agent.probe_verdict(agent.make_transfer()) == "deny"
    assert agent.probe_verdict(agent.make_transfer(session="s2")) == "allow"


def test_open_reservation_can_be_resolved(agent):
    agent.ledger.before(agent.make_transfer())
    resolve_payment(agent.context, agent.ledger.before(agent.make_transfer()).id, paid=False)
    assert agent.probe_verdict(agent.make_transfer()) == "allow"


def test_ask_becomes_denial_without_can_ask(agent):
    agent.run_call(agent.make_transfer())
    decision = agent.ledger.before(agent.make_transfer(memo="again"))
    assert decision.verdict == "deny"
    assert f"`owl approve {decision.id}`" in decision.reason
    assert [refusal["id"] for refusal in list_refusals(agent.context, held_only=True)] == [decision.id]


def test_host_ask_reserves_and_is_dequeued_after_result(agent):
    agent.run_call(agent.make_transfer())
    asked = agent.make_transfer(memo="again", can_ask=True)
    assert agent.ledger.before(asked).verdict == "ask"
    assert agent.probe_verdict(asked) == "deny"
    assert len(agent.ledger.after(asked, make_success_result())) == 1
    assert list_refusals(agent.context, held_only=True) == []


def test_approval_is_single_use_and_expires(agent):
    agent.run_call(agent.make_transfer())
    refusal = agent.ledger.before(agent.make_transfer()).id
    approve_call(agent.context, refusal)
    agent.run_call(agent.make_transfer())
    assert agent.probe_verdict(agent.make_transfer()) == "deny"
    approve_call(agent.context, refusal)
    agent.advance_clock(DAY)
    assert agent.probe_verdict(agent.make_transfer()) == "deny"


def test_recurring_approval_enforces_interval_until_rejected(agent):
    agent.run_call(agent.make_transfer())
    refusal = agent.ledger.before(agent.make_transfer()).id
    approve_call(agent.context, refusal, HOUR)
    for _ in range(30):
        agent.run_call(agent.make_transfer())
        agent.advance_clock(HOUR / 2)
        assert agent.probe_verdict(agent.make_transfer()) == "deny"
        agent.advance_clock(HOUR / 2)
    reject_call(agent.context, refusal)
    assert agent.probe_verdict(agent.make_transfer()) == "deny"


def test_rejected_call_is_denied_without_ask(agent):
    agent.run_call(agent.make_transfer())
    reject_call(agent.context, agent.ledger.before(agent.make_transfer(memo="again")).id)
    assert agent.probe_verdict(agent.make_transfer(memo="again")) == "deny"
    assert list_refusals(agent.context, held_only=True) == []


def test_repeated_refusals_share_one_id(agent):
    agent.run_call(agent.make_transfer())
    assert len({agent.ledger.before(agent.make_transfer(memo="again")).id for _ in range(5)}) == 1
    assert [refusal["times"] for refusal in list_refusals(agent.context)] == [5]


def test_repeat_tools_setting_does_not_waive_unknown_outcome(agent, home):
    agent.run_call(agent.make_transfer())
    (home / "config.toml").write_text('repeat_tools = ["send_*"]')
    agent.run_call(agent.make_transfer())
    agent.run_call(agent.make_transfer(), TIMED_OUT)
    assert agent.probe_verdict(agent.make_transfer()) == "deny"


def test_script_that_paid_is_guarded_until_dismissed(agent):
    def script(session):
        return agent.make_call("Bash", {"command": "python3 nightly.py"}, session)

    (record,) = agent.run_call(script("s1"), SCRIPT_PAID)
    assert record["status"] == "unverified"
    assert agent.probe_verdict(script("s1")) == "deny"
    running = script("s2")
    assert agent.ledger.before(running).verdict == "allow"
    assert agent.probe_verdict(script("s2")) == "deny"
    agent.ledger.after(running, Result(ran=False))
    reject_call(agent.context, record["id"])
    agent.ledger.before(script("s1"))
    assert agent.probe_verdict(script("s1")) == "allow"


def test_timeout_of_known_paying_script_is_unknown(agent):
    agent.run_call(agent.make_call("Bash", {"command": "python3 nightly.py"}), SCRIPT_PAID)
    (record,) = agent.run_call(agent.make_call("Bash", {"command": "python3 nightly.py"}, "s2"), TIMED_OUT)
    assert (record["status"], record["amount"]["value"]) == ("unknown", None)
    assert record["budget_hold"] == {"value": "0.5", "currency": "USDC"}


@pytest.mark.parametrize("result", [Result("ab" * 32), None], ids=["paid", "no result"])
def test_batch_legs_are_indexed_in_constant_size_records(agent, result):
    payees = [f"bc1q{number:038d}" for number in range(300)]
    batch = agent.make_call("Bash", {"command": f"bitcoin-cli sendmany '' '{json.dumps(dict.fromkeys(payees, 0.01))}'"})
    agent.ledger.before(batch)
    if result:
        agent.ledger.after(batch, result)
    agent.advance_clock(15 * MINUTE)
    one = agent.make_call("Bash", {"command": f"bitcoin-cli sendtoaddress {payees[200]} 0.01"})
    assert (agent.probe_verdict(batch), agent.probe_verdict(one)) == ("deny", "ask")
    records = agent.list_payments()
    assert (len(records), max(len(json.dumps(record)) for record in records) < 2000) == (300, True)


def test_second_admission_with_same_call_id_is_duplicate(agent):
    call = agent.make_transfer()
    assert agent.ledger.before(call).verdict == "allow"
    assert agent.ledger.before(call).verdict == "deny"
    agent.ledger.after(call, Result(ran=False))  # Of the denied one: the first still runs.
    assert agent.probe_verdict(call) == "deny"
    assert len(agent.ledger.after(call, make_success_result())) == 1


@pytest.mark.parametrize("call_id", ["c1", ""])
@pytest.mark.parametrize("intervening_event", ["nothing", "15 minutes", "archival"])
@pytest.mark.parametrize("as_result", [False, True])
def test_result_of_denied_duplicate_does_not_release_original(agent, call_id, intervening_event, as_result):
    call = agent.make_transfer(call_id=call_id)
    agent.ledger.before(call)
    agent.advance_clock(15 * MINUTE * (intervening_event == "15 minutes"))
    reason = agent.ledger.before(call).reason
    if intervening_event == "archival":
        archive_activity(agent.context)
    agent.ledger.after(call, Result(f"Tool call blocked: {reason}", is_error=True) if as_result else Result(ran=False))
    assert agent.probe_verdict(call) == "deny"


def test_cancelled_call_is_released_only_by_its_call_id(agent):
    call = agent.make_transfer()
    agent.ledger.before(call)
    agent.ledger.before(agent.make_transfer())
    agent.ledger.after(call._replace(call_id=""), Result(ran=False))
    assert agent.probe_verdict(call) == "deny"
    agent.ledger.after(call, Result(ran=False))
    assert agent.probe_verdict(call) == "allow"


def test_duplicate_approval_is_scoped_to_session(agent):
    for session in ("s1", "s2"):
        agent.run_call(agent.make_transfer(session=session))
    first = agent.ledger.before(agent.make_transfer()).id
    approve_call(agent.context, first)
    assert agent.probe_verdict(agent.make_transfer(session="s2")) == "deny"
    agent.run_call(agent.make_transfer())


def test_similar_transfer_matches_missing_but_not_different_currency(agent):
    def transfer(**token):
        return agent.make_call("wallet_transfer", {"to": ALICE, "amount": "5", **token})

    agent.run_call(transfer(token="USDC"))
    assert (agent.probe_verdict(transfer()), agent.probe_verdict(transfer(token="ETH"))) == ("ask", "allow")


def test_approval_releases_reservation_of_host_ask(agent):
    agent.set_budget("1 USDC")
    approve_call(agent.context, agent.ledger.before(agent.make_transfer(can_ask=True)).id)
    agent.run_call(agent.make_transfer())


def test_retry_with_same_call_id_after_decline_is_recorded(agent):
    call = agent.make_transfer()
    agent.run_call(call, DECLINED)
    assert len(agent.run_call(call, Result({"status": "success"}))) == 1
    assert agent.get_totals()["totals"] == {"USDC": "5"}


def test_call_id_is_scoped_to_session(agent):
    agent.ledger.before(agent.make_transfer(call_id="1"))
    agent.ledger.after(agent.make_transfer(call_id="1", session="s2"), Result(ran=False))
    assert agent.probe_verdict(agent.make_transfer()) == "deny"


def test_owner_commands_are_denied_and_logged(agent):
    decision = agent.ledger.before(agent.make_call("Bash", {"command": "cd . && owl unfreeze"}))
    assert (decision.verdict, "only the owner" in decision.reason) == ("deny", True)
    with pytest.raises(LedgerError, match="can't lift"):
        approve_call(agent.context, decision.id)
    assert agent.probe_verdict(agent.make_call("Bash", {"command": "echo owl unfreeze"})) == "allow"
