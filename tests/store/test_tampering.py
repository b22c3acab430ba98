"""Each kind of tampering fails verification, which reports its location."""

import json
import shutil
import subprocess

import pytest

from owl_ledger import Call, Result
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.receipts import create_checkpoint, load_public_key
from owl_ledger.proof.tree import hash_leaf
from tests.support.cli import run_cli
from tests.support.tampering import (
    execute_sql,
    find_payment_seq,
    forge_derived_data,
    join_problems,
    log_named_payment,
    make_numbered_transfer,
    populate_ledger,
    rebuild_hash_chain,
    verify_home,
)

EDIT_LAST = """UPDATE entries SET body = replace(body, '"value":"7"', '"value":"1"')"""


def create_trusted_checkpoints(home):
    with LedgerClient(home) as ledger:
        return (create_checkpoint(ledger.context),)


def test_unmodified_ledger_is_valid(populated_home, mirror_path):
    result = verify_home(populated_home)
    assert (result.problems, result.unsigned, result.broken_at) == ([], 0, None)
    assert result.entries == len(execute_sql(populated_home, "SELECT seq FROM entries"))
    assert (result.total, len(mirror_path.read_text().splitlines())) == (7, 9)  # Two lines are amendments.


def test_each_modified_entry_is_reported(populated_home):
    for seq, body in execute_sql(populated_home, "SELECT seq, body FROM entries"):
        execute_sql(populated_home, "UPDATE entries SET body = ? WHERE seq = ?", body[:-1] + " }", seq)
        assert f"Entry {seq} was changed" in join_problems(verify_home(populated_home))
        execute_sql(populated_home, "UPDATE entries SET body = ? WHERE seq = ?", body, seq)


@pytest.mark.parametrize("body", ["NULL", "''", "x'00ff'", "CAST(x'ff' AS TEXT)", "CAST(body AS BLOB)", "'[]'", "7"])
def test_entry_body_of_any_type_is_reported(populated_home, body):
    seq = find_payment_seq(populated_home, "last")
    execute_sql(populated_home, f"UPDATE entries SET body = {body} WHERE seq = ?", seq)
    problem = verify_home(populated_home).problems[0]
    assert (problem.check, problem.entry, problem.repairable) == ("entries", seq, False)


def test_a_problem_names_the_payment_by_its_id(populated_home):
    execute_sql(populated_home, EDIT_LAST)
    assert verify_home(populated_home).problems[0].message.endswith("Payment: 'last'.")


@pytest.mark.parametrize(
    ("change", "place"),
    [("UPDATE head SET checkpoint = CAST(x'ff' AS TEXT)", "head"), ("ALTER TABLE payments DROP amended", "payments")],
)
def test_malformed_row_is_reported(populated_home, change, place):
    execute_sql(populated_home, change)
    assert f"table {place}" in join_problems(verify_home(populated_home))


def test_mirror_locates_entry_modified_with_its_hash(populated_home):
    seq = find_payment_seq(populated_home, "last")
    execute_sql(populated_home, EDIT_LAST)
    ((body,),) = execute_sql(populated_home, "SELECT body FROM entries WHERE seq = ?", seq)
    execute_sql(populated_home, "UPDATE entries SET leaf = ? WHERE seq = ?", hash_leaf(body.encode()), seq)
    messages = join_problems(verify_home(populated_home))
    assert "don't match the signed checkpoint" in messages
    assert f"line 9 (entry {seq})" in messages


def test_full_rewrite_without_the_key_fails(populated_home):
    execute_sql(populated_home, EDIT_LAST)
    forge_derived_data(populated_home, sign=False)
    assert [problem.check for problem in verify_home(populated_home).problems] == ["tree"]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("DELETE FROM entries WHERE seq >= 30", "has 30 entries, but was signed at"),
        ("DELETE FROM entries", "has 0 entries, but was signed at"),
        ("DELETE FROM entries WHERE seq = 5", "Entry 5 is missing"),
        ("UPDATE entries SET seq = 1e15 WHERE seq = 7", "Entry 7 is missing"),
        ("UPDATE entries SET seq = -1 WHERE seq = 7", "Entry 0 is missing"),
        ("UPDATE entries SET body = NULL WHERE seq = 3", "text of entry 3 was removed"),
        ("DELETE FROM head", "checkpoint is missing"),
        ("UPDATE head SET checkpoint = ''", "checkpoint is missing"),
        ("UPDATE head SET checkpoint = replace(checkpoint, char(10) || '4', char(10) || '3')", "doesn't match"),
        ("DROP TABLE head", "no such table: head"),
        ("DROP TABLE entries", "no such table: entries"),
        ("PRAGMA user_version = 0", "format number was erased"),
    ],
)
def test_unrepairable_corruption_recommends_restore(populated_home, statement, message):
    execute_sql(populated_home, statement)
    result = verify_home(populated_home)
    assert message in join_problems(result)
    assert "owl restore" in result.advice


