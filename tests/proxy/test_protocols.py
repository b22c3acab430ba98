"""Payments in signed transactions and in payment headers, at their exact amounts."""

import base64
import hashlib
import json
from decimal import Decimal

import pytest
from eth_account import Account
from solders.hash import Hash
from solders.instruction import AccountMeta, Instruction
from solders.keypair import Keypair
from solders.pubkey import Pubkey
from solders.system_program import transfer
from solders.transaction import Transaction

from owl_ledger.detect.engine import analyze_call
from owl_ledger.detect.protocols.evm_transaction import decode_evm_transaction
from owl_ledger.detect.protocols.solana_transaction import decode_solana_transaction
from owl_ledger.model.call import Call
from tests.proxy.mock_provider import BASE_USDC, SELLER, encode_header
from tests.proxy.programs import open_proxied_client, read_amounts, read_payments
from tests.support.cli import invoke_cli

ACCOUNT = Account.from_key(b"\x7c" * 32)
PAYEE = "0x" + "12" * 20
FEES = {"maxFeePerGas": 9, "maxPriorityFeePerGas": 1}


def sign_evm(fees=FEES, **fields):
    return ACCOUNT.sign_transaction({"chainId": 8453, "nonce": 7, "gas": 60000, "to": PAYEE, **fees, **fields})


def encode_token_call(units, selector="0xa9059cbb"):
    return {"to": BASE_USDC, "data": f"{selector}{PAYEE[2:]:0>64}{units:064x}"}


def make_evm_call(signed, call_id=1):
    raw = signed if isinstance(signed, str) else signed.raw_transaction.to_0x_hex()
    return {"jsonrpc": "2.0", "id": call_id, "method": "eth_sendRawTransaction", "params": [raw]}


def make_solana_call(instructions):
    payer = Keypair.from_seed(bytes(32))
    transaction = Transaction.new_signed_with_payer(
        instructions(payer.pubkey()), payer.pubkey(), [payer], Hash.default()
    )
    parameters = [base64.b64encode(bytes(transaction)).decode(), {"encoding": "base64"}]
    return {"jsonrpc": "2.0", "id": 1, "method": "sendTransaction", "params": parameters}


def detect_legs(body):
    intent = analyze_call(Call("http_request", {"url": "https://node.example/", "method": "POST", "body": body})).intent
    return intent and [(intent.intent_type, leg.amount, leg.currency, leg.payee) for leg in intent.expected]


@pytest.mark.parametrize(
    "fields",
    [
        {"fees": {"gasPrice": 9}},
        {"fees": {"gasPrice": 9}, "chainId": None},
        {"fees": {"gasPrice": 9}, "accessList": []},
        {},
        {"authorizationList": [ACCOUNT.sign_authorization({"chainId": 8453, "address": PAYEE, "nonce": 8})]},
    ],
    ids=["legacy", "pre-155", "2930", "1559", "7702"],
)
def test_evm_transaction_matches_its_signer(fields):
    signed = sign_evm(value=15 * 10**17, **fields)
    (leg,) = decode_evm_transaction(bytes(signed.raw_transaction), "base").legs
    assert (leg.amount, leg.currency, leg.payee, leg.tx_hash) == (Decimal("1.5"), "ETH", PAYEE, signed.hash.to_0x_hex())
    assert leg.idempotency_key.endswith(f":{ACCOUNT.address.lower()}:7")


def test_evm_calls_are_classified():
    usdc = ("transfer", Decimal("2.5"), "USDC", PAYEE)
    token_call = encode_token_call(2_500_000)
    assert detect_legs(make_evm_call(sign_evm(**token_call))) == [usdc]
    assert detect_legs(make_evm_call(sign_evm(**token_call | {"data": token_call["data"] + "8021"}))) == [usdc]
    assert detect_legs(make_evm_call(sign_evm(**token_call, chainId=1))) == [("transfer", None, None, PAYEE)]
    assert detect_legs(make_evm_call(sign_evm(**encode_token_call(5, "0x095ea7b3")))) == [("grant", None, None, PAYEE)]
    assert detect_legs(make_evm_call(sign_evm(data="0x12345678"))) == [("transfer", None, None, PAYEE)]
    assert detect_legs(make_evm_call(sign_evm(value=0))) is None
    for undecodable in ("0x7f00", "0x02f8", "", "xyz"):
        assert detect_legs(make_evm_call(undecodable)) == [("transfer", None, None, None)]


def test_solana_instructions_are_classified():
    payee, source, program = (Pubkey(bytes([number]) * 32) for number in (1, 2, 3))
    token_program = Pubkey.from_string("TokenkegQfeZyiNwAJbNbGKPFXCWuBvf9Ss623VQ5DA")
    mint = Pubkey.from_string("EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v")

    def build_instructions(payer):
        accounts = [AccountMeta(key, key == payer, True) for key in (source, mint, payee, payer)]
        return [
            transfer({"from_pubkey": payer, "to_pubkey": payee, "lamports": 250_000_000}),
            Instruction(token_program, b"\x0c" + (1_500_000).to_bytes(8, "little") + b"\x06", accounts),
            Instruction(program, b"swap", accounts),
        ]

    assert detect_legs(make_solana_call(build_instructions)) == [
        ("transfer", Decimal("0.25"), "SOL", str(payee)),
        ("transfer", Decimal("1.5"), "USDC", str(payee)),
        ("transfer", None, None, str(program)),
    ]


