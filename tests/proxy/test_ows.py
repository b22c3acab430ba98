"""The real Open Wallet Standard library, with the guard as its policy."""

import base64
import json
import os
import re
import subprocess
import sys

import pytest
import rlp
from eth_account import Account
from solders.hash import Hash
from solders.message import Message
from solders.pubkey import Pubkey
from solders.signature import Signature
from solders.system_program import transfer
from solders.transaction import Transaction

from tests.proxy.mock_provider import BASE_USDC, SELLER, MockProvider, encode_header
from tests.proxy.programs import CLIENTS, NODE_MODULES, RUN_AS_HOST, open_proxied_client, read_amounts, read_payments
from tests.support.cli import invoke_cli, run_cli, run_program
from tests.support.requirements import require_available


def make_usdc_transaction(dollars, nonce=0):
    data = bytes.fromhex(f"a9059cbb{SELLER[2:]:0>64}{dollars * 10**6:064x}")
    return "02" + rlp.encode([8453, nonce, 1, 9, 60000, bytes.fromhex(BASE_USDC[2:]), 0, data, []]).hex()


def make_authorization(dollars, nonce=0):
    domain = {"name": "USD Coin", "chainId": 8453, "verifyingContract": BASE_USDC}
    domain_types = {"name": "string", "chainId": "uint256", "verifyingContract": "address"}
    types = {"EIP712Domain": domain_types, "TransferWithAuthorization": {"to": "address", "value": "uint256"}}
    types = {name: [{"name": key, "type": value} for key, value in fields.items()] for name, fields in types.items()}
    message = {"to": SELLER, "value": str(dollars * 10**6), "nonce": f"0x{nonce:064x}"}
    return json.dumps(
        {"types": types, "primaryType": "TransferWithAuthorization", "domain": domain, "message": message}
    )


def make_sol_transaction(lamports):
    payer = Pubkey(bytes([1]) * 32)
    instruction = transfer({"from_pubkey": payer, "to_pubkey": Pubkey(bytes([2]) * 32), "lamports": lamports})
    return bytes(Transaction.new_unsigned(Message.new_with_blockhash([instruction], payer, Hash.default()))).hex()


def test_wallet_refuses_to_sign_past_the_budget():
    require_available((NODE_MODULES / "@open-wallet-standard").is_dir(), "the Node clients (run .ci/install-hosts)")
    invoke_cli("budget", "set", "20", "USD", "--per", "day", "--rate", "USDC=1", "--rate", "SOL=100")
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = {"PATH": os.environ["PATH"], "HOME": os.environ["HOME"], "NODE_PATH": str(NODE_MODULES)}
    with subprocess.Popen(["node", CLIENTS / "sign.cjs"], env=environment, **options) as wallet:

        def request_signature(*request):
            print(json.dumps(request), file=wallet.stdin, flush=True)
            return wallet.stdout.readline().strip()

        assert wallet.stdout.readline() == "ready\n"
        assert "'agent'" in run_cli("install", "ows").stdout
        assert request_signature("signTransaction", "base", make_usdc_transaction(8)) == "signed"
        assert "held for the owner" in request_signature("signTransaction", "base", make_usdc_transaction(8, nonce=1))
        assert "budget of 20 USD" in request_signature("signTransaction", "base", make_usdc_transaction(13))
        assert request_signature("signTransaction", "solana", make_sol_transaction(50_000_000)) == "signed"
        assert "held for the owner" in request_signature("signTransaction", "bitcoin", "02000000" + "ab" * 40)
        assert request_signature("signMessage", "base", "Sign in to example.com\nNonce: 7") == "signed"
        assert request_signature("signTypedData", "base", make_authorization(8)) != "signed"
        assert read_amounts() == [("8", "USDC", "pending"), ("0.05", "SOL", "pending")]
        run_cli("uninstall", "ows")
        assert request_signature("signTransaction", "base", make_usdc_transaction(13)) == "signed"


def test_transfer_authorization_is_checked_at_its_amount():
    invoke_cli("budget", "set", "20", "USDC", "--per", "day")
    results = []
    for dollars in (15, 6):
        results.append(sign_with_policy(typed_data={"raw_json": make_authorization(dollars, nonce=dollars)}))
    assert results[0] == {"allow": True} and "needs 6 USDC" in results[1]["reason"]
    assert read_amounts() == [("15", "USDC", "pending")]


def sign_with_policy(**context):
    context = {"chain_id": "eip155:8453", "wallet_id": "w", **context}
    return json.loads(run_cli("hook", "ows", stdin=json.dumps(context)).stdout)


def read_budgets_left():
    return [budget["left"] for budget in json.loads(invoke_cli("budget", "list", "--json").stdout)]


def make_broadcast(dollars, nonce=0, fee=9):
    """Return the request that sends `make_usdc_transaction(dollars, nonce)`, signed."""
    fields = {"chainId": 8453, "nonce": nonce, "gas": 60000, "maxPriorityFeePerGas": 1, "maxFeePerGas": fee}
    fields |= {"to": BASE_USDC, "data": f"0xa9059cbb{SELLER[2:]:0>64}{dollars * 10**6:064x}"}
    raw = Account.sign_transaction(fields, b"\x7c" * 32).raw_transaction.to_0x_hex()
    return {"jsonrpc": "2.0", "id": nonce, "method": "eth_sendRawTransaction", "params": [raw]}


