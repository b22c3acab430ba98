"""Owner actions in Chromium, checked against the resulting ledger state and guard decisions."""

import csv
import json
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from owl_ledger import Ledger
from owl_ledger.ledger import patterns, policy, queries, receipts
from owl_ledger.ledger.queries import get_entry_count, iterate_payments
from owl_ledger.ledger.records import build_record
from owl_ledger.model.call import Call, Result
from owl_ledger.model.money import parse_money
from owl_ledger.model.payment import Pattern
from owl_ledger.model.policy import Budget
from owl_ledger.model.query import PaymentQuery
from owl_ledger.model.timestamps import HOUR
from tests.support.browser import click_button, click_link, download_text, fill_inputs
from tests.support.builders import log_manual_payment
from tests.support.dashboard import make_numbered_transfer, run_transfer, serve_in_thread
from tests.support.receiver import HttpReceiver


def list_statuses(context):
    return [record["status"] for record in iterate_payments(context, PaymentQuery())]


def test_overview_refreshes_without_reload(page, dashboard, context, ledger):
    assert page.url == f"{dashboard.url}/"
    expect(page.get_by_text("owl install claude-code")).to_be_visible()
    for value, currency in (("0.1", "USD"), ("0.2", "USD"), ("5000", "JPY")):
        log_manual_payment(context, f"{value} {currency}")
    log_manual_payment(context, "7 USD", status="unknown")
    expect(page.locator("#spent-today .figures li")).to_have_text(["5,000 JPY", "0.30 USD"])
    expect(page.locator("#spent-today .beside")).to_have_text("Outcome unknown 7.00 USD")
    expect(page.get_by_role("heading", name="1 thing needs you")).to_be_visible()
    click_button(page, "Verify now")
    expect(page.get_by_text("Ledger verified")).to_be_visible()
    with open(context.home.transactions, "r+b") as file:
        file.write(b"[")
    click_button(page, "Verify now")
    expect(page.get_by_text("The ledger failed its last check")).to_be_visible()


def test_refresh_requests_do_not_take_write_lock(owner_client, context):
    with Ledger(clock=lambda: context.get_unix_time() - HOUR) as earlier:
        earlier.before(make_numbered_transfer(1))  # Its result is overdue, so the next request records it as unknown.
    entries = get_entry_count(context)
    with context.open_transaction():
        for path in ("/api/pulse", "/", "/review"):
            assert owner_client.get(path, headers={"X-Owl-Refresh": "1"}).status_code == 200
    assert get_entry_count(context) == entries
    owner_client.get("/")
    assert list_statuses(context) == ["unknown"]


def test_filters_apply_to_pagination_and_exports(page, context):
    for number in range(55):
        log_manual_payment(context, f"{number} USD", "Acme", context={"skill": "buying"})
    log_manual_payment(context, "3 USD", "Acme Two")
    log_manual_payment(context, "1 USD", "Other", timestamp="2026-01-05T12:00:00Z")
    click_link(page, "Payments")
    fill_inputs(page, q="acme")
    page.keyboard.press("Enter")
    expect(page.locator(".totals strong")).to_have_text(["56", "1,488.00 USD"])
    assert page.url.endswith("/payments?q=acme")
    click_link(page, "Older")
    expect(page.locator("tbody tr")).to_have_count(6)
    assert len(json.loads(download_text(page, "Export JSON"))) == 56
    click_link(page, "By service")
    expect(page.locator("tbody .money")).to_have_text(["1,485.00 USD", "3.00 USD"])
    click_link(page, "Acme")
    expect(page.locator(".totals strong")).to_have_text(["55", "1,485.00 USD"])
    assert {row["service_name"] for row in csv.DictReader(download_text(page, "Export CSV").split("\n"))} == {"Acme"}
    click_link(page, "Clear")
    click_link(page, "By day")
    click_link(page, "Mon 5 Jan")
    expect(page.locator(".row-link")).to_have_text(["Other"])


def test_partial_search_completes_automatically(context, open_page, monkeypatch):
    for day in range(1, 6):
        log_manual_payment(context, f"{day} USD", "Acme" if day in (1, 5) else "Other", timestamp=f"2026-03-0{day}")
    monkeypatch.setattr(queries, "MAX_SCANNED_PAYMENTS", 2)
    with serve_in_thread(context.home) as dashboard, dashboard.create_client(dashboard.tokens.view) as client:
        partial_html = client.get("/payments?q=acme").text
        assert (partial_html.count("row-link"), "Only the newest payments" in partial_html) == (1, True)
        page = open_page(f"{dashboard.url}/payments?q=acme&token={dashboard.tokens.view}")
        expect(page.locator(".totals strong")).to_have_text(["2", "6.00 USD"])
        expect(page.locator(".row-link")).to_have_count(2)
        page.close()


