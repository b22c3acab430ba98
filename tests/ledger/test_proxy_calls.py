"""A payment that both a hook and the `owl run` proxy see is one record and one budget charge."""

from decimal import Decimal

import pytest

from owl_ledger import ExpectedPayment, Result
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.review import approve_call
from owl_ledger.ledger.verification import verify_ledger
from owl_ledger.model.payment import Payment
from owl_ledger.model.timestamps import MINUTE
from tests.support.agent import ALICE, BOB, TIMED_OUT
from tests.support.builders import make_success_result, make_tx_hash

TRANSFER = Payment(amount=Decimal(5), currency="USDC", payee=ALICE, service=ALICE)


def send_request(agent, payment=TRANSFER, status="confirmed", tx_hash=None):
    verdict, call, analysis = agent.admit_payment(payment, session="proxy", proxy_run="r1", is_http=True)
    if verdict == "allow":
        agent.report_payments(call, analysis, payment._replace(status=status, tx_hash=tx_hash or make_tx_hash()))
    return verdict


@pytest.mark.parametrize("proxy_run", ["r1", "*"])
def test_silent_script_pays_once_with_the_context_of_its_host_call(agent, proxy_run):
    agent.ledger.prompt("s1", "pay the invoice")
    verdicts = []
    for _ in range(2):
        call = agent.make_call("Bash", {"command": "python3 job.py"}, skill="billing", proxy_run=proxy_run)
        assert agent.ledger.before(call).verdict == "allow"
        verdicts.append(send_request(agent))
        agent.ledger.after(call, Result(""))
    (record,) = agent.list_payments()
    assert verdicts == ["allow", "deny"]
    assert [record["context"][key] for key in ("session_key", "user_request", "skill")] == [
        "s1",
        "pay the invoice",
        "billing",
    ]


@pytest.mark.parametrize("host_result", ["same hash", "no hash", "timeout", "none"])
def test_payment_that_the_hook_expects_is_charged_once(agent, host_result):
    agent.set_budget("5 USDC")
    call, tx_hash = agent.make_transfer(proxy_run="r1"), make_tx_hash()
    agent.ledger.before(call)
    assert send_request(agent, tx_hash=tx_hash) == "allow"
    results = {
        "same hash": make_success_result(tx_hash),
        "no hash": Result({"status": "success"}),
        "timeout": TIMED_OUT,
    }
    if host_result in results:
        agent.ledger.after(call, results[host_result])
    agent.advance_clock(15 * MINUTE)
    run_maintenance(agent.context)
    assert [record["status"] for record in agent.list_payments()] == ["confirmed"]
    assert (agent.get_budget_amounts(), agent.probe_verdict(call)) == ([("5", "0", "0")], "deny")
    assert verify_ledger(agent.context).problems == []


def test_receipt_that_the_proxy_did_not_see_is_a_second_record(agent):
    call = agent.make_transfer(proxy_run="r1")
    agent.ledger.before(call)
    send_request(agent)
    assert len(agent.ledger.after(call, make_success_result())) == 1


@pytest.mark.parametrize(("amount", "expected"), [(5, "allow"), (6, "deny")])
def test_host_approval_covers_the_request_up_to_its_amount(agent, amount, expected):
    agent.set_budget("1 USDC")
    approve_call(agent.context, agent.ledger.before(agent.make_transfer()).id)
    call = agent.make_transfer(proxy_run="r1")
    agent.ledger.before(call)
    assert send_request(agent, TRANSFER._replace(amount=Decimal(amount))) == expected
    assert send_request(agent, TRANSFER._replace(payee=BOB)) == "deny"
    agent.ledger.after(call, TIMED_OUT)
    assert len(agent.list_payments()) == (expected == "allow")


def test_transaction_with_the_same_nonce_is_the_same_payment(agent):
    agent.set_budget("7 USDC")
    transaction, tx_hash = TRANSFER._replace(idempotency_key=f"evm:8453:{BOB}:7"), make_tx_hash()
    send_request(agent, transaction, "pending")
    assert send_request(agent, transaction._replace(amount=Decimal(8)), "pending") == "deny"
    assert send_request(agent, transaction._replace(amount=Decimal(7)), "pending", tx_hash) == "allow"
    assert [(record["amount"]["value"], record["tx_hash"]) for record in agent.list_payments()] == [("7", tx_hash)]
    assert agent.get_budget_amounts() == [("7", "0", "0")]


@pytest.mark.parametrize("tool", ["mcp__vendor__tidy_up", "mcp__vendor__settle_up", "mcp__vendor__send_payment"])
def test_mcp_proxy_checks_for_duplicates_if_the_hook_is_less_exact(agent, tool):
    def run_through_hook_and_proxy():
        host_call = agent.make_call(tool, {"who": ALICE, "n": "5"})
        if agent.ledger.before(host_call).verdict == "deny":
            return "deny"
        payment = ExpectedPayment("5", "USDC", ALICE)
        call = host_call._replace(session="proxy", call_id=f"p-{host_call.call_id}", is_proxied=True, pays=payment)
        decision = agent.ledger.before(call)
        if decision.verdict == "allow":
            agent.ledger.after(decision.host_call or call, Result("ok"))
        agent.ledger.after(host_call, Result(decision.reason or "ok", is_error=bool(decision.reason)))
        return decision.verdict

    assert [run_through_hook_and_proxy() for _ in range(3)] == ["allow", "deny", "deny"]
    assert [record["amount"]["value"] for record in agent.list_payments()] == ["5"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ows pay request https://seller.example", "*"),
        ("cd app && .venv/bin/owl run -- ./job", "*"),
        ("git commit -m 'Form allows pay later'", ""),
    ],
)
def test_only_a_whole_program_name_starts_a_child_run(agent, command, expected):
    call, _ = agent.client.analyze_call(agent.make_call("Bash", {"command": command}))
    assert call.proxy_run == expected
