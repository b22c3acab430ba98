"""Verification modifies no ledger file and reports no false positive."""

import json
import os
import shutil
import subprocess
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from owl_ledger import Call, LedgerError, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.archival import archive_activity
from owl_ledger.ledger.manual_entry import log_payment
from owl_ledger.ledger.receipts import create_checkpoint, create_receipt, load_public_key, verify_receipt
from owl_ledger.ledger.review import resolve_payment
from owl_ledger.ledger.verification import load_last_verification
from owl_ledger.model.money import Money
from owl_ledger.store.home import Home
from tests.support.cli import run_cli
from tests.support.requirements import require_available
from tests.support.tampering import execute_sql, join_problems, record_numbered_payment, verify_home


def read_ledger_files(home):
    names = ("ledger.db", "signing.key", "signing.pub", "data/transactions.jsonl")
    return {name: (home / name).read_bytes() for name in names}


def test_verify_without_a_ledger_creates_no_files(home):
    run_cli("verify")
    assert not home.exists()


def test_verify_writes_only_its_result_file(populated_home, mirror_path):
    assert load_last_verification(Home(populated_home)) is None
    assert verify_home(populated_home).valid
    assert load_last_verification(Home(populated_home)).valid
    mirror_path.write_bytes(mirror_path.read_bytes()[:700])
    before = read_ledger_files(populated_home)
    assert not verify_home(populated_home).valid
    assert read_ledger_files(populated_home) == before
    assert "was cut" in load_last_verification(Home(populated_home)).problem


@pytest.mark.parametrize("content", ["", "[]", '{"at":1}', "\xff"])
def test_corrupt_result_file_loads_as_none(populated_home, content):
    (populated_home / "verified.json").write_text(content)
    assert load_last_verification(Home(populated_home)) is None


def test_a_copy_needs_only_the_public_key(populated_home, tmp_path):
    copy = shutil.copytree(populated_home, tmp_path / "a copy?", ignore=shutil.ignore_patterns("signing.key"))
    process = run_cli("verify", home=copy, exit_code=None)
    assert process.returncode == 0
    assert "signing.key is not here" in process.stdout
    key = run_cli("key", home=copy).stdout
    (copy / "signing.pub").unlink()
    assert "signing.pub can't be read" in join_problems(verify_home(copy))
    assert verify_home(copy, key=key).valid


def test_copy_verifies_on_a_read_only_filesystem(populated_home, tmp_path):
    require_available(
        shutil.which("unshare") and not subprocess.run(["unshare", "-rm", "true"]).returncode, "mount namespaces"
    )
    copy = shutil.copytree(populated_home, tmp_path / "a copy?#%")
    script = 'mount --bind -o ro "$OWL_HOME" "$OWL_HOME" && owl verify'
    assert not subprocess.run(
        ["unshare", "-rm", "sh", "-c", script], env=os.environ | {"OWL_HOME": str(copy)}
    ).returncode


def test_newer_format_raises_upgrade_error(populated_home):
    execute_sql(populated_home, "PRAGMA user_version = 99")
    with pytest.raises(LedgerError, match="upgrade"):
        verify_home(populated_home)


def test_verify_checks_archives(populated_home, tmp_path):
    with LedgerClient(populated_home) as ledger:
        trusted_checkpoints = (create_checkpoint(ledger.context),)
        archive = archive_activity(ledger.context, "2026-05-28T20:27:10Z").archive
        record_numbered_payment(ledger, 50)
        assert archive_activity(ledger.context, purge=True).calls
    assert verify_home(populated_home, checkpoints=trusted_checkpoints).valid
    moved = tmp_path / "moved.jsonl"
    shutil.move(archive, moved)
    run_cli("verify", "--archive", moved)
    lines = moved.read_text().splitlines(keepends=True)
    for changed, message in [
        ([*lines[:2], lines[2].replace("2026", "2025"), *lines[3:]], "Line 3 of the archive"),
        ([*lines, "junk\n"], f"Line {len(lines) + 1} of the archive"),
        (lines[1:], "lines were changed or removed"),
    ]:
        moved.write_text("".join(changed))
        process = run_cli("verify", "--archive", moved, exit_code=None)
        assert (process.returncode, message in process.stdout) == (1, True)
    shutil.move(moved, archive)
    assert "ledger itself is intact" in verify_home(populated_home).advice


UNUSUAL_TEXT = st.text(st.characters(exclude_categories=()), max_size=12) | st.sampled_from(["\0", "\ud800", "x" * 300])
UNUSUAL_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.decimals(allow_nan=False, allow_infinity=False) | UNUSUAL_TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(UNUSUAL_TEXT, inner, max_size=2),
    max_leaves=3,
) | st.sampled_from([Decimal("1.50"), Decimal("1E+2"), 10**30])


def test_arbitrary_values_pass_verification(home):
    ledger = LedgerClient(home)

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(
        UNUSUAL_TEXT,
        UNUSUAL_VALUES,
        st.sampled_from(["skill", "session_key", "tool_name", "user_request", "agent", "other"]),
    )
    def record(text, value, field):
        ledger.prompt(text, text)
        ledger.after(Call(text, {"wallet": value, "chain": text}, text), Result(value))
        fields = {
            "service": {"name": f"a{text}"},
            "amount": {"value": "1.10", "currency": "USD"},
            "status": "unverified",
        }
        try:
            payment_id = log_payment(ledger.context, fields | {"context": {field: value}})["id"]
        except LedgerError:
            return
        if len(text) % 2:
            resolve_payment(ledger.context, payment_id, True, Money(Decimal("0.10"), "EUR"))
        assert (
            verify_receipt(create_receipt(ledger.context, payment_id), load_public_key(ledger.context)).payment["id"]
            == payment_id
        )

    with ledger:
        record()
    result = verify_home(home)
    assert (result.problems, result.total > 30) == ([], True)


def test_row_check_spans_multiple_blocks(home):
    with LedgerClient(home) as ledger:
        for number in range(200):
            record_numbered_payment(ledger, number)
    assert json.loads(run_cli("verify", "--json").stdout)["total"] == 200
    ((seq,),) = execute_sql(home, "SELECT min(payment) FROM memory WHERE payment > 600")
    execute_sql(home, "DELETE FROM memory WHERE payment = ?", seq)
    assert [problem.entry for problem in verify_home(home).problems] == [seq]