def test_payment_page_shows_timeline_and_receipt(page, context, ledger):
    ledger.prompt("s1", "Pay the invoice")
    ledger.after(Call("Read", {"file_path": "invoice.txt"}, "s1"), Result("5 USDC"))
    record = run_transfer(ledger, make_numbered_transfer(1))
    assert run_transfer(ledger, make_numbered_transfer(1)) is None
    page.goto(f"/payments/{record['id']}")
    for expected_text in ("Pay the invoice", "invoice.txt", "Transfer complete", "The guard stopped a duplicate"):
        expect(page.locator(".timeline")).to_contain_text(expected_text)
    explorer = page.get_by_role("link", name="View on the explorer")
    expect(explorer).to_have_attribute("href", f"https://basescan.org/tx/{record['tx_hash']}")
    proven = receipts.verify_receipt(download_text(page, "Download receipt"), receipts.load_public_key(context))
    assert proven.payment["id"] == record["id"]
    page.goto("/stopped")
    click_button(page, "Allow once")
    expect(page.get_by_text("Approved 1 call")).to_be_visible()
    assert ledger.before(make_numbered_transfer(1)).verdict == "allow"


def test_bulk_approval_applies_to_selected_calls(page, context, ledger):
    policy.set_budget(context, Budget(parse_money("1 USDC"), "call"))
    assert not any(run_transfer(ledger, make_numbered_transfer(number)) for number in (1, 2, 3))
    page.goto("/review")
    click_button(page.locator(".item", has_text=f"0x{2:040x}"), "Reject")
    expect(page.get_by_text("Rejected 1 call")).to_be_visible()
    page.get_by_label("Select all").check()
    run_transfer(ledger, make_numbered_transfer(4))
    expect(page.get_by_text("This list has changed")).to_be_visible()
    click_button(page, "Approve selected")
    expect(page.get_by_text("Approved 2 calls")).to_be_visible()
    assert [bool(run_transfer(ledger, make_numbered_transfer(number))) for number in (1, 2, 3, 4)] == [
        True,
        False,
        True,
        False,
    ]


def test_unknown_and_unverified_payments_are_resolved(page, context, ledger):
    timed_out = run_transfer(ledger, make_numbered_transfer(1), "Request timed out")
    log_manual_payment(context, "? USD", "Unpriced", status="unknown")
    for name in ("One", "Two", "Three"):
        log_manual_payment(context, "1 USD", name, status="unverified")
    page.goto(f"/payments/{timed_out['id']}")
    click_button(page, "Not paid")
    expect(page.locator(".timeline")).to_contain_text("The owner says that it was not paid")
    page.goto("/review")
    fill_inputs(page, amount="lots")
    click_button(page, "Paid")
    expect(page.get_by_role("alert")).to_contain_text("is not an amount")
    fill_inputs(page, amount="2.50 EUR")
    click_button(page, "Paid")
    expect(page.get_by_text("Marked 1 payment as paid")).to_be_visible()
    for name in ("One", "Three"):
        page.locator(".item", has_text=name).get_by_role("checkbox").check()
    click_button(page, "Dismiss selected")
    expect(page.get_by_text("Marked 2 payments as not paid")).to_be_visible()
    click_button(page, "Confirm")
    expect(page.get_by_text("Nothing needs you")).to_be_visible()
    assert list_statuses(context) == ["failed", "confirmed", "failed", "confirmed", "failed"]
    assert list(iterate_payments(context, PaymentQuery(currency="EUR")))[-1]["amount"]["value"] == "2.5"


