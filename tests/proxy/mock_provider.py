"""One loopback server that acts as Stripe, a paid API, an EVM node and a Solana node, and counts real charges."""

import base64
import gzip
import hashlib
import ipaddress
import json
import re
import ssl
import sys
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from Crypto.Hash import keccak
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

BASE_USDC = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"
SELLER = "0x" + "5e" * 20


def encode_header(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


def write_certificate(path):
    """Write a self-signed certificate for localhost to `path`, and return a server context for it."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "Mock provider")])
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    certificate = builder.add_extension(x509.SubjectAlternativeName(hosts), False).sign(key, hashes.SHA256())
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    key_path, key_format = path.with_suffix(".key"), serialization.PrivateFormat.PKCS8
    key_path.write_bytes(key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path, key_path)
    return context


class MockProvider(ThreadingHTTPServer):
    def __init__(self, certificate_path=None, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"{'https' if certificate_path else 'http'}://localhost:{self.server_port}"
        self.charges = {}  # By idempotency key or signed bytes.
        self.requests = []  # The path and headers of each.
        self.drop_count = 0  # This many charges get no response.
        self.responses = {}  # Fixed responses by path: status, headers and body.
        self.stream_event = threading.Event()
        if certificate_path:
            context = write_certificate(certificate_path)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        route, _, query = self.path.partition("?")
        if route == "/upload":
            digest = hashlib.sha256()
            for chunk in self.iterate_body():
                digest.update(chunk)
            return self.send_json({"sha256": digest.hexdigest()})
        body, parameters = b"".join(self.iterate_body()), dict(parse_qsl(query))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] else body
        credentials = ("Authorization", "X-Payment")
        if route in self.server.responses and not any(name in self.headers for name in credentials):
            status, headers, content = self.server.responses[route]
            return self.send_json(content, status, headers)
        handlers = {
            "/v1/transfers": self.create_transfer,
            "/x402": self.sell_resource,
            "/rpc": self.handle_rpc,
            "/download": self.send_download,
            "/events": self.send_events,
        }
        return handlers.get(route, lambda *_: self.send_json({"size": len(body)}))(body, parameters)

    def do_POST(self):
        self.do_GET()

    def iterate_body(self):
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline() or b"0", 16):
                yield self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        remaining = int(self.headers["Content-Length"] or 0)
        while remaining and (chunk := self.rfile.read(min(remaining, 1 << 16))):
            remaining -= len(chunk)
            yield chunk

    def send_json(self, value, status=200, headers=()):
        self.send_head(status, {"Content-Type": "application/json", **dict(headers)}, len(json.dumps(value)))
        self.wfile.write(json.dumps(value).encode())

    def send_head(self, status, headers, length):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": length}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def charge(self, key, response, headers=()):
        response = self.server.charges.setdefault(key, response)
        if self.server.drop_count:
            self.server.drop_count -= 1
            self.close_connection = True
        else:
            self.send_json(response, headers=headers)

    def create_transfer(self, body, _):
        form, number = dict(parse_qsl(body.decode())), len(self.server.charges)
        if form.get("destination") == "acct_declined":
            error = {"type": "invalid_request_error", "code": "balance_insufficient", "message": "Insufficient funds."}
            return self.send_json({"error": error}, 400)
        transfer = form | {"id": f"tr_3Qx{number:021}", "object": "transfer", "livemode": True}
        return self.charge(self.headers["Idempotency-Key"] or number, transfer | {"amount": int(form.get("amount", 0))})

    def sell_resource(self, _, parameters):
        if signature := self.headers["Payment-Signature"] or self.headers["X-Payment"]:
            tx_hash = "0x" + hashlib.sha256(signature.encode()).hexdigest()
            receipt = encode_header({"success": True, "transaction": tx_hash, "network": "eip155:8453"})
            return self.charge(signature, {"report": "sunny"}, {"Payment-Response": receipt})
        offer = {"scheme": "exact", "network": "eip155:8453", "amount": parameters["units"], "asset": BASE_USDC}
        offer |= {"payTo": SELLER, "maxTimeoutSeconds": 60, "extra": {"name": "USD Coin", "version": "2"}}
        challenge = {"x402Version": 2, "resource": {"url": self.server.url + self.path}, "accepts": [offer]}
        return self.send_json({}, 402, {"Payment-Required": encode_header(challenge)})

    def handle_rpc(self, body, _):
        request = json.loads(body)
        responses, signed = [], []
        for call in request if isinstance(request, list) else [request]:
            result = {"eth_getTransactionReceipt": {"status": "0x1"}}.get(call["method"], "0x2105")
            if call["method"] in ("eth_sendRawTransaction", "sendTransaction"):
                signed.append(call["params"][0])
                result = "0x" + hashlib.sha256(signed[-1].encode()).hexdigest()
            if call["method"] == "eth_sendRawTransaction" and re.fullmatch("0x([0-9a-f]{2})+", signed[-1]):
                result = "0x" + keccak.new(data=bytes.fromhex(signed[-1][2:]), digest_bits=256).hexdigest()
            responses.append({"jsonrpc": "2.0", "id": call["id"], "result": result})
        response = responses if isinstance(request, list) else responses[0]
        if signed:
            self.server.charges.pop(tuple(signed), None)  # A repeat is answered with its own JSON-RPC id.
            return self.charge(tuple(signed), response)
        return self.send_json(response)

    def send_download(self, _, parameters):
        megabytes = int(parameters["megabytes"])
        self.send_head(200, {}, megabytes << 20)
        for _ in range(megabytes):
            self.wfile.write(bytes(1 << 20))

    def send_events(self, *_):
        self.send_head(200, {"Content-Type": "text/event-stream"}, 11)
        self.wfile.write(b"first\n")
        self.server.stream_event.wait(60)
        self.wfile.write(b"last\n")
