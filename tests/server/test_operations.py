"""Metrics, logs, token expiry, poolers and the systemd unit."""

import configparser
import json
import os
import shlex
import shutil
import subprocess
import time
from importlib.metadata import version

import psycopg
import pytest
from prometheus_client.parser import text_string_to_metric_families

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.tokens import authenticate_token, create_token
from tests.support.builders import make_transfer_call, record_payment
from tests.support.cli import run_cli
from tests.support.postgres import PASSWORD, find_free_port
from tests.support.requirements import BIN, ROOT, require_available


def test_metrics_and_logs_describe_denials(deployment_factory):
    deployment = deployment_factory()
    server = deployment.start_server()
    token, call = deployment.create_token(), make_transfer_call(session="line\nbreak")
    client = deployment.open_ledger(token)
    record_payment(client, call)
    client.before(call)
    deployment.post("/v1/before", token, {"tool": call.tool, "args": call.args, "session": call.session})
    responses = [
        deployment.http.get(f"{server.url}/metrics", headers={"Authorization": f"Bearer {secret}"})
        for secret in ("invalid", token, deployment.create_token("viewer"))
    ]
    assert [response.status_code for response in responses] == [401, 403, 200]
    families = text_string_to_metric_families(responses[-1].text)
    samples = {(sample.name, *sample.labels.values()): sample.value for item in families for sample in item.samples}
    assert samples["owl_decisions_total", "duplicate", "deny"] == samples["owl_failed_sign_ins_total",] == 2
    assert samples["owl_lock_wait_seconds_count",] >= 4
    assert [value for key, value in samples.items() if key[0] == "owl_spend"] == [5]
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert [line.get("causes") or line["status"] for line in lines] == [["duplicate"], ["duplicate"], 401, 403]
    assert token not in server.log.read_text()


def test_expired_token_is_refused_and_its_name_is_reusable():
    secret = run_cli("token", "create", "buyer", "--expires", "1h").stdout.strip()
    with LedgerContext() as context, LedgerContext(clock=lambda: time.time() + 3601) as later_context:
        assert authenticate_token(context, secret).name == "buyer"
        assert authenticate_token(later_context, secret) is None
        assert authenticate_token(later_context, create_token(later_context, "buyer"))
    run_cli("token", "create", "other", "--expires", "soon", exit_code=2)


@pytest.fixture
def pgbouncer_url(postgres, tmp_path):
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    require_available(program, "PgBouncer")
    postgres.execute_sql("CREATE DATABASE pooled")
    port, target = find_free_port(), f"host=127.0.0.1 port={postgres.port} dbname=pooled user=owl password={PASSWORD}"
    pools = "".join(f"{mode} = {target} pool_mode={mode}\n" for mode in ("transaction", "session"))
    options = f"listen_addr = 127.0.0.1\nlisten_port = {port}\nauth_type = any\nunix_socket_dir =\n"
    (tmp_path / "pgbouncer.ini").write_text(f"[databases]\n{pools}[pgbouncer]\n{options}")
    command = [program, *(["--user", "nobody"] if os.geteuid() == 0 else []), tmp_path / "pgbouncer.ini"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("process up" in line for line in process.stderr)
        yield f"postgresql://owl@127.0.0.1:{port}"
        process.kill()


def test_pooler_is_refused_only_in_transaction_mode(pgbouncer_url, monkeypatch):
    monkeypatch.setenv("OWL_DATABASE_URL", f"{pgbouncer_url}/transaction")
    assert "transaction mode" in run_cli("freeze", exit_code=1).stderr
    with psycopg.connect(f"{pgbouncer_url}/transaction") as connection:
        assert connection.execute("SHOW enable_seqscan").fetchall() == [("on",)]
    monkeypatch.setenv("OWL_DATABASE_URL", f"{pgbouncer_url}/session")
    run_cli("freeze"), run_cli("verify")


def test_systemd_unit_is_valid_and_its_command_serves(deployment_factory, tmp_path):
    require_available(shutil.which("systemd-analyze"), "systemd-analyze")
    unit_path = tmp_path / "owl-ledger.service"
    unit_path.write_text((ROOT / "deploy" / unit_path.name).read_text().replace("/opt/owl-ledger/bin", str(BIN)))
    process = subprocess.run(["systemd-analyze", "verify", unit_path], capture_output=True, text=True)
    assert process.returncode == 0 and unit_path.name not in process.stderr, process.stderr
    unit = configparser.ConfigParser()
    unit.read(unit_path)
    deployment = deployment_factory()
    server = deployment.start_server(*shlex.split(unit["Service"]["ExecStart"])[2:], "--port", "0")
    assert deployment.http.get(f"{server.url}/health").json() == {"status": "ok", "version": version("owl-ledger")}
    deployment.run_cli("backup", tmp_path / "backup.tar")
    server.process.terminate()
    server.process.wait(int(unit["Service"]["TimeoutStopSec"]))
    deployment.run_cli("verify")
