import hashlib
import json
import re

import pytest

from owl_ledger import Result
from owl_ledger.ledger.maintenance import run_maintenance
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.queries import get_activity_stats, get_payment_details
from owl_ledger.ledger.review import resolve_payment, set_merchant_ownership
from owl_ledger.model.errors import DuplicateRecordError
from owl_ledger.model.timestamps import MINUTE
from owl_ledger.reports.review_queue import load_review_queue
from tests.support.agent import BOB, DECLINED, TIMED_OUT
from tests.support.builders import make_success_result, make_tx_hash

ORIGINAL_KEYS = (
    "id timestamp prev_hash service amount tx_hash idempotency_key receipt_url confirmation_id context "
    "execution_time_ms failure_type status source"
)


def run_stripe_request(agent, path, response, session="s1", data="-d amount=4999 -d currency=usd"):
    line = f"curl https://api.stripe.com/v1/{path} -u $STRIPE_KEY: {data}"
    intent = {"id": "pi_3OaQ1xLkdIwHu7ix0", "object": "payment_intent", "amount": 4999, "currency": "usd"}
    return agent.run_call(agent.make_call("Bash", {"command": line}, session), Result(json.dumps(intent | response)))


def test_record_has_all_fields(agent):
    agent.ledger.prompt("s1", "pay the March invoice")
    call = agent.make_transfer(agent="anthropic/model", skill="invoices")
    call.args["idempotency_key"] = "march"
    reference = make_tx_hash()
    agent.ledger.before(call)
    agent.advance_clock(0.45)
    (record,) = agent.ledger.after(call, make_success_result(reference))
    assert " ".join(list(record)[:14]) == ORIGINAL_KEYS
    assert (record["amount"]["value"], record["amount"]["currency"]) == ("5", "USDC")
    assert (record["tx_hash"], record["idempotency_key"]) == (reference, "march")
    assert (record["execution_time_ms"], record["status"], record["source"]) == (450, "confirmed", "auto")
    context = record["context"]
    assert (context["skill"], context["user_request"]) == ("invoices", "pay the March invoice")
    assert (context["session_key"], context["tool_name"], context["agent"]) == ("s1", "send_usdc", "anthropic/model")
    assert len(context["input_hash"]) == 64
    assert json.loads(context["tool_args_summary"]) == call.args


def test_skill_comes_from_path_or_current_turn(agent):
    agent.ledger.prompt("s1", "go")
    agent.run_call(agent.make_call("Skill", {"skill": "research"}), Result("Launching skill"))
    script = agent.make_call("Bash", {"command": "bash ~/.claude/skills/tips/pay.sh"})
    assert agent.run_call(script, Result("Amount: 1 USDC\nTransaction confirmed"))[0]["context"]["skill"] == "tips"
    assert agent.run_call(agent.make_transfer())[0]["context"]["skill"] == "research"
    agent.ledger.prompt("s1", "next")
    assert agent.run_call(agent.make_transfer(to=BOB))[0]["context"]["skill"] is None


@pytest.mark.sqlite_only
def test_jsonl_mirror_has_valid_hash_chain_and_one_amount_per_payment(agent, home):
    agent.ledger.prompt("s1", "line\u2028separator, NUL \0 and half a pair \ud83d")
    (record,) = agent.run_call(agent.make_transfer(), TIMED_OUT)
    resolve_payment(agent.context, record["id"], paid=True)
    agent.run_call(agent.make_transfer(to=BOB))
    lines = (home / "data/transactions.jsonl").read_bytes().rstrip().split(b"\n")
    hashes = ["sha256:genesis", *(f"sha256:{hashlib.sha256(line).hexdigest()}" for line in lines[:-1])]
    records = [json.loads(line) for line in lines]
    assert [each["prev_hash"] for each in records] == hashes
    assert records[0] == record
    assert ["amount" in each for each in records] == [True, False, True]
    assert (home / "data/transactions.jsonl").stat().st_mode & 0o777 == 0o600
    assert home.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("result", [make_success_result(), Result({"status": "success"}), TIMED_OUT, DECLINED])
def test_result_delivery_is_idempotent(agent, result):
    call = agent.make_transfer()
    assert len(agent.run_call(call, result)) == 1
    assert agent.ledger.after(call, result) == []
    assert [record.get("amendments") for record in agent.list_payments()] == [None]
    assert get_activity_stats(agent.context)["total"] == 1


