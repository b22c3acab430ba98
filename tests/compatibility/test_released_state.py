"""State and names of release 0.1.0 stay valid. Additions pass. The home's key and tokens are test values."""

import json
import shutil
from urllib.error import HTTPError

import pytest

from owl_ledger import Call, Ledger, Result
from tests.compatibility.snapshots import (
    CHECKED_AT,
    DATA,
    REFUSED_PAYEE,
    collect_json_outputs,
    collect_operations,
    fetch_json,
    load_calls,
    make_receipt,
    make_transfer,
    run_owl,
    run_server,
)

IDS = json.loads((DATA / "ids.json").read_text())
CALLS = load_calls()


@pytest.fixture
def stored_home(home):
    shutil.copytree(DATA / "home", home)
    home.chmod(0o700)
    return home


@pytest.fixture
def stored_ledger(stored_home):
    with Ledger(clock=lambda: CHECKED_AT) as ledger:
        yield ledger


def test_home_verifies_with_its_checkpoint_and_archive(stored_home):
    (archive,) = (stored_home / "archive").iterdir()
    output = run_owl("verify", "--checkpoint", stored_home / "kept.checkpoint", "--archive", archive, "--json")
    assert json.loads(output)["valid"] is True


def test_stored_payments_block_their_duplicates(stored_ledger):
    decisions = [stored_ledger.before(Call(case["tool"], case["args"], "s1", can_ask=True)) for case in CALLS[1:]]
    unblocked = [
        (case["args"], decision)
        for case, decision in zip(CALLS[1:], decisions, strict=True)
        if decision.verdict != "deny" or not decision.reason.startswith("Duplicate payment blocked")
    ]
    assert unblocked == []


def test_unknown_payments_block_retries_in_another_session(stored_ledger):
    retries = [Call(case["tool"], case["args"], "s9") for case in CALLS if case["status"] == "unknown"]
    assert len(retries) >= 5
    assert [call for call in retries if stored_ledger.before(call).verdict != "deny"] == []


def test_fingerprints_match_the_stored_vectors():
    with Ledger() as ledger:
        for index, case in enumerate(CALLS):
            if case["tool"] not in ("Bash", "exec", "order_lunch"):  # These are covered by their stored payments.
                call = Call(case["tool"], case["args"], f"s{index}")
                (record,) = ledger.after(call, Result(case["result"], case.get("is_error", False)))
                assert case["fingerprint"] in json.dumps(record, default=str), case["args"]


def test_approval_is_used_once(stored_ledger):
    call = make_transfer("60")
    assert stored_ledger.before(call).verdict == "allow"
    stored_ledger.after(call, make_receipt(60))
    assert stored_ledger.before(call).verdict == "deny"


def test_recurring_approval_allows_a_duplicate(stored_home):
    with Ledger(clock=lambda: CHECKED_AT + 2 * 86400) as ledger:
        assert ledger.before(Call(CALLS[0]["tool"], CALLS[0]["args"], "s1")).verdict == "allow"


def test_rejection_denies_instead_of_asking(stored_ledger):
    assert stored_ledger.before(make_transfer("80")._replace(can_ask=True)).verdict == "ask"
    decision = stored_ledger.before(make_transfer("70")._replace(can_ask=True))
    assert decision.verdict == "deny" and "rejected" in decision.reason


def test_limits_and_budget_apply(stored_ledger):
    assert stored_ledger.before(make_transfer("49")).verdict == "allow"
    assert "50 USDC" in stored_ledger.before(make_transfer("51")).reason
    assert "500 USDC" in stored_ledger.before(make_transfer("501")).reason
    assert stored_ledger.before(make_transfer("1", REFUSED_PAYEE)._replace(can_ask=True)).verdict == "deny"


def test_pattern_extracts_payment_fields(stored_ledger):
    (record,) = stored_ledger.after(Call("order_lunch", {"bill": "7.25", "cafe": "Corner"}, "s1"), Result("Done"))
    assert (record["amount"]["value"], record["amount"]["currency"], record["payee"]) == ("7.25", "EUR", "Corner")


def test_open_reservation_blocks_until_settled(stored_ledger):
    assert "still without a result" in stored_ledger.before(make_transfer("31", call_id="retry")).reason
    (record,) = stored_ledger.after(make_transfer("31", call_id="open"), make_receipt(31))
    assert record["context"]["user_request"] == "Pay the May invoices"
    assert "already executed" in stored_ledger.before(make_transfer("31", call_id="retry-2")).reason


def test_spooled_events_are_recorded(stored_ledger):
    assert "already executed" in stored_ledger.before(make_transfer("32", call_id="retry")).reason
    (record,) = stored_ledger.after(make_transfer("2")._replace(session="s2"), make_receipt(2))
    assert record["context"]["user_request"] == "A spooled prompt"


def test_server_accepts_stored_token_with_released_operations(stored_home):
    with run_server() as url:
        event = {"session": "s1", "tool": "Read", "args": {}}
        assert fetch_json(f"{url}/v1/before", IDS["token"], event) == {"decision": "allow"}
        with pytest.raises(HTTPError, match="401"):
            fetch_json(f"{url}/v1/before", IDS["revoked_token"], event)
        operations = collect_operations(fetch_json(f"{url}/openapi.json", IDS["token"]))
    differences = {}
    for route, released in json.loads((DATA / "operations.json").read_text()).items():
        current = operations.get(route, {"required": ["(route is missing)"], "request": [], "response": []})
        names = set(current["required"]) - set(released["required"])
        for part in ("request", "response"):
            names |= set(released[part]) - set(current[part])
        differences |= {route: sorted(names)} if names else {}
    assert differences == {}


def test_json_outputs_keep_released_keys(stored_home, tmp_path):
    outputs = collect_json_outputs(IDS, tmp_path)
    released = json.loads((DATA / "json-outputs.json").read_text())
    missing = {command: sorted(set(keys) - set(outputs[command])) for command, keys in released.items()}
    assert {command: keys for command, keys in missing.items() if keys} == {}
