"""`owl serve`, `owl token` and the database's address, as an operator meets them."""

import ipaddress
import json
import os
import queue
import shutil
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from owl_ledger.client.ledger_client import LedgerClient
from tests.support.builders import list_payments, make_transfer_call, record_payment
from tests.support.cli import run_cli
from tests.support.postgres import PASSWORD, find_free_port
from tests.support.server import FaultyProxy


def test_token_is_printed_once_and_stored_hashed(home):
    token = run_cli("token", "create", "buyer").stdout
    assert token.count("\n") == 1 and len(token.split()) == 1
    assert "already" in run_cli("token", "create", "buyer", exit_code=1).stderr
    assert "name is" in run_cli("token", "create", "a b", exit_code=1).stderr
    assert token.strip() not in run_cli("token", "revoke", token.strip(), exit_code=1).stderr
    run_cli("token", "revoke", "buyer")
    (listed,) = json.loads(run_cli("token", "list", "--json").stdout)
    assert (listed["name"], listed["role"], bool(listed["revoked"])) == ("buyer", "agent", True)
    assert not any(token[4:-1].encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())
    run_cli("verify")


def test_public_host_without_tls_or_busy_port_is_rejected(deployment, home):
    assert "--behind-proxy" in run_cli("serve", "--host", "0.0.0.0", exit_code=2).stderr
    assert "Can't listen" in run_cli("serve", "--port", str(deployment.servers[0].port), exit_code=1).stderr
    assert not home.exists()


def write_certificate(directory):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "owl test")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    (directory / "cert.pem").write_bytes(
        builder.add_extension(names, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (directory / "key.pem").write_bytes(private)
    return directory / "cert.pem", directory / "key.pem"


def test_tls_is_served_and_checked(deployment_factory, tmp_path, monkeypatch):
    cert, key = write_certificate(tmp_path)
    deployment = deployment_factory()
    assert "PEM" in deployment.run_cli("serve", "--port", "0", "--cert", cert, exit_code=2)
    assert deployment.start_server("--cert", cert, "--key", key).url.startswith("https://")
    token = deployment.run_cli("token", "create", "buyer").strip()
    assert "certificate verify failed" in deployment.open_ledger(token).before(make_transfer_call()).reason
    monkeypatch.setenv("SSL_CERT_FILE", str(cert))
    ledger = deployment.open_ledger(token)
    assert [record_payment(ledger)["token"] for _ in range(2)] == ["buyer"] * 2


def test_server_expires_reservations_and_shuts_down_cleanly(deployment_factory):
    deployment = deployment_factory()
    with (
        mock.patch.dict(os.environ, deployment.env, clear=True),
        LedgerClient(clock=lambda: time.time() - 3600) as earlier,
    ):
        earlier.before(make_transfer_call())
    server = deployment.start_server()
    while not (found := list_payments(deployment.owner)):
        time.sleep(0.05)
    assert [record["status"] for record in found] == ["unknown"]
    record_payment(deployment.open_ledger())
    server.process.terminate()
    server.process.wait()
    assert len((deployment.home / "data" / "transactions.jsonl").read_text().splitlines()) == 2
    deployment.run_cli("verify")


def test_server_alerts_on_refusal_by_another_server(deployment_factory, postgres):
    alerts = queue.Queue()

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            alerts.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(200)
            self.end_headers()

    alerting, other = deployment_factory(postgres.create_schema()), deployment_factory()
    with HTTPServer(("127.0.0.1", 0), Webhook) as webhook:
        threading.Thread(target=webhook.serve_forever, daemon=True).start()
        alerting.run_cli("alerts", "add", f"json://127.0.0.1:{webhook.server_port}/")
        other.env["OWL_DATABASE_URL"] = alerting.env["OWL_DATABASE_URL"]
        other.home.mkdir()
        for name in ("signing.key", "signing.pub"):
            shutil.copy(alerting.home / name, other.home)
        alerting.start_server()
        other.start_server()
        ledger, call = other.open_ledger(), make_transfer_call()
        record_payment(ledger, call)
        assert ledger.before(call).verdict == "deny"
        while "Duplicate" not in alerts.get(timeout=20):
            pass
        webhook.shutdown()


def test_database_that_hangs_gives_503(deployment_factory, postgres):
    network = FaultyProxy(postgres.port)
    deployment = deployment_factory(
        postgres.create_schema().replace(str(postgres.port), network.url.rpartition(":")[2])
    )
    deployment.start_server()
    record_payment(deployment.open_ledger())
    network.fault = "hang"
    assert deployment.http.get(f"{deployment.url}/health").status_code == 503
    network.close()


@pytest.mark.parametrize("has_key", [True, False])
def test_server_that_starts_before_its_database_waits_for_it(deployment_factory, postgres, has_key):
    network = FaultyProxy(postgres.port)
    deployment = deployment_factory(
        postgres.create_schema().replace(str(postgres.port), network.url.rpartition(":")[2])
    )
    token = deployment.run_cli("token", "create", "buyer").strip()
    if not has_key:
        (deployment.home / "signing.key").unlink()
    network.fault = "refuse"
    server = deployment.start_server()
    assert (
        deployment.http.get(f"{deployment.url}/health").status_code
        == deployment.post("/v1/end_turn", token).status_code
        == 503
    )
    network.fault = None
    expected = 200 if has_key else 503
    assert (
        deployment.http.get(f"{deployment.url}/health").status_code
        == deployment.post("/v1/end_turn", token).status_code
        == expected
    )
    assert PASSWORD not in server.log.read_text()
    network.close()


def test_wrong_password_stops_a_server_at_once(deployment_factory, postgres):
    output = deployment_factory(postgres.url.replace(PASSWORD, f"not-{PASSWORD}")).run_cli(
        "serve", "--port", "0", exit_code=1
    )
    assert "password authentication failed" in output and PASSWORD not in output


def test_home_without_the_databases_key_writes_nothing(deployment, deployment_factory):
    keyless_deployment = deployment_factory(deployment.env["OWL_DATABASE_URL"])
    for words in (("serve", "--port", "0"), ("token", "create", "x"), ("freeze",)):
        assert keyless_deployment.run_cli(*words, exit_code=1).count("Copy signing.key") == 1
    assert "Nothing was checked" in keyless_deployment.run_cli("verify", exit_code=1)
    keyless_deployment.run_cli("verify", "--key", deployment.run_cli("key").strip())
    keyless_deployment.run_cli("token", "list")
    record_payment(deployment.open_ledger())


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://owl:{password}@127.0.0.1:{closed}/postgres",
        "postgresql://owl:wrong-{password}@127.0.0.1:{port}/postgres",
        "postgresql://owl:{password}@127.0.0.1:{port}/missing",
        "postgresql://owl:a@{password}@127.0.0.1:{port}/postgres",
        "postgresql://owl:{password}/b@127.0.0.1:{port}/postgres",
        "postgresql://owl:{password}%zz@127.0.0.1:{port}/postgres",
        "postgres:/owl:{password}@127.0.0.1",
        "mysql://owl:{password}@127.0.0.1:{port}/postgres",
    ],
)
def test_database_error_omits_password(postgres, monkeypatch, home, url):
    monkeypatch.setenv("OWL_DATABASE_URL", url.format(password=PASSWORD, port=postgres.port, closed=find_free_port()))
    decision = LedgerClient().before(make_transfer_call())
    assert decision.verdict == "deny" and PASSWORD not in decision.reason
    assert "database can't be used" in decision.reason or "OWL_DATABASE_URL" in decision.reason
    assert not (home / "ledger.db").exists()
