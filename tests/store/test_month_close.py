"""`owl close` and `owl verify --bundle`."""

import json
import shutil
import zipfile
from datetime import UTC, datetime

import pytest

from owl_ledger import Ledger, LedgerError
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.month_close import close_month
from owl_ledger.ledger.queries import get_entry_count
from owl_ledger.reports.bundle import writer
from owl_ledger.reports.bundle.verifier import verify_bundle
from tests.support.builders import list_payments, log_manual_payment, record_payment
from tests.support.cli import invoke_cli, run_cli
from tests.support.tampering import verify_home

MARCH_TIME = datetime(2026, 3, 15, tzinfo=UTC).timestamp()
PROMPT = "renew the confidential licence"


def log_payment_at(timestamp, money="1 USD", **fields):
    with LedgerContext() as context:
        return log_manual_payment(context, money, timestamp=timestamp, **fields)


def read_members(path):
    with zipfile.ZipFile(path) as bundle:
        return {name: bundle.read(name) for name in bundle.namelist()}


def run_json(*arguments):
    return json.loads(invoke_cli(*arguments, "--json").stdout)


@pytest.fixture
def march(home):
    """A month in five currencies, in a zone where two payments fall in another month than in UTC."""
    invoke_cli("config", "set", "timezone", "America/Los_Angeles")
    log_payment_at("2026-03-01T03:00:00Z", "1000 USD")
    log_payment_at("2026-04-01T03:00:00Z", "49.90 USD")
    log_payment_at("2026-03-01", "20 EUR")
    log_payment_at("2026-03-31", "5000 JPY")
    log_payment_at("2026-03-10T12:00:00Z", "0.5 BTC")
    log_payment_at("2026-03-11T12:00:00Z", "7 USD", status="unverified", id="unresolved")
    log_payment_at("2026-03-12T12:00:00Z", "3 USD", status="unverified", id="amended")
    invoke_cli("resolve", "amended", "--paid", "--amount", "4 USD")
    with Ledger(clock=lambda: MARCH_TIME) as ledger:
        ledger.prompt("s1", PROMPT)
        record_payment(ledger)


@pytest.fixture
def bundle_path(march, tmp_path):
    invoke_cli("close", "2026-03", "-o", tmp_path / "march.zip", "--in", "USD")
    return tmp_path / "march.zip"


@pytest.fixture
def key(march):
    return invoke_cli("key").stdout


def test_bundle_has_the_totals_of_the_summary(store, march, key, home, tmp_path, monkeypatch):
    closed = run_json("close", "2026-03", "-o", tmp_path / "march.zip", "--in", "USD")
    summary = run_json("spend", "summary", "--from", "2026-03-01", "--to", "2026-03-31", "--in", "USD")
    assert closed["totals"] == {"USD": "53.9", "EUR": "20", "JPY": "5000", "BTC": "0.5", "USDC": "5"}
    assert [item["id"] for item in closed["unresolved"]] == ["unresolved"]
    assert verify_home(home).valid
    monkeypatch.delenv("OWL_DATABASE_URL", raising=False)
    shutil.rmtree(home)
    verified = json.loads(run_cli("verify", "--bundle", tmp_path / "march.zip", "--key", key, "--json").stdout)
    assert (verified["totals"], verified["converted"]) == (summary["totals"], summary["converted"])
    assert verified["converted"]["unconverted"] == {"BTC": "0.5"}
    assert "1 rows" in verified["not_proven"][-1]
    assert not home.exists()


def test_bundle_has_prompts_only_on_request(bundle_path, key, home):
    seed = (home / "signing.key").read_bytes().split()[1]
    content = b"".join(read_members(bundle_path).values())
    assert (PROMPT.encode() in content, seed in content) == (False, False)
    invoke_cli("close", "2026-03", "-o", bundle_path, "--force", "--with-prompts")
    assert PROMPT.encode() in read_members(bundle_path)["rows.jsonl"]
    assert verify_bundle(str(bundle_path), key).undisclosed_count == 0


