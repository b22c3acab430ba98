"""Forms, filters and live updates in Chromium."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

from owl_ledger import Call, Result
from owl_ledger.ledger import policy
from owl_ledger.ledger.queries import get_entry_count
from owl_ledger.ledger.review import reject_call, resolve_payment
from owl_ledger.ledger.settings_editor import set_setting
from owl_ledger.model.money import parse_money
from owl_ledger.model.policy import Budget
from owl_ledger.web import app
from owl_ledger.web.local_tokens import build_owner_link, replace_tokens
from tests.support.browser import PHONE_VIEWPORT, click_button, click_link, download_text, fill_inputs
from tests.support.builders import list_payments, log_manual_payment, make_address, make_transfer_call, record_payment
from tests.support.dashboard import PAGE_PATHS, populate_edge_cases

PAYMENT_FORM = {"form_key": "key", "service": "Acme", "amount": "5", "currency": "USD"}


def test_reload_after_lost_response_logs_one_payment(dashboard, open_page, context):
    link = build_owner_link(dashboard.home, dashboard.port)
    page = open_page(link, base_url=dashboard.url, java_script_enabled=False)
    page.goto("/log")
    fill_inputs(page, service="Acme", amount="5", currency="USD")

    def drop_response(route):
        route.fetch(max_redirects=0)
        route.fulfill(content_type="text/html", body='<link rel="icon" href="/static/owl.svg">Lost')

    page.route("**/log", drop_response, times=1)
    click_button(page, "Log payment")
    expect(page.get_by_text("Lost")).to_be_visible()
    page.reload()
    expect(page.get_by_text("already submitted")).to_be_visible()
    assert len(list_payments(context)) == 1


def test_concurrent_submissions_write_once(store, owner_client, context):
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda _: owner_client.post("/log", data=PAYMENT_FORM), range(8)))
    assert ({response.status_code for response in responses}, len(list_payments(context))) == ({303}, 1)
    owner_client.post("/log", data=PAYMENT_FORM | {"form_key": "another page"})
    assert len(list_payments(context)) == 2


def test_every_writing_form_requires_and_renders_key(home, owner_client):
    populate_edge_cases(home)
    for view in (view for module in app.VIEW_MODULES for view in module.VIEWS):
        if view.method == "POST" and not view.path.startswith(("/api/", "/verify")):
            assert "form_key" in owner_client.post(view.path).text, view
    for path in (*PAGE_PATHS, "/payments/odd", "/payments/early"):
        for form in re.findall(r'<form[^>]*method="post".*?</form>', owner_client.get(path).text, re.DOTALL):
            assert re.search('name="form_key"|action="/(verify|sign-out)"', form), (path, form[:200])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"when": "2072-03-01T09:00"}, "Check the year"),
        ({"currency": "dollars"}, "not a currency code"),
        ({"amount": "12.345", "currency": "JPY"}, "JPY has no decimals"),
    ],
)
def test_implausible_payment_is_rejected(owner_client, context, fields, cause):
    entry_count = get_entry_count(context)
    response = owner_client.post("/log", data=PAYMENT_FORM | fields)
    assert (response.status_code, cause in response.text, get_entry_count(context)) == (400, True, entry_count)


def test_payment_page_amends_and_undoes(page, context):
    payment_id = log_manual_payment(context, "4999 USD")["id"]
    page.goto(f"/payments/{payment_id}")
    page.get_by_text("Edit the amount").click()
    fill_inputs(page, amount="49.99 dollars", tags="project=launch\nteam=ops", note="March", reason="Cents")
    click_button(page, "Save amendment")
    expect(page.get_by_role("alert")).to_contain_text("not a currency code")
    fill_inputs(page, amount="49.9 USD", date="2026-03-01")
    click_button(page, "Save amendment")
    expect(page.get_by_role("heading", level=1)).to_have_text("49.90 USD Confirmed")
    page.get_by_text("Edit the amount").click()
    fill_inputs(page, tags="team=ops", reason="Wrong project")
    click_button(page, "Save amendment")
    expect(page.locator("#timeline")).to_contain_text("Wrong project")
    (record,) = list_payments(context)
    assert (record["context"]["tags"], record["memo"], record["timestamp"]) == ({"team": "ops"}, "March", "2026-03-01")
    page.get_by_text("Undo: it was not paid").click()
    page.get_by_label("I checked with the provider").check()
    click_button(page, "Mark as not paid")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Not paid")
    page.get_by_text("Undo: it was paid").click()
    click_button(page, "Mark as paid")
    expect(page.get_by_role("heading", level=1)).to_contain_text("Confirmed")
    page.goto("/spending/tag?key=team")
    click_link(page, "ops")
    expect(page.locator(".totals strong")).to_have_text(["1", "49.90 USD"])


def test_bulk_confirmation_keeps_typed_amounts(page, context):
    for service in ("One", "Two"):
        log_manual_payment(context, "? USD", service, status="unverified")
    page.goto("/review")
    for service, amount in (("One", "1.50 USD"), ("Two", "2 EUR")):
        page.locator(".item", has_text=service).get_by_role("textbox").fill(amount)
    page.keyboard.press("Enter")
    page.locator(".item", has_text="One").get_by_role("checkbox").check()
    click_button(page, "Confirm selected")
    expect(page.get_by_role("alert")).to_contain_text("has an amount typed but is not selected")
    page.get_by_label("Select all").check()
    click_button(page, "Confirm selected")
    expect(page.get_by_text("Marked 2 payments as paid")).to_be_visible()
    amounts = [(record["amount"]["value"], record["amount"]["currency"]) for record in list_payments(context)]
    assert amounts == [("1.5", "USD"), ("2", "EUR")]


def test_question_answered_elsewhere_loses_its_buttons(page, context, ledger):
    payment_id = log_manual_payment(context, status="unknown")["id"]
    page.goto(f"/payments/{payment_id}")
    expect(page.get_by_role("button", name="Not paid", exact=True)).to_be_visible()
    resolve_payment(context, payment_id, True)
    expect(page.get_by_role("button", name="Not paid", exact=True)).to_have_count(0)
    policy.set_budget(context, Budget(parse_money("1 USDC"), "call"))
    held_ids = [ledger.before(make_transfer_call()).id for _ in range(2)]
    page.goto("/review")
    reject_call(context, held_ids[0])
    expect(page.get_by_role("button", name="Approve", exact=True)).to_have_count(1)


def test_decision_on_changed_row_is_refused(owner_client, context, ledger):
    policy.set_budget(context, Budget(parse_money("1 USDC"), "call"))
    call, payment_id = make_transfer_call(), log_manual_payment(context, status="unknown")["id"]
    held_id = ledger.before(call).id
    versions = dict(re.findall(r'name="(version:[^"]*)" value="([^"]*)"', owner_client.get("/review").text))
    reject_call(context, held_id)
    resolve_payment(context, payment_id, True)
    for decision in (f"approve {held_id}", f"not-paid {payment_id}"):
        response = owner_client.post("/review", data={"form_key": "key", "decision": decision, **versions})
        assert (response.status_code, "has changed since" in response.text) == (400, True)
    assert (ledger.before(call).verdict, list_payments(context)[0]["status"]) == ("deny", "confirmed")


def test_review_shows_total_every_payee_agent_and_whole_arguments(page, context, ledger):
    policy.set_budget(context, Budget(parse_money("100 USDC"), "day"))
    transfers = [{"to": make_address(), "amount": "1"} for _ in range(30)]
    transfers.insert(25, {"to": (largest_payee := make_address()), "amount": "876"})
    args = {"token": "USDC", "transfers": transfers, "note": "x" * 5000 + " the end\u202e"}
    assert ledger.before(Call("batch_transfer", args, "s1", agent="buyer-1")).verdict == "deny"
    page.goto("/review")
    expect(page.locator(".held .name")).to_contain_text(f"906.00 USDC in 31 payments to {largest_payee[:8]}")
    expect(page.locator(".legs li").first).to_contain_text(f"{largest_payee} 876.00 USDC")
    assert set(page.locator(".legs code").all_inner_texts()) == {transfer["to"] for transfer in transfers}
    for text in ("buyer-1", "would exceed the budget", "the end\\u202e"):
        expect(page.locator(".held")).to_contain_text(text)


def test_search_and_typed_filters_apply_to_lists_and_exports(page, context, ledger):
    ledger.prompt("s1", "Please " * 40 + "renew the lighthouse licence")
    record = record_payment(ledger, make_transfer_call("1234.5")._replace(tool="mcp__treasury__send_usdc"))
    ledger.after(Call("Read", {}, "s1"), Result("ok"))
    log_manual_payment(context, service="Stripe", payee="acct_supplier")
    for query in ("q=lighthouse", f"q={record['tx_hash'][:10]}", "q=1,234.50", "tool=TREASURY"):
        page.goto(f"/payments?{query}")
        expect(page.locator(".totals strong")).to_have_text(["1", "1,234.50 USDC"])
    page.goto("/payments")
    expect(page.locator(".row-link").first).to_have_text("acct_supplier via Stripe")
    fill_inputs(page, q="supplier")
    assert [row["payee"] for row in csv.DictReader(download_text(page, "Export CSV").splitlines())] == ["acct_supplier"]
    page.goto("/activity?tool=TREASURY")
    expect(page.locator(".event .name")).to_have_text(["mcp__treasury__send_usdc"])


def test_home_currency_total_shows_rates_and_unconverted_amounts(page, context, owner_client):
    set_setting(context, "home_currency", "USD")
    for money in ("10 USD", "2.5 USDC", "1 BTC"):
        log_manual_payment(context, money)
    page.goto("/")
    expect(page.locator("#spent-today .converted")).to_have_text("12.50 USD + 1 BTC")
    expect(page.locator("#spent-today .rates")).to_contain_text("1 USDC = 1 USD")
    page.goto("/payments")
    expect(page.locator(".totals .converted")).to_have_text("12.50 USD + 1 BTC")
    page.goto("/spending/service")
    expect(page.locator(".groups .converted")).to_have_text("12.50 USD + 1 BTC")
    for extension, start in (("xlsx", b"PK"), ("ofx", b"OFX"), ("beancount", b"")):
        assert (
            owner_client.get(f"/export/payments.{extension}?currency=USD").raise_for_status().content.startswith(start)
        )


def test_observing_is_announced_and_lists_calls_that_ran(page, ledger):
    page.goto("/budgets")
    page.get_by_role("switch", name="Only observe").click()
    click_button(page, "Only observe")
    expect(page.get_by_text("The guard is not enforcing")).to_be_visible()
    call = make_transfer_call()
    for _ in range(2):
        record_payment(ledger, call)
    click_link(page, "See what it would have stopped")
    expect(page.locator(".item")).to_contain_text("Would be stopped")
    click_link(page, "enforce again")
    page.get_by_role("switch", name="Only observe").click()
    expect(page.get_by_text("The guard is enforcing again")).to_be_visible()
    assert ledger.before(call).verdict == "deny"


def test_revoked_session_is_reported_as_signed_out(page, dashboard):
    replace_tokens(dashboard.home)
    expect(page.get_by_text("You are signed out")).to_be_visible()
    expect(page.get_by_text("isn't answering")).to_be_hidden()


@pytest.mark.parametrize("viewport", [PHONE_VIEWPORT, {"width": 1280, "height": 800}])
def test_menu_does_not_break_words_at_large_text_size(page, viewport):
    page.set_viewport_size(viewport)
    line_counts = page.evaluate("""() => {
        for (const link of document.querySelectorAll("#menu a")) link.style.fontSize = "32px";
        return [...document.querySelectorAll("#menu a span")].map(({ firstChild: text }) => {
            const range = new Range();
            range.setStart(text, 0);
            range.setEnd(text, text.data.split(" ")[0].length);
            return range.getClientRects().length;
        });
    }""")
    assert line_counts == [1] * 6
