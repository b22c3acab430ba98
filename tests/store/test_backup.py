import io
import shutil
import subprocess
import tarfile

import pytest

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.ledger.archival import archive_activity
from owl_ledger.ledger.backup import create_backup, restore_backup
from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.receipts import create_checkpoint
from owl_ledger.model.errors import LedgerError
from owl_ledger.store.home import Home
from tests.support.cli import run_cli
from tests.support.tampering import (
    execute_sql,
    make_numbered_transfer,
    record_numbered_payment,
    verify_home,
)


@pytest.fixture
def backup_path(populated_home, tmp_path):
    create_backup(LedgerContext(populated_home), str(tmp_path / "backup.tar"))
    return tmp_path / "backup.tar"


def test_restored_ledger_is_identical_and_writable(populated_home, mirror_path, tmp_path):
    (populated_home / "config.toml").write_text("# mine\n")
    (populated_home / "rules").mkdir(0o700)
    (populated_home / "rules/shop.toml").write_text("")
    with LedgerClient(populated_home) as ledger:
        archive = archive_activity(ledger.context).archive
        trusted_checkpoints, lines = (create_checkpoint(ledger.context),), mirror_path.read_bytes()
        run_cli("backup", tmp_path / "backup.tar")
    assert [(path.name, path.stat().st_mode & 0o777) for path in tmp_path.iterdir()] == [("backup.tar", 0o600)]
    shutil.rmtree(populated_home)

    run_cli("restore", tmp_path / "backup.tar")
    assert (mirror_path.read_bytes(), (populated_home / "config.toml").read_text()) == (lines, "# mine\n")
    assert (populated_home / "rules/shop.toml").exists()
    assert not any(path.stat().st_mode & 0o077 for path in (populated_home, *populated_home.rglob("*")))
    with LedgerClient(populated_home) as ledger:
        assert ledger.before(make_numbered_transfer(0)).verdict == "deny"
        record_numbered_payment(ledger, 60)
    assert verify_home(populated_home, checkpoints=trusted_checkpoints).valid
    run_cli("verify", "--archive", archive)


def test_tar_extracts_a_valid_home(backup_path, tmp_path):
    (tmp_path / "new").mkdir()
    subprocess.run(["tar", "-xf", backup_path, "-C", tmp_path / "new"], check=True)
    result = verify_home(tmp_path / "new")
    assert (result.valid, result.total) == (True, 7)


def test_backup_and_restore_never_overwrite_files(populated_home, backup_path):
    original_bytes = backup_path.read_bytes()
    assert "--force" in run_cli("backup", backup_path, exit_code=1).stderr
    run_cli("backup", "--force", populated_home / "signing.key", exit_code=1)
    assert "already has ledger.db" in run_cli("restore", backup_path, exit_code=1).stderr
    execute_sql(populated_home, "DELETE FROM entries WHERE seq > 35")
    assert "tail was cut" in run_cli("backup", "--force", backup_path, exit_code=1).stderr
    assert (backup_path.read_bytes(), list(backup_path.parent.iterdir())) == (original_bytes, [backup_path])


def test_force_replaces_an_earlier_backup(populated_home, backup_path, tmp_path):
    with LedgerClient(populated_home) as ledger:
        record_numbered_payment(ledger, 61)
    run_cli("backup", "--force", backup_path)
    assert restore_backup(Home(tmp_path / "new"), str(backup_path)).entries == verify_home(populated_home).entries


def test_missing_ledger_or_directory_is_reported(populated_home, tmp_path):
    assert "no ledger" in run_cli("backup", tmp_path / "b.tar", home=tmp_path / "none", exit_code=1).stderr
    assert "No such file or directory" in run_cli("backup", tmp_path / "none" / "b.tar", exit_code=1).stderr


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: b"", "not a whole backup"),
        (lambda content: content[: len(content) // 2], "not a whole backup"),
        (lambda content: bytes(10240), "has no ledger.db"),
        (lambda content: content.replace(b'"value":"7"', b'"value":"1"'), "was changed"),
        (lambda content: content[: content.index(b"signing.key\0")], "not a (whole )?backup"),
    ],
)
def test_corrupt_backup_restores_nothing(backup_path, tmp_path, spoil, cause):
    backup_path.write_bytes(spoil(backup_path.read_bytes()))
    with pytest.raises(LedgerError, match=cause):
        restore_backup(Home(tmp_path / "new"), str(backup_path))
    assert list((tmp_path / "new").iterdir()) == []


def test_restore_ignores_other_files_but_rejects_a_stale_wal(backup_path, tmp_path):
    (tmp_path / "new" / "lost+found").mkdir(parents=True)
    (tmp_path / "new" / "ledger.db-wal").touch()
    assert "already has ledger.db-wal" in run_cli("restore", backup_path, home=tmp_path / "new", exit_code=1).stderr
    (tmp_path / "new" / "ledger.db-wal").unlink()
    run_cli("restore", backup_path, home=tmp_path / "new")
    assert verify_home(tmp_path / "new").total == 7


def test_restore_ignores_members_outside_the_home(backup_path, tmp_path):
    with tarfile.open(backup_path, "a") as tar:
        for name in ("../../escaped", "archive/../../../escaped", str(tmp_path / "escaped")):
            tar.addfile(tarfile.TarInfo(name), io.BytesIO())
    restore_backup(Home(tmp_path / "new"), str(backup_path))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup.tar", "new"]
