"""The HTTP API as a client in another language sees it, with good requests and bad."""

import json
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

import pytest

from owl_ledger.ledger.events import build_call_report
from owl_ledger.model.json_codec import encode_json
from owl_ledger.rpc.codec import MAX_BODY_BYTES
from owl_ledger.server.http_protocol import MAX_HEADER_BYTES
from tests.support.builders import list_payments, make_success_result, make_transfer_call, record_payment
from tests.support.hooks import DUPLICATE
from tests.support.requirements import BIN


def make_event(**more):
    call = make_transfer_call()
    return {"session": "s1", "call_id": "c1", "tool": call.tool, "args": call.args, **more}


def test_plain_events_are_read_and_redacted_on_the_server(deployment):
    token, call = deployment.create_token(), make_event()
    call["args"]["api_key"] = "sk_live_" + "4eC39HqLyjWDarjtT1zdp7dc"
    assert deployment.post("/v1/prompt", token, {"session": "s1", "text": "pay Ann"}).json() == {}
    assert deployment.post("/v1/before", token, call).json() == {"decision": "allow"}
    (record,) = deployment.post("/v1/after", token, call | {"result": make_success_result().value}).json()["payments"]
    assert (record["amount"]["value"], record["context"]["user_request"]) == ("5", "pay Ann")
    assert call["args"]["api_key"] not in json.dumps(record)
    assert DUPLICATE in deployment.post("/v1/before", token, call).json()["reason"]


def test_request_id_is_idempotent_but_call_id_is_not(deployment):
    token, call = deployment.create_token(), make_event()

    def post_before(request_id, body=call):
        return deployment.post("/v1/before", token, body, headers={"Idempotency-Key": request_id}).json()

    assert post_before("r1") == post_before("r1") == {"decision": "allow"}
    denial = post_before("r2")
    assert denial["decision"] == "deny"
    deployment.post("/v1/after", token, call | {"result": "Error: insufficient funds", "is_error": True})
    assert post_before("r2") == denial
    assert post_before("r3") == {"decision": "allow"}
    assert post_before("r3", call | {"session": "s2"})["decision"] == "deny"


def replace_at_path(report, path, value):
    holder = report = json.loads(encode_json(report))
    for index in path[:-1]:
        holder = holder[index]
    holder[path[-1]] = value
    return report


def iterate_paths(value, path=()):
    for index, item in enumerate(value) if isinstance(value, list) else ():
        yield (*path, index)
        yield from iterate_paths(item, (*path, index))


INVALID_VALUES = [
    None,
    "",
    "\0",
    "\ud800",
    "x" * 50_000,
    -5,
    "NaN",
    "1e999999",
    10**30,
    [],
    {"a": [1]},
    True,
    ["-1", "USD"],
]


def test_invalid_report_values_cause_no_server_error(deployment_factory, store):
    deployment = deployment_factory(os.environ.get("OWL_DATABASE_URL"))
    deployment.start_server("--rate", "100000")
    token = deployment.create_token()
    ledger = deployment.open_ledger(token)
    deployment.run_cli("budget", "set", "1000000", "USDC", "--per", "day")
    call, analysis = ledger.analyze_call(make_transfer_call(call_id="c1"))
    for path in iterate_paths(json.loads(encode_json(build_call_report(call, make_success_result(), analysis)))):
        for value in INVALID_VALUES if path[0] in (0, 2, 4) and len(path) > 1 else INVALID_VALUES[::2]:
            call, analysis = ledger.analyze_call(make_transfer_call(call_id="c1"))
            report = replace_at_path(build_call_report(call, make_success_result(), analysis), path, value)
            for name, body in [("admit", {"attempt": report[:3]})] * (path[0] < 3) + [("record", {"report": report})]:
                response = deployment.post(f"/v1/operations/{name}", token, content=json.dumps(body))
                assert response.status_code in (200, 400), (path, value, response.text)
                assert "could not be recorded" not in response.text, (path, value)
    assert not any((record["amount"]["value"] or "").startswith("-") for record in list_payments(ledger.context))
    deployment.run_cli("verify")


