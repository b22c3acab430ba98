import re
import shutil

import pytest

from owl_ledger import Ledger
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.web.local_tokens import build_owner_link
from tests.support.dashboard import serve_in_process
from tests.support.requirements import require_available


@pytest.fixture
def ledger(home):
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def context(home):
    with LedgerContext() as context:
        yield context


@pytest.fixture
def dashboard(home):
    with serve_in_process(home) as served:
        yield served
    assert (home / "dashboard.log").read_text() == ""


@pytest.fixture
def owner_client(dashboard):
    with dashboard.create_client(dashboard.tokens.owner) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    program = require_available(shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright:
        # Only loopback resolves.
        resolver_rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=program, args=[resolver_rules])


@pytest.fixture
def open_page(browser):
    """Opens a link in a new browser profile. Any console error or dialog fails the test."""
    contexts, errors = [], []

    def open_link(link, **settings):
        contexts.append(browser.new_context(**settings))
        page = contexts[-1].new_page()
        # Chromium logs a rejected form or sign-in as a console error.
        page.on(
            "console",
            lambda message: re.search("status of (400|401|409|410)", message.text) or errors.append(message.text),
        )
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.goto(link)
        return page

    yield open_link
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def page(dashboard, open_page):
    return open_page(build_owner_link(dashboard.home, dashboard.port), base_url=dashboard.url)
