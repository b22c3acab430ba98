"""What the proxy passes, tunnels and refuses."""

import gzip
import hashlib
import json
import socket
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

import httpx2
import pytest

from owl_ledger.hosts.http_proxy.requests import MAX_BODY_BYTES
from owl_ledger.hosts.http_proxy.routing import is_model_api
from tests.proxy.mock_provider import MockProvider
from tests.proxy.programs import open_proxied_client, read_amounts
from tests.support.cli import invoke_cli, run_cli

FORM = b"amount=500&currency=usd&destination=acct_1"
JSON_TYPE = {"Content-Type": "application/json"}


def split_chunks(data):
    return (data[start : start + 65536] for start in range(0, len(data), 65536))


def test_ordinary_traffic_is_unchanged_and_not_stored(provider):
    large_json = json.dumps({"rows": ["x" * 1000] * (MAX_BODY_BYTES // 900)}).encode()
    with open_proxied_client() as client:
        for body, headers in [
            (b"\xff\x00{", JSON_TYPE),
            (large_json, JSON_TYPE),
            (large_json, {"Content-Type": "a/b"}),
        ]:
            for content in (body, split_chunks(body)):
                response = client.post(f"{provider.url}/upload", content=content, headers=headers)
                assert response.json() == {"sha256": hashlib.sha256(body).hexdigest()}
        request = client.get(f"{provider.url}/a%2Fb?q=%7e", headers={"X-MiXed": "1"}).request
        assert provider.requests[-1][0] == "/a%2Fb?q=%7e"
        assert provider.requests[-1][1].items() == [(k.decode(), v.decode()) for k, v in request.headers.raw]
        with client.stream("GET", f"{provider.url}/events", timeout=20) as response:
            lines = response.iter_lines()
            assert next(lines) == "first"
            provider.stream_event.set()
            assert list(lines) == ["last"]
    assert json.loads(invoke_cli("ledger", "export", "--json").stdout) == []


def test_unreadable_payment_is_refused(provider):
    oversized = FORM + b"&note=" + b"x" * MAX_BODY_BYTES
    transaction = b'{"jsonrpc":"2.0","id":1,"method":"eth_sendRawTransaction","params":["0x'
    cases = [
        ("/v1/transfers", oversized, {}, "8 MiB"),
        ("/v1/transfers", split_chunks(oversized), {"Content-Type": "application/octet-stream"}, "8 MiB"),
        ("/v1/transfers", gzip.compress(oversized), {"Content-Encoding": "gzip"}, "8 MiB"),
        ("/v1/transfers", FORM, {"Content-Encoding": "gzip"}, "not valid gzip"),
        ("/v1/transfers", FORM, {"Content-Encoding": "br"}, "'br' is not supported"),
        ("/v1/transfers", FORM + b"\xff", {}, "not UTF-8"),
        ("/v1/payment_intents", b'{"amount": 5', JSON_TYPE, "not valid JSON"),
        ("/rpc", transaction, JSON_TYPE, "not valid JSON"),
        ("/rpc", transaction + b"0" * MAX_BODY_BYTES + b'"]}', JSON_TYPE, "8 MiB"),
    ]
    with open_proxied_client() as client:
        for path, content, headers, cause in cases:
            response = client.post(provider.url + path, content=content, headers=headers)
            assert (response.status_code, cause in response.json()["message"]) == (403, True), response.text
        assert provider.requests == []
        late_transaction = b'[{"note":"' + b"x" * 2 * MAX_BODY_BYTES + b'"},' + transaction + b'00"]}]'
        with pytest.raises(httpx2.TransportError):
            client.post(f"{provider.url}/rpc", content=late_transaction, headers=JSON_TYPE)
        client.post(f"{provider.url}/v1/transfers", content=gzip.compress(FORM), headers={"Content-Encoding": "gzip"})
    assert [amount[:2] for amount in read_amounts()] == [("5", "USD")]


def test_unreachable_or_untrusted_server_gets_no_payment(provider, tmp_path, capfd):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        closed_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    with MockProvider(tmp_path / "untrusted.pem") as untrusted, open_proxied_client() as client:
        for url in (closed_url, closed_url, untrusted.url):
            with pytest.raises(httpx2.TransportError):
                client.post(f"{url}/v1/transfers", content=FORM)
    assert untrusted.requests == [] and read_amounts() == []
    assert "certificate verify failed" in capfd.readouterr().err.lower()


def test_proxy_requires_its_password():
    with MockProvider() as server, open_proxied_client() as client:
        address = urlsplit(client.proxy_url).netloc.partition("@")[2]
        for proxy_url in (f"http://{address}", f"http://owl:wrong@{address}"):
            assert httpx2.get(server.url, proxy=proxy_url).status_code == 407
            with pytest.raises(httpx2.ProxyError, match="407"):
                httpx2.get(server.url.replace("http", "https"), proxy=proxy_url)
        assert server.requests == []
        assert client.get(server.url).status_code == 200
        assert "Proxy-Authorization" not in server.requests[0][1]


def test_model_api_is_not_decrypted(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    provider_only = ssl.create_default_context(cafile=tmp_path / "provider.pem")
    with open_proxied_client() as client, httpx2.Client(proxy=client.proxy_url, verify=provider_only) as pinned:
        assert pinned.get(provider.url).status_code == 200
        with pytest.raises(httpx2.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            pinned.get(provider.url.replace("localhost", "127.0.0.1"))
    assert is_model_api("API.anthropic.com", 443) and not is_model_api("api.anthropic.com.example", 443)


def test_unavailable_ledger_refuses_only_payments(provider, home):
    home.mkdir()
    (home / "ledger.db").write_bytes(b"unreadable" * 1000)
    with open_proxied_client() as client:
        assert "could not be recorded" in client.post(f"{provider.url}/v1/transfers", content=FORM).json()["message"]
        assert client.get(provider.url).status_code == 200
    assert provider.charges == {}


def test_payment_in_flight_at_exit_is_unknown():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/transfers"
        script = f"curl -s {url} -d '{FORM.decode()}' >/dev/null & read -r _; kill $!"
        command = ["owl", "run", "sh", "-c", script]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process, listener.accept()[0] as connection:
            assert connection.recv(4096).startswith(b"POST")
            process.communicate(b"\n")
    assert read_amounts() == [("5", "USD", "unknown")]


def test_upstream_proxy_carries_the_traffic(provider, monkeypatch):
    heads = []

    def copy_bytes(source, target):
        with source:
            while data := source.recv(65536):
                target.sendall(data)

    def accept_tunnel():
        connection = listener.accept()[0]
        heads.append(connection.recv(4096))
        server = socket.create_connection(("127.0.0.1", provider.server_port))
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        threading.Thread(target=copy_bytes, args=(server, connection), daemon=True).start()
        copy_bytes(connection, server)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_tunnel, daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://ann:p%40ss@127.0.0.1:{listener.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        urls = [f"{provider.url}/v1/transfers", f"https://127.0.0.1:{provider.server_port}/v1/transfers"]
        script = f"curl -sS {urls[0]} -d '{FORM.decode()}' && curl -sS {urls[1]} -d '{FORM.decode()}2'"
        run_cli("run", "sh", "-c", script, timeout=60)
    assert len(heads) == 1 and b"Basic YW5uOnBAc3M=" in heads[0]
    assert read_amounts() == [("5", "USD", "confirmed")] * 2


def test_data_about_payments_passes_a_freeze(provider):
    invoke_cli("freeze")
    fields = {"to": "0x" + "12" * 20, "amount": "5", "currency": "USD", "value": "0x100"}
    bodies = {
        "/v1/messages": {"model": "m", "messages": [{"content": [{"type": "tool_use", "input": fields}]}]},
        "/rest/v1/rows": [fields],
        "/rpc": {"jsonrpc": "2.0", "id": 1, "method": "eth_estimateGas", "params": [fields]},
    }
    with open_proxied_client() as client:
        for path, body in bodies.items():
            client.post(provider.url + path, json=body)
        for path in ("/v1/%74ransfers", "/custom"):
            assert client.post(provider.url + path, json=fields).status_code == 403
    assert [path for path, _ in provider.requests] == list(bodies)
