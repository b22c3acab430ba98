"""What tokens see of each other, where their sessions have the same names."""

from owl_ledger import Result
from owl_ledger.ledger.policy import get_budget_status, set_budget
from owl_ledger.ledger.queries import get_payment_details
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from tests.support.builders import make_transfer_call, record_payment
from tests.support.server import list_call_activity, make_lookup_call


def test_agent_reads_the_budget_of_its_own_sessions_only(deployment_factory):
    deployment = deployment_factory()
    deployment.start_server()
    set_budget(deployment.owner, Budget(parse_money("20 USDC"), "session"))
    ann, bob = deployment.open_ledger(), deployment.open_ledger()
    record_payment(ann, make_transfer_call("5", session="paid"))
    ann.before(make_transfer_call("3", session="running"))

    def list_remaining(context):
        return [get_budget_status(context, session)[0]["left"] for session in ("paid", "running")]

    assert list_remaining(ann.context) == list_remaining(deployment.owner) == ["15", "17"]
    assert list_remaining(bob.context) == ["20", "20"]


def test_logged_call_names_its_token(deployment):
    call = make_transfer_call()
    record = record_payment(deployment.open_ledger(), call)
    assert [row["token"] for row in list_call_activity(deployment, call)] == [record["token"]]


def test_payment_details_exclude_foreign_calls(deployment):
    ann, bob, own = deployment.open_ledger(), deployment.open_ledger(), make_lookup_call()
    ann.after(own, Result("text"))
    bob.after(make_lookup_call(), Result("text"))
    details = get_payment_details(deployment.owner, record_payment(ann)["id"])
    assert [call["tool"] for call in details["calls_before"]] == [own.tool]


def test_agent_budget_binds_token_whatever_the_caller_says(deployment_factory):
    deployment = deployment_factory()
    deployment.start_server()
    deployment.run_cli("budget", "set", "5", "USDC", "--per", "day", "--agent", "buyer-1")
    token = deployment.run_cli("token", "create", "buyer-1").strip()
    client, call = deployment.open_ledger(token), make_transfer_call("50", agent="other")
    assert "budget" in client.before(call).reason
    event = {"tool": call.tool, "args": call.args, "agent": "other"}
    assert "budget" in deployment.post("/v1/before", token, event).json()["reason"]
    assert record_payment(client, make_transfer_call("1", agent="other"))["context"]["agent"] == "buyer-1"
