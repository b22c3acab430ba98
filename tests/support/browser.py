"""Playwright actions that the dashboard tests share."""

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

expect.set_options(timeout=20_000)
PHONE_VIEWPORT = {"width": 360, "height": 740}


def click_button(locator, name):
    locator.get_by_role("button", name=name, exact=True).first.click()


def click_link(page, name):
    page.get_by_role("link", name=name).first.click()


def fill_inputs(page, **fields):
    for name, value in fields.items():
        page.locator(f"[name^={name}]:visible").fill(value)


def download_text(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=name).or_(page.get_by_role("button", name=name)).first.click()
    return download.value.path().read_text()


def assert_accessible(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url
    violations = Axe().run(page).response["violations"]
    serious = [
        (violation["id"], violation["nodes"][0]["html"])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
    ]
    assert serious == [], page.url