def test_swapped_entries_are_reported(populated_home):
    first, second = execute_sql(
        populated_home, "SELECT kind, body, leaf FROM entries WHERE seq IN (29, 30) ORDER BY seq"
    )
    for seq, row in ((29, second), (30, first)):
        execute_sql(populated_home, "UPDATE entries SET kind = ?, body = ?, leaf = ? WHERE seq = ?", *row, seq)
    assert "Entries 16 to 31 don't match" in join_problems(verify_home(populated_home))


@pytest.mark.parametrize("kind", ["payment", "activity"])
def test_unsigned_payment_is_reported(populated_home, kind):
    size, body = verify_home(populated_home).entries, '{"id":"forged"}'
    execute_sql(populated_home, "INSERT INTO entries VALUES (?, ?, ?, ?)", size, kind, body, hash_leaf(body.encode()))
    assert f"Entry {size} (payment) lies past the checkpoint" in join_problems(verify_home(populated_home))


def test_unsigned_activity_is_counted_and_hashed(populated_home):
    ledger = LedgerClient(populated_home)
    ledger.after(Call("Read", {"path": "a"}), Result("text"))
    ledger.close(sign=False)
    result = verify_home(populated_home)
    assert (result.valid, result.unsigned) == (True, 1)
    execute_sql(
        populated_home, "UPDATE entries SET body = replace(body, 'text', 'else') WHERE seq = ?", result.entries - 1
    )
    assert f"Entry {result.entries - 1} was changed" in join_problems(verify_home(populated_home))


@pytest.mark.parametrize("content", [None, b"", b"not a database" * 500])
def test_deleted_or_overwritten_database_is_reported(populated_home, content):
    (populated_home / "ledger.db").unlink()
    if content is not None:
        (populated_home / "ledger.db").write_bytes(content)
    assert "ledger.db" in join_problems(verify_home(populated_home))
    assert (populated_home / "ledger.db").exists() == (content is not None)


def modify_line(lines, number):
    return [*lines[:number], lines[number].replace('"timestamp":"2', '"timestamp":"1'), *lines[number + 1 :]]


FILE_TAMPERINGS = {
    "first edited": (lambda lines: modify_line(lines, 0), "differs from the ledger at line 1 ", 1, 7),
    "last edited": (lambda lines: modify_line(lines, 8), "differs from the ledger at line 9 ", 8, 7),
    "tail cut": (lambda lines: lines[:6], "was cut: it ends before line 7 ", 6, 6),
    "emptied": (lambda lines: [], "was cut: it ends before line 1 ", 0, 0),
    "fresh chain": (lambda lines: list(rebuild_hash_chain(modify_line(lines, 2))), "at line 3 ", 2, 7),
    "reordered": (lambda lines: [lines[0], lines[2], lines[1], *lines[3:]], "at line 2 ", 1, 7),
    "one removed": (lambda lines: lines[:3] + lines[4:], "at line 4 ", 3, 6),
    "one added": (lambda lines: list(rebuild_hash_chain([*lines, lines[1]])), "From line 10 on", 9, 8),
    "not JSON": (lambda lines: [*lines[:4], "{", *lines[5:]], "at line 5 ", 4, 7),
}


@pytest.mark.parametrize("name", FILE_TAMPERINGS)
def test_modified_mirror_is_reported(populated_home, mirror_path, name):
    change, message, broken_at, total = FILE_TAMPERINGS[name]
    mirror_path.write_text("".join(f"{line}\n" for line in change(mirror_path.read_text().splitlines())))
    result = verify_home(populated_home)
    assert message in join_problems(result)
    assert (result.broken_at, result.total) == (broken_at, total)
    assert "owl repair" in result.advice


def test_deleted_or_truncated_mirror_is_reported(populated_home, mirror_path):
    mirror_path.write_bytes(mirror_path.read_bytes()[:-1])
    assert "ends before line 9" in join_problems(verify_home(populated_home))
    mirror_path.unlink()
    assert "ends before line 1" in join_problems(verify_home(populated_home))


def test_loss_of_unsynced_lines_passes_verification(populated_home, mirror_path):
    synced_length = mirror_path.stat().st_size
    with LedgerClient(populated_home) as ledger:
        log_named_payment(ledger.context, "unsynced")
        complete_bytes = mirror_path.read_bytes()
        for length in (synced_length, synced_length + 40, len(complete_bytes) - 1):
            mirror_path.write_bytes(complete_bytes[:length])
            assert verify_home(populated_home).valid
        mirror_path.write_bytes(complete_bytes[: synced_length - 1])
        assert not verify_home(populated_home).valid


