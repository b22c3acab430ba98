import json
from pathlib import Path

import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.receipts import create_checkpoint
from tests.support.cli import run_cli
from tests.support.tampering import (
    execute_sql,
    forge_derived_data,
    join_problems,
    make_numbered_result,
    make_numbered_transfer,
    record_numbered_payment,
    verify_home,
)


def test_repair_rewrites_mirror_and_retains_corrupt_copy(populated_home, mirror_path):
    with LedgerClient(populated_home) as ledger:
        trusted_checkpoints = (create_checkpoint(ledger.context),)
    valid_bytes = mirror_path.read_bytes()
    mirror_path.write_bytes(corrupt_bytes := valid_bytes.replace(b'"value":"7"', b'"value":"1"'))
    execute_sql(populated_home, "UPDATE totals SET amount = '0'")
    process = run_cli("repair", "--json", exit_code=None)
    assert (process.returncode, process.stderr) == (0, "")
    backup_directory = Path(json.loads(process.stdout)["kept_in"])
    assert (mirror_path.read_bytes(), mirror_path.stat().st_mode & 0o777) == (valid_bytes, 0o600)
    assert (backup_directory / "transactions.jsonl").read_bytes() == corrupt_bytes
    assert execute_sql(backup_directory, "SELECT DISTINCT amount FROM totals") == [("0",)]
    assert verify_home(populated_home, checkpoints=trusted_checkpoints).valid
    assert "Repaired at" in run_cli("verify").stdout


def test_rebuilt_mirror_detects_later_truncation(populated_home, mirror_path):
    valid_bytes = mirror_path.read_bytes()
    mirror_path.unlink()
    run_cli("repair")
    assert mirror_path.read_bytes() == valid_bytes
    mirror_path.write_bytes(valid_bytes[:-5])
    assert not verify_home(populated_home).valid


def test_repair_does_not_modify_a_valid_ledger(populated_home):
    entries = verify_home(populated_home).entries
    assert "Nothing to repair" in run_cli("repair").stdout
    assert (verify_home(populated_home).entries, (populated_home / "damaged").exists()) == (entries, False)


@pytest.mark.parametrize("flags", [[], ["--accept-unsigned"]])
@pytest.mark.parametrize("thorough", [False, True])
def test_repair_never_signs_a_modified_entry(populated_home, mirror_path, thorough, flags):
    execute_sql(populated_home, """UPDATE entries SET body = replace(body, '"value":"7"', '"value":"1"')""")
    if thorough:
        forge_derived_data(populated_home, sign=False)
    before = (
        mirror_path.read_bytes(),
        execute_sql(populated_home, "SELECT * FROM head"),
        verify_home(populated_home).problems,
    )
    process = run_cli("repair", *flags, exit_code=None)
    assert (process.returncode, "Nothing was repaired" in process.stderr) == (1, True)
    assert (
        mirror_path.read_bytes(),
        execute_sql(populated_home, "SELECT * FROM head"),
        verify_home(populated_home).problems,
    ) == before


def test_unsigned_payment_requires_accept_unsigned(populated_home, tmp_path):
    signed_count = verify_home(populated_home).entries
    (populated_home / "signing.key").rename(tmp_path / "key")
    with LedgerClient(populated_home) as ledger:
        assert ledger.after(make_numbered_transfer(40), make_numbered_result(40))
    assert "signing key" in run_cli("repair", "--accept-unsigned", exit_code=1).stderr
    (tmp_path / "key").rename(populated_home / "signing.key")
    assert "lies past the checkpoint" in join_problems(verify_home(populated_home))
    assert "--accept-unsigned" in run_cli("repair", exit_code=1).stderr
    assert not verify_home(populated_home).valid

    run_cli("repair", "--accept-unsigned")
    with LedgerClient(populated_home) as ledger:
        record_numbered_payment(ledger, 41)
    assert f"accepted entries {signed_count} to {signed_count + 1} unsigned" in run_cli("verify").stdout