TAMPERINGS = {
    "changed row": ("rows.jsonl", lambda lines: [line.replace(b'"49.9"', b'"4.99"') for line in lines]),
    "added row": ("rows.jsonl", lambda lines: [*lines, lines[0]]),
    "removed row": ("rows.jsonl", lambda lines: lines[1:]),
    "changed statement": ("statement.html", lambda lines: [*lines, b"<p>Paid in full</p>"]),
    "changed total": ("closing.json", lambda lines: [lines[0].replace(b'"53.9"', b'"5.39"')]),
    "removed proof": ("proofs.jsonl", lambda lines: lines[:-1]),
    "added proof": ("proofs.jsonl", lambda lines: [*lines, lines[-1]]),
    "malformed proof": ("proofs.jsonl", lambda lines: [b"[]\n", *lines[1:]]),
    "changed checkpoint": ("checkpoint.txt", lambda lines: [lines[0], b"1\n", *lines[2:]]),
    "added file": ("extra-rows.jsonl", lambda lines: [b"{}"]),
}


def test_each_tampering_fails_verification(bundle_path, key):
    members = read_members(bundle_path)
    for name, modify_lines in TAMPERINGS.values():
        content = b"".join(modify_lines(members.get(name, b"").splitlines(keepends=True)))
        assert content != members.get(name)
        with zipfile.ZipFile(bundle_path, "w") as bundle:
            for member_name, data in (members | {name: content}).items():
                bundle.writestr(member_name, data)
        with pytest.raises(LedgerError):
            verify_bundle(str(bundle_path), key)
    bundle_path.write_bytes(bundle_path.read_bytes()[:500])
    assert "not a complete zip" in run_cli("verify", "--bundle", bundle_path, "--key", key, exit_code=1).stderr


@pytest.mark.parametrize(
    ("field", "value", "cause"), [("payee", "other", "differs from its ledger entries"), ("date", "", "signed totals")]
)
def test_signed_rows_must_agree_with_entries_and_totals(march, key, tmp_path, monkeypatch, field, value, cause):
    build_row = writer.build_row
    monkeypatch.setattr(writer, "build_row", lambda record: build_row(record) | {field: value})
    invoke_cli("close", "2026-03", "-o", tmp_path / "forged.zip", "--in", "USD")
    with pytest.raises(LedgerError, match=cause):
        verify_bundle(str(tmp_path / "forged.zip"), key)


def test_closed_month_refuses_manual_changes_until_reopened(bundle_path):
    changes = [
        lambda: log_payment_at("2026-04-01T03:00:00Z"),
        lambda: invoke_cli("spend", "edit", "amended", "--amount", "9 USD", "--reason", "typo"),
        lambda: invoke_cli("spend", "edit", april["id"], "--date", "2026-03-20", "--reason", "typo"),
    ]
    april = log_payment_at("2026-04-01")
    for apply_change in changes:
        with pytest.raises(LedgerError, match="2026-03 is closed"):
            apply_change()
    invoke_cli("close", "2026-03", "--reopen", "--reason", "missing invoice")
    for apply_change in changes:
        apply_change()
    assert not any(record.get("adjustment") for record in list_payments())


def test_late_payment_is_recorded_as_an_adjustment(bundle_path, home):
    with Ledger(clock=lambda: MARCH_TIME + 60) as ledger:
        late = record_payment(ledger)
    with Ledger() as ledger:
        record_payment(ledger)
    invoke_cli("resolve", "unresolved", "--paid")
    adjusted = {record["id"]: record["adjustment"] for record in list_payments() if "adjustment" in record}
    assert adjusted == {late["id"]: "2026-03", "unresolved": "2026-03"}
    assert verify_home(home).valid


def test_concurrent_payment_in_the_month_is_a_conflict(march):
    with LedgerContext() as context:
        entry_count = get_entry_count(context)
        log_payment_at("2026-04-20")
        close_month(context, "2026-02", {}, entry_count)
        with pytest.raises(LedgerError, match="changed while"):
            close_month(context, "2026-04", {}, entry_count)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["March"], "write it as 2026-03"),
        (["2999-01"], "has not started"),
        (["2026-03", "-o", "absent/march.zip"], "No such file"),
        (["2026-03", "--in", "dollars"], "currency"),
        (["2026-03", "--reopen"], "is not closed"),
    ],
)
def test_invalid_request_locks_nothing(march, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LedgerError, match=cause):
        invoke_cli("close", *arguments)
    assert list(tmp_path.iterdir()) == []
    assert "adjustment" not in log_payment_at("2026-03-05")
