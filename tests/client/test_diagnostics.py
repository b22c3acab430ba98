import sys

import pytest

from owl_ledger import Ledger
from owl_ledger.ledger import tool_calls
from owl_ledger.ledger.worker_launcher import find_start_failure
from owl_ledger.log import list_logged_errors
from owl_ledger.store.home import Home
from tests.support.builders import make_transfer_call, record_payment


def test_internal_error_is_logged_without_its_message(home, monkeypatch, caplog, capsys):
    monkeypatch.setattr(tool_calls, "admit_call", lambda *_: {}["private" + "-value"])
    with Ledger() as ledger:
        assert ledger.before(make_transfer_call()).verdict == "deny"
    (line,) = list_logged_errors(str(home))
    assert "KeyError at" in line and "client/backend.py" in line
    assert "private-value" not in line + caplog.text + capsys.readouterr().err


@pytest.mark.parametrize(("executable", "expected"), [("/missing/python", "FileNotFoundError"), ("false", "exited")])
def test_worker_start_failure_is_reported(home, monkeypatch, executable, expected):
    home.mkdir()
    (home / "config.toml").write_text('alert_urls = ["unset://"]')
    monkeypatch.setattr(sys, "executable", executable)
    with Ledger() as ledger:
        record_payment(ledger)
    assert expected in find_start_failure(Home())