def test_result_without_reservation_is_recorded(agent):
    assert len(agent.ledger.after(agent.make_transfer(), make_success_result())) == 1
    denied = agent.make_transfer()
    assert agent.ledger.before(denied).verdict == "deny"
    assert len(agent.ledger.after(denied, make_success_result())) == 1
    assert agent.get_totals()["totals"] == {"USDC": "10"}


@pytest.mark.parametrize("call_id", ["c1", ""])
@pytest.mark.parametrize(
    ("result", "status"), [(make_success_result(), "confirmed"), (DECLINED, "failed"), (TIMED_OUT, "unknown")]
)
def test_late_result_amends_expired_reservation(agent, call_id, result, status):
    call = agent.make_transfer(call_id=call_id)
    agent.ledger.before(call)
    agent.advance_clock(20 * MINUTE)
    run_maintenance(agent.context)
    assert [record["status"] for record in agent.list_payments()] == ["unknown"]
    assert agent.ledger.after(call, result) == []
    assert [record["status"] for record in agent.list_payments()] == [status]


def test_late_receipt_overrides_not_paid_resolution(agent):
    call = agent.make_transfer()
    agent.ledger.before(call)
    resolve_payment(agent.context, agent.ledger.before(agent.make_transfer()).id, paid=False)
    agent.ledger.after(call, make_success_result())
    assert agent.get_totals()["totals"] == {"USDC": "5"}


def test_background_command_is_recorded_once(agent):
    call = agent.make_call("Bash", {"command": "python3 slow.py"})
    assert agent.run_call(call, Result("starting", running=True)) == []
    found = agent.client.find_call("s1", call.call_id)
    for added in (1, 0):
        assert len(agent.ledger.after(found, Result("Amount: 0.5 USDC\nTransaction confirmed"))) == added
    assert get_activity_stats(agent.context)["total"] == 1
    assert agent.probe_verdict(call) == "deny"


def test_same_hash_merges_records_and_indexes_both_calls(agent):
    reference = make_tx_hash()
    agent.run_call(agent.make_transfer(), make_success_result(reference))
    assert (
        agent.run_call(agent.make_transfer(session="s2"), make_success_result(reference.upper().replace("0X", "0x")))
        == []
    )
    assert agent.get_totals()["totals"] == {"USDC": "5"}
    assert agent.probe_verdict(agent.make_transfer(session="s2")) == "deny"


def test_authorization_and_capture_are_one_payment(agent):
    run_stripe_request(
        agent, "payment_intents", {"status": "requires_capture"}, data="-d amount=4999 -d currency=usd -d confirm=true"
    )
    captured = {"status": "succeeded", "amount_received": 4000}
    assert (
        run_stripe_request(
            agent, "payment_intents/pi_3OaQ1xLkdIwHu7ix0/capture", captured, data="-d amount_to_capture=4000"
        )
        == []
    )
    assert [(each["status"], each["amount"]["value"]) for each in agent.list_payments()] == [("confirmed", "40")]


def test_same_idempotency_key_with_new_hash_is_new_payment(agent):
    for session, reference, added in (
        ("s1", "0x" + "ab" * 32, 1),
        ("s2", "0x" + "ab" * 32, 0),
        ("s3", make_tx_hash(), 1),
    ):
        call = agent.make_transfer(session=session)
        call.args["idempotency_key"] = "k1"
        assert len(agent.ledger.after(call, make_success_result(reference))) == added


def test_observed_payment_replaces_manual_entry_fields(agent):
    reference = make_tx_hash()
    forged_fields = {
        "amount": {"value": "0", "currency": "USDC"},
        "test": True,
        "timestamp": "2020-01-01",
        "kind": "refund",
    }
    manual_record = log_payment(agent.context, {"tx_hash": reference, "context": {"skill": "typed"}, **forged_fields})
    assert agent.run_call(agent.make_transfer(), make_success_result(reference)) == []
    (record,) = agent.list_payments()
    assert (record["id"], record["context"]["skill"], record["context"]["tool_name"]) == (
        manual_record["id"],
        "typed",
        "send_usdc",
    )
    assert agent.get_totals(starts="2026-03-10T00:00:00.000Z")["totals"] == {"USDC": "5"}
    assert agent.probe_verdict(agent.make_transfer()) == "deny"