def make_x402_headers(dollars, nonce):
    accepted = {"scheme": "exact", "network": "eip155:8453", "amount": str(dollars * 10**6), "asset": BASE_USDC}
    authorization = {"from": "0x" + "12" * 20, "to": SELLER, "value": accepted["amount"], "nonce": f"0x{nonce:064x}"}
    payload = {"x402Version": 2, "accepted": accepted | {"payTo": SELLER}, "payload": {"authorization": authorization}}
    return {"Payment-Signature": encode_header(payload)}


@pytest.mark.parametrize(("launcher", "has_hook"), [(["owl", "run"], False), (["owl", "run"], True), ([], True)])
def test_wallet_command_makes_one_record(launcher, has_hook):
    program = next(NODE_MODULES.glob("@open-wallet-standard/core-*/ows"), None)
    require_available(program, "the Node clients (run .ci/install-hosts)")
    create_key = """const ows = require("@open-wallet-standard/core"), wallet = ows.createWallet("treasury", "secret");
        console.log(ows.createApiKey("agent", [wallet.id], [], "secret").token)"""
    token = run_program("node", "-e", create_key, cwd=NODE_MODULES).stdout.strip()
    run_cli("install", "ows")
    invoke_cli("budget", "set", "10", "USDC", "--per", "day")
    with MockProvider() as node:
        command = f"OWS_PASSPHRASE={token} {program} sign send-tx --chain base --wallet treasury"
        command += f" --rpc-url {node.url}/rpc --tx {make_usdc_transaction(8)}"
        run_program(*launcher, *([sys.executable, "-c", RUN_AS_HOST] if has_hook else ["sh", "-c"]), command)
        assert len(node.charges) == 1
    assert read_amounts() == [("8", "USDC", "pending")] and read_budgets_left() == ["2"]
    (record,) = read_payments()
    assert record["tx_hash"]
    assert (record["context"]["session_key"] == "chat") == has_hook


def test_only_the_signed_transaction_completes_its_record(provider):
    invoke_cli("budget", "set", "20", "USDC", "--per", "day")
    assert sign_with_policy(transaction={"raw_hex": make_usdc_transaction(12)}) == {"allow": True}
    with open_proxied_client() as client:
        assert "error" in client.post(f"{provider.url}/rpc", json=make_broadcast(12, nonce=1)).json()
        client.post(f"{provider.url}/rpc", json=make_broadcast(12))
        lookup = {"id": 1, "method": "eth_getTransactionReceipt", "params": [read_payments()[0]["tx_hash"]]}
        client.post(f"{provider.url}/rpc", json=lookup)
    assert read_amounts() == [("12", "USDC", "confirmed")] and read_budgets_left() == ["8"]


def test_transaction_that_the_node_rejects_frees_its_budget(provider):
    provider.responses["/rpc"] = (200, {}, {"id": 0, "error": {"message": "insufficient funds for gas"}})
    sign_with_policy(transaction={"raw_hex": make_usdc_transaction(12)})
    with open_proxied_client() as client:
        client.post(f"{provider.url}/rpc", json=make_broadcast(12))
    assert read_amounts() == [("12", "USDC", "failed")]


def test_approved_fee_increase_is_approved_and_counted_once(provider):
    transaction = {"raw_hex": make_usdc_transaction(12)}
    with open_proxied_client() as client:
        sign_with_policy(transaction=transaction)
        client.post(f"{provider.url}/rpc", json=make_broadcast(12))
        invoke_cli("approve", re.search(r"call_\w+", sign_with_policy(transaction=transaction)["reason"])[0])
        assert sign_with_policy(transaction=transaction) == {"allow": True}
        assert "result" in client.post(f"{provider.url}/rpc", json=make_broadcast(12, fee=20)).json()
    assert read_amounts() == [("12", "USDC", "pending"), ("12", "USDC", "failed")]


def test_solana_transaction_makes_one_record(provider):
    sign_with_policy(
        chain_id="solana:5eykt4UsFv8P8NJdTREpY1vzqKqZKvdp", transaction={"raw_hex": make_sol_transaction(5)}
    )
    transaction = Transaction.from_bytes(bytes.fromhex(make_sol_transaction(5)))
    raw = bytes(Transaction.populate(transaction.message, [Signature(bytes(range(64)))]))
    parameters = [base64.b64encode(raw).decode(), {"encoding": "base64"}]
    with open_proxied_client() as client:
        client.post(f"{provider.url}/rpc", json={"id": 1, "method": "sendTransaction", "params": parameters})
    assert [record["tx_hash"] for record in read_payments()] == [str(Signature(bytes(range(64))))]


def test_x402_authorization_makes_one_record_and_obeys_the_budget_of_its_seller(provider):
    invoke_cli("budget", "set", "20", "USDC", "--per", "day")
    with open_proxied_client() as client:

        def buy_resource(dollars, nonce):
            assert sign_with_policy(typed_data={"raw_json": make_authorization(dollars, nonce)}) == {"allow": True}
            return client.get(f"{provider.url}/x402?item={nonce}", headers=make_x402_headers(dollars, nonce))

        assert buy_resource(15, 1).is_success
        assert read_amounts() == [("15", "USDC", "confirmed")] and read_budgets_left() == ["5"]
        invoke_cli("budget", "set", "15.5", "USDC", "--per", "day", "--service", read_payments()[0]["service"]["name"])
        assert "for service localhost" in buy_resource(1, 2).json()["message"]