@pytest.mark.parametrize("body", [b"", b"{", b"\xff\xfe", b"null", b"[" * 100_000, b'{"tool":5}', b'{"tool":""}'])
def test_body_that_cannot_be_read_is_400(deployment, body):
    response = deployment.post("/v1/before", deployment.create_token(), content=body)
    assert (response.status_code, response.json()["code"]) == (400, "bad_input")


def test_deeply_nested_call_is_logged(deployment):
    body = '{"tool":"walk","args":' + '{"a":' * 900 + "1" + "}" * 901
    assert deployment.post("/v1/after", deployment.create_token(), content=body).json() == {"payments": []}


def test_too_large_a_body_is_refused_before_it_is_sent(deployment):
    head = f"POST /v1/after HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {deployment.create_token()}\r\n"
    with socket.create_connection(("127.0.0.1", deployment.servers[0].port), timeout=10) as client:
        client.sendall(f"{head}Content-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 413")
    assert (
        deployment.post(
            "/v1/after", deployment.create_token(), content=(b" " * (1 << 20) for _ in range(9))
        ).status_code
        == 413
    )


def test_oversized_headers_are_rejected(deployment):
    with socket.create_connection(("127.0.0.1", deployment.servers[0].port), timeout=10) as client:
        client.sendall(b"POST /v1/after HTTP/1.1\r\nX: " + b"x" * MAX_HEADER_BYTES)
        assert client.recv(100).startswith(b"HTTP/1.1 400")


def test_rate_limit_returns_429_and_client_retries(deployment_factory):
    deployment = deployment_factory()
    deployment.start_server("--rate", "5")
    limited_token, other_token = deployment.create_token(), deployment.create_token()
    with ThreadPoolExecutor(4) as pool:
        responses = list(pool.map(lambda _: deployment.post("/v1/end_turn", limited_token), range(40)))
    assert {response.status_code for response in responses} == {200, 429}
    assert all(response.headers["Retry-After"] == "1" for response in responses if response.status_code == 429)
    assert deployment.post("/v1/end_turn", other_token).status_code == 200
    record_payment(deployment.open_ledger(limited_token))


def test_schemathesis_finds_no_server_error(deployment_factory, postgres, tmp_path):
    deployment = deployment_factory(postgres.create_schema())
    deployment.start_server("--rate", "100000")
    # These would have the server send to whatever address the fuzzer made up.
    skipped = "--exclude-operation-id-regex=destination|send_test|set_setting|community|feed"
    command = [BIN / "schemathesis", "run", f"{deployment.url}/openapi.json", skipped, "--seed=1", "--max-examples=6"]
    checks = "--checks=not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    header = f"--header=Authorization: Bearer {deployment.create_token('owner')}"
    done = subprocess.run([*command, checks, header, "--phases=fuzzing"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
    deployment.run_cli("verify")


@pytest.mark.parametrize("chunk_size", [1 << 16, 50])
def test_pipelined_tool_calls_are_answered_in_order(deployment, chunk_size):
    """Whole requests bypass ASGI, and fragmented ones don't."""

    def build_request(token, connection):
        body = json.dumps({"tool": "send_usdc", "args": {"to": payee, "amount": "1"}})
        headers = f"Host: localhost\r\nAuthorization: Bearer {token}\r\nConnection: {connection}"
        return f"POST /v1/before HTTP/1.1\r\n{headers}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    token, payee = deployment.create_token(), os.urandom(8).hex()
    data = build_request(token, "keep-alive") + build_request("owl_" + "0" * 64, "keep-alive")
    with socket.create_connection(("127.0.0.1", deployment.servers[0].port), timeout=10) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        for chunk in batched(data, chunk_size, strict=False):
            client.sendall(bytes(chunk))
        responses = b""
        while b"unauthorized" not in responses:
            received = client.recv(1 << 16)
            assert received, responses
            responses += received
        client.sendall(build_request(token, "close"))
        responses += client.makefile("rb").read()  # Returns when the server closes the connection.
    assert re.findall(rb'HTTP/1.1 (\d+) .*?\{"\w+":"(\w+)', responses, re.DOTALL) == [
        (b"200", b"allow"),
        (b"401", b"The"),
        (b"200", b"deny"),
    ]
