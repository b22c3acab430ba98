"""A streamable HTTP MCP server and its OAuth authorization server, for responses that a real SDK never sends."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

TOKEN = "s3cret-token"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        origin, url = self.server.origin, urlsplit(self.path)
        if "oauth-protected-resource" in url.path:
            self.send_json(200, {"resource": f"{origin}/mcp", "authorization_servers": [origin]})
        elif "oauth-authorization-server" in url.path:
            endpoints = {f"{name}_endpoint": f"{origin}/{name}" for name in ("authorization", "token", "registration")}
            methods = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            self.send_json(200, {"issuer": origin, **endpoints, **methods})
        elif url.path == "/authorization":
            query = dict(parse_qsl(url.query))
            callback_query = urlencode({"code": "c", "state": query["state"], "iss": origin})
            self.send_json(302, {}, Location=f"{query['redirect_uri']}?{callback_query}")
        else:
            self.send_json(405, {})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/registration":
            self.send_json(201, json.loads(body) | {"client_id": "owl"})
        elif self.path == "/token":
            self.send_json(200, {"access_token": TOKEN, "token_type": "Bearer"})
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.send_json(401, {}, **{"WWW-Authenticate": "Bearer"})
        else:
            self.server.respond(self, json.loads(body))

    def send_json(self, status, value, **headers):
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Type": "application/json", "Content-Length": len(body), **headers}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_mcp_http(respond):
    """Yield the endpoint's URL. `respond(handler, message)` handles each authorized message."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.origin, server.respond = f"http://127.0.0.1:{server.server_port}", respond
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{server.origin}/mcp"
        server.shutdown()
