import json
import shutil

import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.receipts import create_checkpoint, create_receipt, load_public_key, verify_receipt
from owl_ledger.model.errors import VerificationError
from tests.support.cli import run_cli
from tests.support.merkle_tree import SIGNER, MemoryTree
from tests.support.tampering import execute_sql, log_named_payment


def test_receipt_verifies_without_a_ledger(populated_home, tmp_path):
    path, key = tmp_path / "receipt", run_cli("key").stdout
    path.write_text(run_cli("receipt", "doubtful").stdout)
    (tmp_path / "key").write_text(key)
    shutil.rmtree(populated_home)
    process = run_cli("verify", "--receipt", path, "--key", key, exit_code=None)
    assert process.returncode == 0
    assert "2.50 USD" in process.stdout
    output = json.loads(run_cli("verify", "--receipt", path, "--key", tmp_path / "key", "--json").stdout)
    assert (output["payment"]["status"], len(output["amendments"])) == ("confirmed", 1)
    assert not populated_home.exists()

    run_cli("verify", "--receipt", path, exit_code=2)
    run_cli("verify", "--receipt", path, "--key", SIGNER.verifier, exit_code=1)
    path.write_text(path.read_text().replace('"2.5"', '"25"'))
    process = run_cli("verify", "--receipt", path, "--key", key, exit_code=None)
    assert (process.returncode, process.stdout) == (1, "")


def test_receipt_contains_only_its_own_payment(populated_home):
    with LedgerClient(populated_home) as ledger:
        for (payment_id,) in execute_sql(populated_home, "SELECT id FROM payments"):
            text = create_receipt(ledger.context, payment_id)
            assert verify_receipt(text, load_public_key(ledger.context)).payment["id"] == payment_id
            output = [
                json.loads(body) for (body,) in execute_sql(populated_home, "SELECT body FROM entries") if body in text
            ]
            assert {entry.get("amends", entry.get("id")) for entry in output} == {payment_id}


@pytest.mark.parametrize(
    "saved", [lambda text: text.replace("\n", "\r\n"), str.strip, "\ufeff{}".format, "\n  {}\n\n".format]
)
def test_notes_verify_with_crlf_bom_or_whitespace(populated_home, tmp_path, saved):
    with LedgerClient(populated_home) as ledger:
        notes = {
            "checkpoint": create_checkpoint(ledger.context),
            "receipt": create_receipt(ledger.context, "last"),
            "key": load_public_key(ledger.context),
        }
    for name, text in notes.items():
        (tmp_path / name).write_bytes(saved(text).encode())
    for name in ("checkpoint", "receipt"):
        run_cli("verify", f"--{name}", tmp_path / name, "--key", tmp_path / "key")


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00", b"hello\n"])
def test_malformed_note_file_is_rejected(populated_home, tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    run_cli("verify", "--checkpoint", tmp_path / "file", exit_code=1)
    run_cli("verify", "--receipt", tmp_path / "file", "--key", SIGNER.verifier, exit_code=1)


def test_receipt_output_escapes_control_characters(home):
    with LedgerClient(home) as ledger:
        log_named_payment(ledger.context, "odd", service={"name": "a\x1b[2J\n  Amount: 9"})
        text, key = create_receipt(ledger.context, "odd"), load_public_key(ledger.context)
    assert "a\\x1b[2J\\n  Amount: 9" in run_cli("verify", "--receipt", "-", "--key", key, stdin=text).stdout


@pytest.mark.parametrize(
    "statement",
    [
        """UPDATE entries SET body = replace(body, '"2.5"', '"25"')""",
        "UPDATE entries SET body = NULL WHERE kind = 'amendment'",
        "DELETE FROM amendments",
        "DELETE FROM nodes",
        "DELETE FROM head",
    ],
)
def test_corrupt_ledger_issues_no_receipt(populated_home, statement):
    execute_sql(populated_home, statement)
    with LedgerClient(populated_home) as ledger, pytest.raises(VerificationError, match="owl verify"):
        create_receipt(ledger.context, "doubtful")


def test_truncated_ledger_issues_no_checkpoint(populated_home):
    execute_sql(populated_home, "DELETE FROM entries WHERE seq > 35")
    process = run_cli("checkpoint", exit_code=None)
    assert (process.returncode, process.stdout) == (1, "")
    assert "No payment has the id 'nothing'" in run_cli("receipt", "nothing", exit_code=1).stderr


@pytest.mark.parametrize(
    "entries",
    [['{"id":"a"}', '{"id":"m","amends":"b"}'], ['{"id":"a"}', '{"id":"b"}'], ['{"entry":"turn"}'], ["[]"], ["{"]],
)
def test_signed_entries_that_are_not_one_payment_are_refused(entries):
    text = MemoryTree(map(str.encode, entries)).create_receipt(*range(len(entries)))
    with pytest.raises(VerificationError, match="not one payment"):
        verify_receipt(text, str(SIGNER.verifier))
