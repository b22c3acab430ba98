"""A JSON-RPC server on loopback, and a real EVM as its backend."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


class JsonRpcError(Exception):
    def __init__(self, message="", code=-32000, status=200):
        self.error, self.status = message and {"code": code, "message": message}, status


@contextmanager
def serve_json_rpc(handler):
    """`handler(method, params)` returns the result, or raises JsonRpcError."""

    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                status, response = 200, {"result": handler(request["method"], request["params"])}
            except JsonRpcError as error:
                status, response = error.status, error.error and {"error": error.error}
            body = (
                json.dumps({"jsonrpc": "2.0", "id": request["id"], **response}).encode()
                if response
                else b"<h1>Error</h1>"
            )
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


_OPCODES = {
    "ADD": 0x01, "SUB": 0x03, "LT": 0x10, "EQ": 0x14, "SHR": 0x1C, "CALLER": 0x33, "CALLDATALOAD": 0x35,
    "CODECOPY": 0x39, "MSTORE": 0x52, "SLOAD": 0x54, "SSTORE": 0x55, "JUMPI": 0x57, "DUP1": 0x80, "LOG3": 0xA3,
    "RETURN": 0xF3, "REVERT": 0xFD,
}  # fmt: skip
# transfer, decimals and symbol of ERC-20, and `forge(from, to, units)`, which only logs a transfer.
_TOKEN_ASSEMBLY = """
    0 CALLDATALOAD 224 SHR
    DUP1 0xa9059cbb EQ @transfer JUMPI  DUP1 0x313ce567 EQ @decimals JUMPI
    DUP1 0x95d89b41 EQ @symbol JUMPI  DUP1 0xffffffff EQ @forge JUMPI
    :refuse 0 0 REVERT
    :decimals {decimals} 0 MSTORE 32 0 RETURN
    :symbol 32 0 MSTORE {length} 32 MSTORE 0x{symbol} 64 MSTORE 96 0 RETURN
    :forge 68 CALLDATALOAD 0 MSTORE 36 CALLDATALOAD 4 CALLDATALOAD {topic} 32 0 LOG3 0 0 RETURN
    :transfer 36 CALLDATALOAD CALLER SLOAD LT @refuse JUMPI
    36 CALLDATALOAD CALLER SLOAD SUB CALLER SSTORE
    36 CALLDATALOAD 4 CALLDATALOAD SLOAD ADD 4 CALLDATALOAD SSTORE
    36 CALLDATALOAD 0 MSTORE 4 CALLDATALOAD CALLER {topic} 32 0 LOG3 1 0 MSTORE 32 0 RETURN
"""


def _assemble_bytecode(source):
    """Every number and label is pushed as 32 bytes, so that sizes are known beforehand."""
    labels, offset = {}, 0
    for token in source.split():
        labels[token.replace(":", "@")] = offset if token[0] == ":" else labels.get(token)
        offset += 1 if token in _OPCODES or token[0] == ":" else 33
    code = b""
    for token in source.split():
        if token in _OPCODES or token[0] == ":":
            code += bytes([_OPCODES.get(token, 0x5B)])
        else:
            code += b"\x7f" + (labels[token] if token[0] == "@" else int(token, 0)).to_bytes(32)
    return code


def _encode_rpc_value(value):
    if isinstance(value, list | tuple):
        return [_encode_rpc_value(item) for item in value]
    if hasattr(value, "items"):
        return {name: _encode_rpc_value(item) for name, item in value.items()}
    return "0x" + bytes(value).hex() if isinstance(value, bytes) else hex(value) if type(value) is int else value


class LocalEvm:
    """py-evm, with the JSON-RPC responses of chain 31337."""

    def __init__(self):
        from web3 import EthereumTesterProvider, Web3

        self.web3 = Web3(EthereumTesterProvider())
        self.tester = self.web3.provider.ethereum_tester
        self.wallet, self.merchant, self.third_party = self.web3.eth.accounts[:3]

    def send_transaction(self, sender=None, **fields):
        return self.web3.eth.send_transaction({"from": sender or self.wallet, "gas": 2_000_000, **fields}).to_0x_hex()

    def deploy_token(self, symbol, decimals):
        topic = self.web3.keccak(text="Transfer(address,address,uint256)").to_0x_hex()
        padded = symbol.encode().ljust(32, b"\0").hex()
        code = _assemble_bytecode(
            _TOKEN_ASSEMBLY.format(decimals=decimals, length=len(symbol.encode()), symbol=padded, topic=topic)
        )
        setup = f"{1000 * 10**decimals} CALLER SSTORE {len(code)} {{}} 0 CODECOPY {len(code)} 0 RETURN"
        data = _assemble_bytecode(setup.format(len(_assemble_bytecode(setup.format(0))))) + code
        return self.web3.eth.get_transaction_receipt(self.send_transaction(data=data))["contractAddress"]

    def transfer_token(self, token, units):
        return self.send_transaction(to=token, data=f"0xa9059cbb{int(self.merchant, 16):064x}{units:064x}")

    def forge_transfer_log(self, token, units):
        words = "".join(f"{number:064x}" for number in (int(self.wallet, 16), int(self.third_party, 16), units))
        return self.send_transaction(self.third_party, to=token, data=f"0xffffffff{words}")

    def handle_request(self, method, params):
        if method == "eth_chainId":
            return hex(31337)
        if method == "eth_call":
            params = [{**params[0], "from": self.wallet}, params[1]]
        response = self.web3.manager._make_request(method, params)
        if "error" in response:
            raise JsonRpcError(str(response["error"]))
        return _encode_rpc_value(response["result"])