def test_budget_and_freeze_controls_work_by_keyboard(page, context, ledger):
    policy.set_budget(context, Budget(parse_money("50 USDC"), "day", assume=Decimal(2)))
    run_transfer(ledger, make_numbered_transfer(1))
    page.goto("/budgets")
    fill_inputs(page, amount="8", currency="usdc")
    page.keyboard.press("Enter")
    expect(page.locator(".budget")).to_contain_text("3.00 USDC left")
    assert policy.get_policy(context).budgets == (Budget(parse_money("8 USDC"), "day", assume=Decimal(2)),)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")  # Skip to the content.
    for key in ("Tab", "Tab", "Space"):
        page.keyboard.press(key)
    expect(page.get_by_role("switch", name="Freeze")).to_be_checked()
    assert "frozen" in ledger.before(make_numbered_transfer(2, "1")).reason
    page.get_by_role("switch", name="Freeze").click()
    expect(page.get_by_text("Agents may pay again")).to_be_visible()
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_text("The budget of 8 USDC a day will no longer limit")).to_be_visible()
    assert len(policy.get_policy(context).budgets) == 1
    click_button(page, "Remove budget")
    expect(page.get_by_text("No budget yet")).to_be_visible()
    assert run_transfer(ledger, make_numbered_transfer(2, "100"))


def test_pattern_is_created_from_logged_activity(page, context, ledger):
    booking = Call("reserve_room", {"hours": 2, "chain": "base"}, "s1")
    ledger.after(booking, Result("Room 4"))
    ledger.after(Call("Read", {}, "s1"), Result("no such file", True))
    page.goto("/activity")
    expect(page.locator(".stats strong")).to_have_text(["2", "1"])
    page.get_by_label("Status").select_option("error")
    click_button(page, "Filter")
    expect(page.locator(".event .name")).to_have_text(["Read"])
    assert [row["tool"] for row in json.loads(download_text(page, "Export JSON"))] == ["Read"]
    click_link(page, "Tracked tools")
    fill_inputs(page, pattern="_ROOM$")
    click_button(page, "Show matches")
    expect(page.locator("#matches h2")).to_contain_text("matches 1 logged call")
    click_button(page, "Track it")
    expect(page.get_by_text("Now tracking _ROOM$")).to_be_visible()
    assert [ledger.before(booking).verdict for _ in range(2)] == ["allow", "deny"]
    click_button(page, "Remove")
    expect(page.get_by_text("No pattern yet")).to_be_visible()
    assert patterns.list_patterns(context) == []


@pytest.fixture
def community_server(monkeypatch):
    receiver = HttpReceiver()
    monkeypatch.setenv("SPEND_LEDGER_API_URL", f"http://{receiver.address}")
    yield receiver
    receiver.close()


def test_pattern_submission_is_opt_in(community_server, page, context):
    with context.open_transaction() as transaction:
        policy.log_owner_action(
            transaction, "feed", {"community_patterns": [Pattern("buy_x", community=True)._asdict()]}
        )
    page.goto("/tools")
    click_button(page, "Adopt")
    expect(page.get_by_text("buy_x is now yours")).to_be_visible()
    assert community_server.requests == []
    community_server.status = 503
    fill_inputs(page, pattern="pay_y")
    page.get_by_label("Also submit").check()
    click_button(page, "Track it")
    expect(page.get_by_role("alert")).to_contain_text("Now tracking pay_y")
    community_server.status = 200
    click_button(page, "Submit")
    expect(page.get_by_role("heading", name="Submit this pattern?")).to_be_visible()
    assert community_server.list_messages() == []
    click_button(page, "Send it")
    expect(page.get_by_text("It was offered")).to_be_visible()
    assert [message["tool_name_pattern"] for message in community_server.list_messages()] == ["buy_x"]


def test_own_merchant_charges_count_as_collected(page, context):
    charge = {"service": {"name": "Stripe"}, "amount": {"value": "9", "currency": "USD"}, "charge": True}
    with context.open_transaction() as transaction:
        transaction.append_payments([build_record("first", transaction.timestamp, charge)])
    page.goto("/review")
    click_button(page, "Mine")
    click_link(page, "Overview")
    expect(page.locator("#spent-today .beside")).to_have_text("Collected 9.00 USD")


def test_manual_entry_uses_ledger_time_zone(page, context, home):
    (home / "config.toml").write_text('timezone = "Asia/Tokyo"')
    page.goto("/log")
    fill_inputs(page, service="Acme", amount="12,50", currency="eur", when="2026-03-01T09:00")
    click_button(page, "Log payment")
    expect(page.get_by_role("alert")).to_contain_text("must be a number")
    fill_inputs(page, amount="12.50")
    click_button(page, "Log payment")
    expect(page.get_by_role("heading", level=1)).to_have_text("12.50 EUR Confirmed")
    (record,) = iterate_payments(context, PaymentQuery())
    assert (record["timestamp"], record["source"]) == ("2026-03-01T00:00:00.000Z", "manual")
