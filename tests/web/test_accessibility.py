"""Each page in Chromium: no console error, no serious axe-core violation and no horizontal overflow."""

import pytest

from owl_ledger.cli.demo.sample_data import generate_sample_month
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.web.local_tokens import build_owner_link
from tests.support.browser import assert_accessible
from tests.support.dashboard import HTML_PAYLOAD, PAGE_PATHS, populate_edge_cases, serve_in_process

WIDE, NARROW = {"width": 1280, "height": 800}, {"width": 340, "height": 700}


def populate_sample_month(home):
    context = LedgerContext(home)
    generate_sample_month(context)
    context.close()


@pytest.mark.parametrize(
    ("populate", "viewport", "scheme"),
    [(None, NARROW, "light"), (populate_sample_month, WIDE, "light"), (populate_edge_cases, NARROW, "dark")],
    ids=["empty", "usual", "crowded"],
)
def test_every_page_is_accessible(home, open_page, populate, viewport, scheme):
    if populate:
        populate(home)
    with serve_in_process(home) as dashboard:
        page = open_page(build_owner_link(dashboard.home, dashboard.port), viewport=viewport, color_scheme=scheme)
        for path in PAGE_PATHS:
            assert page.goto(dashboard.url + path).status == 200
            assert page.get_by_text("This is made-up data").count() == (populate is populate_sample_month)
            assert_accessible(page)
        if populate:
            page.goto(f"{dashboard.url}/payments?status=unknown")
            page.locator(".row-link").first.click()
            page.get_by_role("heading", name="Did this go through?").wait_for()
            assert_accessible(page)
        page.close()


def test_sign_in_and_error_pages_are_accessible(dashboard, browser):
    with browser.new_context() as context:
        page = context.new_page()
        assert page.goto(dashboard.url).status == 401
        assert_accessible(page)
        page.get_by_label("Or paste a token").fill(dashboard.tokens.view)
        page.keyboard.press("Enter")
        page.get_by_text("View only").wait_for()
        assert page.goto(f"{dashboard.url}/activity").status == 403
        assert_accessible(page)


def test_agent_text_is_escaped_in_pages(home, open_page):
    populate_edge_cases(home)
    with serve_in_process(home) as dashboard:
        page = open_page(build_owner_link(dashboard.home, dashboard.port))
        for path in (
            "/",
            "/payments",
            "/spending/tool",
            "/review",
            "/activity",
            "/payments/early",
            "/payments/crowd%2F0%3F",
        ):
            page.goto(dashboard.url + path)
            assert HTML_PAYLOAD[:30] in page.inner_text("main"), path
            assert page.locator("main script, main img, [href^=javascript]").count() == 0
            assert "\u202e" not in page.inner_text("main")
        assert "javascript:alert(1)" in page.inner_text(".facts")
        assert page.goto(f"{dashboard.url}/payments/odd").status == 200
        assert page.goto(f"{dashboard.url}/payments?to=2000-01-01").status == 200
        page.close()
