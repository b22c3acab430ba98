"""The roles of tokens, and the isolation between them."""

import json
import re

import pytest

from owl_ledger import Result
from owl_ledger.ledger import queries
from owl_ledger.ledger.events import build_call_report
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.receipts import create_receipt
from owl_ledger.ledger.spool import SpooledEvent, record_spooled_events
from owl_ledger.ledger.tokens import create_token, revoke_token
from owl_ledger.model.errors import NotFoundError
from owl_ledger.model.query import PaymentQuery
from owl_ledger.server.registry import load_operations
from owl_ledger.web.app import VIEW_MODULES
from tests.support.builders import list_payments, make_success_result, make_transfer_call, record_payment

# An independent copy, so that opening an operation to agents takes a decision in two places.
REPORTING_OPERATIONS = {"before", "after", "prompt", "end_turn", "admit", "record", "record_waiting", "start_turn"}
REPORTING_OPERATIONS |= {"sign_now", "add_payment", "record_usage", "write_fault", "preview"}
TOKEN_SCOPED_READS = {"payment_page", "payment_sums", "payment_story", "refused_calls", "running_calls"}
TOKEN_SCOPED_READS |= {"background_call", "usage_positions", "receipt"}
POLICY_READS = {"budget_status", "current_policy", "changed_patterns", "list_patterns", "shown_settings", "public_key"}
POLICY_READS |= {"expire_holds", "tokens_of_others", "list_rates", "time_zone"}


def get_expected_roles(name):
    if name in REPORTING_OPERATIONS:
        return {"agent", "owner"}
    if name in TOKEN_SCOPED_READS | POLICY_READS:
        return {"agent", "viewer", "owner"}
    return {"owner"} if load_operations()[name].roles == ("owner",) else {"viewer", "owner"}


def test_every_route_enforces_roles(deployment):
    tokens = {role: deployment.create_token(role) for role in ("agent", "viewer", "owner")}
    revoked = create_token(deployment.owner, "gone", "owner")
    revoke_token(deployment.owner, "gone")
    paths = [
        path for path in deployment.http.get(f"{deployment.url}/openapi.json").json()["paths"] if path != "/health"
    ]
    assert len(paths) == len(load_operations()) + 4
    for path in paths:
        for refused in (None, "nonsense", "owl_" + "0" * 64, revoked):
            assert deployment.post(path, refused).status_code == 401, path
        for role, token in tokens.items():  # An authorized request fails validation, so it has no effect.
            expected = 400 if role in get_expected_roles(path.rpartition("/")[2]) else 403
            assert deployment.post(path, token, content=b"[]").status_code == expected, (path, role)


def test_dashboard_is_for_viewers_and_owners(deployment):
    def get_status(method, path, token):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return deployment.http.request(method, deployment.url + path, headers=headers).status_code

    tokens = [
        None,
        deployment.create_token("agent"),
        deployment.create_token("viewer"),
        deployment.create_token("owner"),
    ]
    for path in ("/", "/payments", "/activity", "/api/transactions", "/api/ledger", "/api/export"):
        assert [get_status("GET", path, token) for token in tokens] == [401, 403, 200, 200], path

    for view in (view for part in VIEW_MODULES for view in part.VIEWS if view.method != "GET"):
        path = re.sub(r"{.*?}", "x", view.path)
        assert [get_status(view.method, path, token) for token in tokens[:3]] == [401, 403, 403], path


def test_agent_reads_only_own_entries(deployment):
    own_client, other, call = deployment.open_ledger(), deployment.open_ledger(), make_transfer_call("7")
    own, foreign_record = record_payment(own_client), record_payment(other, call)
    other.before(call)
    other.before(make_transfer_call())
    other.after(make_transfer_call(call_id="bg"), Result("started", running=True))
    assert [record["id"] for record in list_payments(own_client.context)] == [own["id"]]
    assert [str(item.amount) for item in queries.sum_payments(own_client.context, PaymentQuery())] == ["5"]
    assert queries.get_payment_page(own_client.context, PaymentQuery(text=foreign_record["tx_hash"])).items == []
    assert queries.list_refusals(own_client.context) == queries.list_running_calls(own_client.context) == []
    assert (
        queries.list_refusals(other.context)
        and queries.list_running_calls(other.context)
        and other.find_call("s1", "bg")
    )
    assert own_client.find_call("s1", "bg") is None
    assert foreign_record["payee"] not in json.dumps(queries.get_payment_details(own_client.context, own["id"]))
    for read in (queries.get_payment_details, create_receipt):
        with pytest.raises(NotFoundError):
            read(own_client.context, foreign_record["id"])
    assert foreign_record["id"] in [
        record["id"] for record in list_payments(deployment.open_ledger(deployment.create_token("viewer")).context)
    ]


def test_session_is_scoped_to_token(deployment):
    token, call = deployment.create_token(), make_transfer_call()
    record_payment(deployment.open_ledger(token), call)
    assert deployment.open_ledger(token).before(call).verdict == "deny"
    assert deployment.open_ledger().before(call).verdict == "allow"


@pytest.mark.parametrize(
    "result", [Result(ran=False), Result("Error: insufficient funds", is_error=True), make_success_result()]
)
def test_token_cannot_settle_or_release_foreign_reservation(deployment, result):
    first, second, call = deployment.open_ledger(), deployment.open_ledger(), make_transfer_call(call_id="c1")
    first.before(call)
    second.after(call, result)
    assert len(queries.list_running_calls(first.context)) == 1 and list_payments(first.context) == []


def test_token_cannot_cancel_foreign_reservation(deployment):
    first, second, call = deployment.open_ledger(), deployment.open_ledger(), make_transfer_call()
    first.before(call)
    (reservation,) = queries.list_running_calls(first.context)
    denial = [[call, reservation["fingerprint"]], reservation["request_id"], "no answer", ""]
    record_spooled_events(second.context, [SpooledEvent(denial=denial)])
    assert queries.list_running_calls(first.context) == [reservation]


def test_token_cannot_amend_or_reuse_foreign_record(deployment):
    first, second, result = deployment.open_ledger(), deployment.open_ledger(), make_success_result()
    manual_record = log_payment(
        first.context, {"tx_hash": result.value["tx_hash"], "amount": {"value": "0.01", "currency": "USDC"}}
    )
    assert record_payment(second, make_transfer_call("50"), result)["amount"]["value"] == "50"
    assert list_payments(first.context) == [manual_record]


def test_one_payment_that_two_tokens_see_is_one_record(deployment):
    first, second, call, result = (
        deployment.open_ledger(),
        deployment.open_ledger(),
        make_transfer_call(),
        make_success_result(),
    )
    record_payment(first, call, result)
    assert second.after(call, result) == []


def test_agent_cannot_set_token_name_or_timestamp(deployment):
    ledger, old = deployment.open_ledger(), "2020-01-01T00:00:00.000Z"
    manual_record = log_payment(
        ledger.context, {"token": "boss", "timestamp": old, "amount": {"value": "1", "currency": "USD"}}
    )
    call, analysis = ledger.analyze_call(make_transfer_call())
    record_spooled_events(
        ledger.context, [SpooledEvent(build_call_report(call, make_success_result(), analysis)._replace(timestamp=old))]
    )
    assert manual_record["stated_timestamp"] == old
    assert [(item["token"][:5], item["timestamp"] > "2025") for item in list_payments(ledger.context)] == [
        ("agent", True)
    ] * 2
    assert log_payment(deployment.owner, {"timestamp": old})["timestamp"] == old