def test_manual_entry_matches_by_hash_but_not_short_id(agent):
    reference, amount = make_tx_hash(), {"value": "300", "currency": "EUR", "chain": "Base Mainnet"}
    log_payment(agent.context, {"service": {"name": "Bakery"}, "amount": amount, "confirmation_id": "1001"})
    order = agent.make_call("purchase", {"sku": "a", "amount": "12", "currency": "USD"})
    assert len(agent.run_call(order, Result({"status": "paid", "order_id": "1001"}))) == 1
    log_payment(agent.context, {"amount": amount, "tx_hash": reference})
    assert (
        agent.run_call(
            agent.make_call("send_usdc", {"to": BOB, "amount": "5", "chain": "base"}), make_success_result(reference)
        )
        == []
    )


def test_result_without_arguments_uses_reservation_fields(agent):
    call = agent.make_transfer()
    agent.ledger.before(call)
    (record,) = agent.ledger.after(call._replace(args={}), make_success_result())
    assert (record["amount"]["value"], agent.probe_verdict(call)) == ("5", "deny")


def test_reused_id_with_different_amount_or_payee_is_new_payment(agent):
    for amount in ("4.0", "4.1"):
        order = agent.make_call("purchase", {"item": amount, "amount": amount, "currency": "USD"})
        assert len(agent.run_call(order, Result({"status": "paid", "payment_id": "cust_42"}))) == 1
    for payee in ("acct_1", "acct_2"):
        charge = agent.make_call(
            "stripe_charge", {"to": payee, "amount": 400, "currency": "usd", "idempotency_key": "k"}
        )
        assert len(agent.run_call(charge, Result({"status": "succeeded"}))) == 1


def test_manual_entry_of_observed_payment_is_rejected(agent):
    (record,) = run_stripe_request(
        agent, "payment_intents", {"status": "succeeded"}, data="-d amount=4999 -d confirm=true"
    )
    with pytest.raises(DuplicateRecordError, match=record["id"]):
        log_payment(agent.context, {"confirmation_id": record["confirmation_id"]})
    assert len({log_payment(agent.context, {"confirmation_id": "sub_1234"})["id"] for _ in range(2)}) == 2


def test_manual_entry_rejects_duplicate_hash_or_key(agent):
    log_payment(agent.context, {"idempotency_key": "k1", "status": "failed", "failure_type": "pre_payment"})
    first = log_payment(agent.context, {"idempotency_key": "k1", "tx_hash": "0xABC"})
    for repeat in ({"idempotency_key": "k1"}, {"tx_hash": "0xabc"}):
        with pytest.raises(DuplicateRecordError, match=first["id"]):
            log_payment(agent.context, repeat)


def test_charge_is_spending_until_merchant_is_marked_as_own(agent):
    confirm = "-d amount=4999 -d currency=usd -d confirm=true"
    (record,) = run_stripe_request(agent, "payment_intents", {"status": "succeeded"}, data=confirm)
    assert agent.get_totals()["totals"] == {"USD": "49.99"}
    assert [item["kind"] for item in load_review_queue(agent.context)] == ["shop"]
    assert set_merchant_ownership(agent.context, record["service"]["name"], True) == 1
    run_stripe_request(agent, "payment_intents", {"status": "succeeded", "id": "pi_3OaQ1xLkdIwHu7ix1"}, "s2", confirm)
    assert (agent.get_totals()["totals"], agent.get_totals()["collected"]) == ({}, {"USD": "99.98"})
    assert load_review_queue(agent.context) == []


def test_payment_details_list_related_calls(agent):
    agent.run_call(agent.make_call("get_balance", {}), Result("100"))
    (record,) = agent.run_call(agent.make_transfer())
    agent.ledger.before(agent.make_transfer())
    details = get_payment_details(agent.context, record["id"])
    assert [call["tool"] for call in details["calls_before"]] == ["get_balance"]
    assert (details["call"]["tool"], [each["rules"] for each in details["repeats"]]) == ("send_usdc", [["duplicate"]])


@pytest.mark.sqlite_only
def test_no_secret_is_stored(agent, home):
    secret = "sk_live_" + "Zq7" * 10
    agent.ledger.prompt("s1", f"use {secret}")
    call = agent.make_transfer()
    call.args["options"] = {"nested": [{"api_key": secret}], "signer": "0x" + "5eC7" * 16}
    agent.run_call(call, Result("x" * 1985 + f" {secret} sent {make_tx_hash()}"))
    agent.ledger.before(call)
    log_payment(agent.context, {"service": {"url": f"https://user:{secret}@example.com/"}})
    assert not [path for path in home.rglob("*") if path.is_file() and re.search(b"Zq7Zq|5eC75eC7", path.read_bytes())]
