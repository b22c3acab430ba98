"""`owl mcp proxy --url`: credentials, and responses that are not valid MCP."""

import json
import sys

import pytest

from tests.support.cli import run_cli
from tests.support.hooks import PAID, TRANSFER, read_amounts
from tests.support.mock_mcp_http import TOKEN, serve_mcp_http

HEADER = ("--header", "Authorization: Bearer ${WALLET_TOKEN}")


def format_request(request_id, to=TRANSFER["to"]):
    params = {"name": "send_usdc", "arguments": TRANSFER | {"to": to}}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}) + "\n"


def send_receipt(handler, message):
    result = {"content": [{"type": "text", "text": PAID}]}
    handler.send_json(200, {"jsonrpc": "2.0", "id": message["id"], "result": result})


@pytest.mark.parametrize("arguments", [HEADER, ()], ids=["header", "oauth"])
def test_credential_is_sent_and_not_stored(arguments, home, monkeypatch, tmp_path):
    browser = tmp_path / "browser"
    browser.write_text(f"#!{sys.executable}\nimport sys, urllib.request as r\nprint(r.urlopen(sys.argv[1]).read())")
    browser.chmod(0o755)
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("WALLET_TOKEN", TOKEN)
    with serve_mcp_http(send_receipt) as url:
        output = run_cli("mcp", "proxy", "--url", url, *arguments, stdin=format_request(1)).stdout
    assert json.loads(output)["result"]["content"][0]["text"] == PAID
    assert read_amounts() == [("5", "confirmed")]
    assert not any(TOKEN.encode() in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_unusable_response_leaves_payment_unknown(monkeypatch):
    monkeypatch.setenv("WALLET_TOKEN", TOKEN)
    faults = [
        lambda handler: handler.send_json(200, b'{"result": '),
        lambda handler: handler.send_json(200, {"status": "ok"}),
        lambda handler: handler.send_json(202, b""),
        lambda handler: handler.send_json(502, b"Bad Gateway"),
        lambda handler: handler.send_json(200, b"<html>", **{"Content-Type": "text/html"}),
        lambda handler: handler.send_json(200, b": ping\n\n", **{"Content-Type": "text/event-stream"}),
        lambda handler: None,
    ]
    requests = "".join(format_request(index, f"vendor-{index}.eth") for index in range(len(faults)))
    with serve_mcp_http(lambda handler, message: faults[message["id"]](handler)) as url:
        output = run_cli("mcp", "proxy", "--url", url, *HEADER, stdin=requests).stdout
    assert ["error" in json.loads(line) for line in output.splitlines()] == [True] * len(faults)
    assert read_amounts() == [("5", "unknown")] * len(faults)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--url", "http://wallet.invalid/mcp"], "https://"),
        (["--url", "https://[x"], "https://"),
        (["--url", "http://127.0.0.1:9", "cat"], "either"),
        (["--url", "http://127.0.0.1:9", "--header", "Bearer hunter2"], "Name: value"),
        (["--url", "http://127.0.0.1:9", "--header", "A: hunter2\r\nB: c"], "printable"),
        (["--url", "http://127.0.0.1:9", *HEADER], "WALLET_TOKEN, which is not set"),
    ],
)
def test_invalid_arguments_exit_2(arguments, cause):
    message = run_cli("mcp", "proxy", *arguments, exit_code=2).stderr
    assert cause in message and "hunter2" not in message
