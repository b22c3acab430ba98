"""Deciding a held call from the link in its alert."""

import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from owl_ledger import Ledger
from owl_ledger.alerts.destinations import add_destination
from owl_ledger.ledger import policy
from owl_ledger.ledger.approval_links import LINK_TTL_SECONDS, build_link_path
from owl_ledger.ledger.queries import get_entry_count, list_refusals
from owl_ledger.ledger.review import approve_call
from owl_ledger.ledger.settings_editor import set_setting
from owl_ledger.ledger.worker_launcher import WORKER_DIRECTORY
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from tests.support.browser import PHONE_VIEWPORT, assert_accessible, click_button
from tests.support.builders import make_transfer_call, record_payment
from tests.support.receiver import HttpReceiver, wait_until


@pytest.fixture
def call(context):
    policy.set_budget(context, Budget(parse_money("20 USDC"), "call"))
    return make_transfer_call("25", agent="buyer-1")


@pytest.fixture
def anonymous_client(dashboard):
    with dashboard.create_client() as client:
        yield client


@pytest.fixture
def webhook(home, context, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    receiver = HttpReceiver()
    add_destination(context, receiver.alert_url)
    yield receiver
    shutil.rmtree(home / WORKER_DIRECTORY, ignore_errors=True)
    receiver.close()


def hold_call(ledger, context, call):
    """Return the path of the call's link, and the form that approves it."""
    refusal_id = ledger.before(call).id
    (refusal,) = (refusal for refusal in list_refusals(context, held_only=True) if refusal["id"] == refusal_id)
    return build_link_path(context, refusal["seq"], refusal), {"decision": "approve", "version": refusal["version"]}


def test_phone_approval_from_alert_runs_retry_once(webhook, dashboard, open_page, ledger, context, call):
    set_setting(context, "public_url", dashboard.url)
    assert ledger.before(call).verdict == "deny"
    (link,) = re.findall(r"http://\S+", wait_until(webhook.list_messages)[0]["message"])
    page = open_page(link, viewport=PHONE_VIEWPORT, is_mobile=True, has_touch=True)
    for text in ("25.00 USDC", call.args["to"], "buyer-1", "would exceed the budget"):
        expect(page.locator("main")).to_contain_text(text)
    assert_accessible(page)
    assert ledger.before(call).verdict == "deny"
    click_button(page, "Approve once")
    expect(page.get_by_role("heading", name="Approved")).to_be_visible()
    record_payment(ledger, call)
    page.reload()
    expect(page.get_by_text("already approved")).to_be_visible()
    assert [ledger.before(call._replace(session=session)).verdict for session in ("s1", "s2")] == ["deny", "deny"]
    assert page.goto(f"{dashboard.url}/payments").status == 401


def test_get_and_invalid_links_change_nothing(anonymous_client, ledger, context, call):
    path, form = hold_call(ledger, context, call)
    other_path, _ = hold_call(ledger, context, make_transfer_call("30"))
    entry_count = get_entry_count(context)
    assert anonymous_client.get(path, params=form, headers={"Host": "owl.example"}).status_code == 200
    assert anonymous_client.head(path).status_code == 200
    mixed_path = f"{other_path.partition('-')[0]}-{path.partition('-')[2]}"
    for invalid_path in (path[:-1], mixed_path, "/decide/", "/decide/é", f"/decide/0-{'0' * 32}"):
        response = anonymous_client.post(invalid_path, data=form)
        assert (response.status_code, "not valid" in response.text) == (404, True), invalid_path
    for invalid_form in ({"decision": "approve"}, form | {"decision": "yes"}, form | {"version": "stale"}):
        assert anonymous_client.post(path, data=invalid_form).is_client_error
    assert get_entry_count(context) == entry_count


def test_concurrent_requests_use_link_once(store, anonymous_client, ledger, context, call):
    path, form = hold_call(ledger, context, call)
    with ThreadPoolExecutor(6) as pool:
        statuses = sorted(pool.map(lambda _: anonymous_client.post(path, data=form).status_code, range(6)))
    assert statuses == [200] + [410] * 5


def test_link_is_void_after_any_decision_even_if_call_is_held_again(anonymous_client, ledger, context, call):
    set_setting(context, "repeat_tools", [call.tool])
    old_path, old_form = hold_call(ledger, context, call)
    approve_call(context, ledger.before(call).id)
    record_payment(ledger, call)
    new_path, form = hold_call(ledger, context, call)
    assert anonymous_client.post(old_path, data=old_form).status_code == 410
    assert "Rejected" in anonymous_client.post(new_path, data=form | {"decision": "reject"}).text
    assert "rejected" in ledger.before(call).reason


def test_expired_link_explains_itself(anonymous_client, context, call):
    with Ledger(clock=lambda: time.time() - LINK_TTL_SECONDS) as ledger:
        path, form = hold_call(ledger, context, call)
    response = anonymous_client.post(path, data=form)
    assert (response.status_code, "expired after 24 hours" in response.text) == (410, True)
    assert list_refusals(context)[0]["state"] == "held"