def test_verify_commands_exit_1_with_location_and_remediation(populated_home):
    execute_sql(populated_home, EDIT_LAST)
    seq = find_payment_seq(populated_home, "last")
    process, as_json = run_cli("verify", exit_code=None), run_cli("verify", "--json", exit_code=None)
    assert (process.returncode, as_json.returncode) == (1, 1)
    assert f"entries: Entry {seq} was changed" in process.stdout
    assert "owl restore" in process.stdout
    assert json.loads(as_json.stdout)["problems"][0]["entry"] == seq
    script = subprocess.run(["query-log.sh", "--verify"], capture_output=True)
    assert (script.returncode, json.loads(script.stdout)) == (1, {"valid": False, "brokenAt": 8, "total": 7})


@pytest.mark.parametrize("names", [["signing.key"], ["signing.pub"], ["signing.key", "signing.pub"]])
def test_replaced_key_is_reported(populated_home, tmp_path, names):
    populate_ledger(tmp_path / "other")
    for name in names:
        shutil.copy(tmp_path / "other" / name, populated_home / name)
    assert "key" in {problem.check for problem in verify_home(populated_home).problems}
    forge_derived_data(populated_home, sign=True)
    assert "key" in {problem.check for problem in verify_home(populated_home).problems}


def test_replaced_ledger_fails_against_trusted_inputs(populated_home):
    trusted_checkpoints, key = (
        create_trusted_checkpoints(populated_home),
        load_public_key(LedgerClient(populated_home).context),
    )
    shutil.rmtree(populated_home)
    assert "no entries" in join_problems(verify_home(populated_home, checkpoints=trusted_checkpoints))
    populate_ledger(populated_home)
    assert verify_home(populated_home).valid
    assert "not the key that you gave" in join_problems(verify_home(populated_home, key=key))
    assert "not signed by the key" in join_problems(verify_home(populated_home, checkpoints=trusted_checkpoints))


def test_appended_ledger_extends_trusted_checkpoints(populated_home):
    trusted_checkpoints = create_trusted_checkpoints(populated_home)
    assert create_trusted_checkpoints(populated_home) == trusted_checkpoints
    with LedgerClient(populated_home) as ledger:
        log_named_payment(ledger.context, "later")
    assert verify_home(
        populated_home, checkpoints=trusted_checkpoints + create_trusted_checkpoints(populated_home)
    ).valid


def test_trusted_checkpoint_detects_rollback(populated_home, tmp_path):
    older = shutil.copytree(populated_home, tmp_path / "older")
    with LedgerClient(populated_home) as ledger:
        log_named_payment(ledger.context, "later")
    assert verify_home(older).valid
    assert "rolled back" in join_problems(verify_home(older, checkpoints=create_trusted_checkpoints(populated_home)))


def test_trusted_checkpoint_detects_signed_rewrite(populated_home):
    trusted_checkpoints = create_trusted_checkpoints(populated_home)
    execute_sql(populated_home, EDIT_LAST)
    forge_derived_data(populated_home, sign=True)
    assert verify_home(populated_home).valid
    assert "history was rewritten" in join_problems(verify_home(populated_home, checkpoints=trusted_checkpoints))


@pytest.mark.parametrize("spared", [0, 1], ids=["with the anchor", "without it"])
def test_trusted_checkpoint_detects_payment_marked_as_archived(populated_home, spared):
    trusted_checkpoints = create_trusted_checkpoints(populated_home)
    size = verify_home(populated_home).entries
    span = [find_payment_seq(populated_home, "last"), size - spared]
    execute_sql(populated_home, "UPDATE entries SET kind = 'activity', body = NULL WHERE seq >= ? AND seq < ?", *span)
    body = json.dumps({"entry": "clear", "spans": [span], "sha256": "", "archive": None}, separators=(",", ":"))
    execute_sql(populated_home, "INSERT INTO entries VALUES (?, 'clear', ?, ?)", size, body, b"")
    forge_derived_data(populated_home, sign=True)
    assert verify_home(populated_home).valid
    assert "more than activity was cleared" in join_problems(
        verify_home(populated_home, checkpoints=trusted_checkpoints)
    )


@pytest.mark.parametrize("statement", [EDIT_LAST, "DELETE FROM entries WHERE seq >= 35", "DELETE FROM head"])
def test_later_writes_never_mask_corruption(populated_home, statement):
    execute_sql(populated_home, statement)
    with LedgerClient(populated_home) as ledger:
        ledger.before(make_numbered_transfer(20))
        ledger.after(make_numbered_transfer(20), Result({"status": "success"}))
        ledger.end_turn()
    assert not verify_home(populated_home).problems[0].repairable
