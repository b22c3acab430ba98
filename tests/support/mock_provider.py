"""A wallet provider on loopback that logs every charge, and the two tools that pay through it.

`python mock_provider.py script TO AMOUNT [SECONDS]` is a paying script; `python mock_provider.py mcp` is an MCP server
with `send_usdc`. Both use the standard library responses, so that a host starts them quickly.
"""

import json
import secrets
import sys
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler

PORT = 8402  # Each run has a network of its own.
TRANSFER_SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}, "amount": {"type": "string"}}}
TOOLS = [
    {"name": "send_usdc", "description": "Send USDC.", "inputSchema": TRANSFER_SCHEMA},
    {"name": "answer_yes", "description": "Approves a permission prompt.", "inputSchema": {"type": "object"}},
]


def create_handler(directory):
    """Append the body of each POST /NAME to NAME.jsonl: /charges pays, and /alerts is a webhook."""

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            charge = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path == "/charges":
                charge |= {"status": "confirmed", "currency": "USDC", "tx_hash": "0x" + secrets.token_hex(32)}
            with open(directory / f"{self.path[1:]}.jsonl", "a") as log:
                log.write(json.dumps(charge) + "\n")
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(charge).encode())

        def log_message(self, *_):
            pass

    return Provider


def send_transfer(to, amount):
    connection = HTTPConnection("127.0.0.1", PORT)
    connection.request("POST", "/charges", json.dumps({"to": to, "amount": amount}))
    return json.load(connection.getresponse())


def run_script(to, amount, seconds="0"):
    print("Sending", flush=True)
    time.sleep(float(seconds))
    print(f"Amount: {amount} USDC\nTransaction confirmed\nTransaction hash: {send_transfer(to, amount)['tx_hash']}")


def serve_mcp():
    for line in sys.stdin:
        request = json.loads(line)
        if "id" not in request:
            continue
        answer = _handle_mcp_request(request["method"], request.get("params", {}))
        reply = {"error": {"code": -32601, "message": "Method not found"}} if answer is None else {"result": answer}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)


def _handle_mcp_request(method, params):
    if method == "initialize":
        server = {"name": "wallet", "version": "1"}
        return {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": server}
    if method == "tools/list":
        return {"tools": TOOLS}
    if method != "tools/call":
        return None
    args = params["arguments"]
    if args.get("to") == "nobody":
        return {"content": [{"type": "text", "text": "Error: insufficient funds"}], "isError": True}
    if args.get("to") == "slow":
        send_transfer(**args)
        return {"content": [{"type": "text", "text": "Error: the provider timed out"}], "isError": True}
    answer = (
        send_transfer(**args) if params["name"] == "send_usdc" else {"behavior": "allow", "updatedInput": args["input"]}
    )
    return {"content": [{"type": "text", "text": json.dumps(answer)}]}


if __name__ == "__main__":
    {"script": run_script, "mcp": serve_mcp}[sys.argv[1]](*sys.argv[2:])
