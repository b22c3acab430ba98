import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.policy import get_budget_status
from owl_ledger.ledger.settings_editor import set_setting, update_setting
from owl_ledger.model.errors import ConfigurationError
from tests.support.cli import run_cli


@pytest.fixture
def context():
    with LedgerContext() as context:
        yield context


def test_set_timezone_preserves_comments_and_appends_entry(context, home):
    run_cli("budget", "set", "5", "USDC", "--per", "day")
    (home / "config.toml").write_text('# Mine.\ntimezone = "UTC"  # At home.\n')
    run_cli("config", "set", "timezone", "Asia/Tokyo")
    assert (home / "config.toml").read_text() == '# Mine.\ntimezone = "Asia/Tokyo"  # At home.\n'
    assert get_budget_status(context)[0]["starts"].endswith("T15:00:00.000Z")
    entry = json.loads(context.db.fetch_all("SELECT body FROM entries WHERE kind = 'owner' ORDER BY seq")[-1][0])
    assert (entry["action"], entry["name"], entry["value"]) == ("setting", "timezone", "Asia/Tokyo")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("timezone", "Mars/Olympus", "not a time zone"),
        ("timezone", "../../etc/passwd", "not a time zone"),
        ("timezone", "Europe", "not a time zone"),
        ("community_patterns", "yes", "true or false"),
        ("public_url", "https://owl.example/path", "an origin"),
        ("home_currency", "US DOLLARS", "currency code"),
        ("colour", "red", "not a setting"),
    ],
)
def test_bad_value_changes_nothing(context, home, name, value, cause):
    with pytest.raises(ConfigurationError, match=cause):
        set_setting(context, name, value)
    assert not (home / "config.toml").exists()


def test_set_replaces_invalid_value_and_reports_syntax_error_line(home):
    home.mkdir()
    (home / "config.toml").write_text('timezone = "Nowhere"\n')
    run_cli("config", "set", "timezone", "UTC")
    run_cli("config", "set", "repeat_tools", "a", "b,c")
    run_cli("config", "set", "clawrouter_log", "off")
    settings = json.loads(run_cli("config", "show", "--json").stdout)
    assert (settings["timezone"], settings["repeat_tools"], settings["clawrouter_log"]) == (
        "UTC",
        ["a", "b", "c"],
        False,
    )
    (home / "config.toml").write_text("\ntimezone = UTC\n")
    assert "line 2" in run_cli("config", "set", "timezone", "UTC", exit_code=1).stderr
    assert (home / "config.toml").read_text() == "\ntimezone = UTC\n"


def test_concurrent_updates_are_all_applied(context):
    def add_tool(name):
        thread_context = LedgerContext()
        update_setting(thread_context, "repeat_tools", lambda old: [*old, name])
        thread_context.close()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_tool, "abcdefgh"))
    assert sorted(context.load_settings().repeat_tools) == list("abcdefgh")


def test_decision_settings_apply_to_every_home_of_one_database(postgres, monkeypatch, tmp_path):
    monkeypatch.setenv("OWL_DATABASE_URL", postgres.create_schema())
    run_cli("config", "set", "repeat_tools", "price_feed")
    with LedgerContext(tmp_path / "second-server") as context:
        assert context.load_settings().repeat_tools == ("price_feed",)