def test_only_an_invoice_number_in_a_memo_makes_another_payment():
    memo_program = Pubkey.from_string("MemoSq4gqABAXKb96qnH8TysNcWxMyWCqXgDLGmfcHr")
    payer = Pubkey(bytes([1]) * 32)
    payment = transfer({"from_pubkey": payer, "to_pubkey": Pubkey(bytes([2]) * 32), "lamports": 5})
    terms = []
    for memo in (b"first try", b"second try", b"Invoice INV-1041", b"Invoice INV-1042"):
        transaction = Transaction.new_with_payer([payment, Instruction(memo_program, memo, [])], payer)
        terms.append(decode_solana_transaction(bytes(transaction), "solana").terms)
    assert terms[0] == terms[1] and len(set(terms)) == 3


def test_batch_is_recorded_and_refused_as_a_whole(provider):
    lookup = {"jsonrpc": "2.0", "id": "x", "method": "eth_chainId", "params": []}
    first = sign_evm(value=10**18)
    with open_proxied_client() as client:
        batch = [lookup, make_evm_call(first), make_evm_call(sign_evm(**encode_token_call(10**6), nonce=8), 2)]
        client.post(f"{provider.url}/rpc", json=batch)
        receipt = {"jsonrpc": "2.0", "id": 1, "method": "eth_getTransactionReceipt", "params": [first.hash.to_0x_hex()]}
        client.post(f"{provider.url}/rpc", json=receipt)
        assert sorted(read_amounts()) == [("1", "ETH", "confirmed"), ("1", "USDC", "pending")]
        errors = client.post(
            f"{provider.url}/rpc", json=[lookup, make_evm_call(sign_evm(value=10**18, nonce=9))]
        ).json()
    assert [(error["id"], error["error"]["code"]) for error in errors] == [("x", -32003), (1, -32003)]
    assert len(provider.charges) == 1


def test_replacement_is_the_same_payment(provider):
    invoke_cli("budget", "set", "3", "ETH", "--per", "day")
    attempts = [sign_evm(FEES | {"maxFeePerGas": fee}, value=2 * 10**18) for fee in (9, 9, 20, 30)]
    provider.drop_count = 1
    with open_proxied_client() as client:
        with pytest.raises(Exception, match="disconnected"):
            client.post(f"{provider.url}/rpc", json=make_evm_call(attempts[0]))
        for signed in attempts[1:3]:
            assert "result" in client.post(f"{provider.url}/rpc", json=make_evm_call(signed)).json()
    assert read_amounts() == [("2", "ETH", "pending")]
    with open_proxied_client() as client:
        assert "result" in client.post(f"{provider.url}/rpc", json=make_evm_call(attempts[3])).json()
        assert "error" in client.post(f"{provider.url}/rpc", json=make_evm_call(sign_evm(value=4 * 10**18))).json()
    assert [(row["amount"]["value"], row["tx_hash"]) for row in read_payments()] == [
        ("2", attempts[3].hash.to_0x_hex())
    ]


def make_invoice(preimage):
    number = int.from_bytes(hashlib.sha256(preimage).digest()) << 4
    payment_hash = "".join("qpzry9x8gf2tvdw0s3jn54khce6mua7l"[number >> shift & 31] for shift in range(255, -1, -5))
    return f"lnbc210n1pvjluezpp5{payment_hash}{'s3jn54khce6mu' * 8}"


def test_header_payments_have_their_exact_price(provider):
    preimage = bytes(range(32))
    offer = {"scheme": "exact", "network": "base", "maxAmountRequired": "20000", "asset": BASE_USDC, "payTo": SELLER}
    provider.responses = {
        "/x402": (402, {}, {"x402Version": 1, "accepts": [offer]}),
        "/l402": (402, {"WWW-Authenticate": f'L402 macaroon="AgE", invoice="{make_invoice(preimage)}"'}, {}),
    }
    authorization = {"authorization": {"to": SELLER, "value": "20000"}, "signature": "0x01"}
    x402 = encode_header({"x402Version": 1, "scheme": "exact", "network": "base", "payload": authorization})
    challenge = {"method": "stripe", "intent": "charge", "request": encode_header({"amount": "300", "currency": "usd"})}
    with open_proxied_client() as client:
        assert [client.get(provider.url + path).status_code for path in provider.responses] == [402, 402]
        client.get(f"{provider.url}/x402", headers={"X-Payment": x402})
        for path in ("/l402", "/l402", "/other"):
            assert client.get(provider.url + path, headers={"Authorization": f"L402 AgE:{preimage.hex()}"}).is_success
        for token, status in (("spt_1", 200), ("spt_2", 403)):
            credential = encode_header({"challenge": challenge, "payload": {"spt": token}})
            assert (
                client.get(f"{provider.url}/mpp", headers={"Authorization": f"Payment {credential}"}).status_code
                == status
            )
    assert [amount[:2] for amount in read_amounts()] == [("0.02", "USDC"), ("0.00000021", "BTC"), ("3", "USD")]
    assert preimage.hex() not in json.dumps(read_payments()) + invoke_cli("ledger", "export").stdout


def test_provider_on_another_host_is_recognized():
    requests = {
        "/v1/payouts": ({"Stripe-Version": "2026-01-28"}, "amount=1250&currency=usd"),
        "/v2/payments": ({"Square-Version": "2026-01-22"}, {"amount_money": {"amount": 1250, "currency": "USD"}}),
        "/v71/payments": ({"adyen-library-name": "adyen-node"}, {"amount": {"value": 1250, "currency": "USD"}}),
    }
    for path, (headers, body) in requests.items():
        arguments = {"method": "POST", "url": f"https://gateway.example{path}", "headers": headers, "body": body}
        (leg,) = analyze_call(Call("http_request", arguments)).intent.expected
        assert (leg.amount, leg.currency) == (Decimal("12.5"), "USD"), path
