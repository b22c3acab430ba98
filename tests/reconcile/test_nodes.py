import socket
import time
from types import SimpleNamespace

import pytest
from web3 import Web3

from owl_ledger import Ledger
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import LedgerError, UsageError
from owl_ledger.reconcile.nodes import evm, json_rpc
from tests.support.accounting import (
    count_entries,
    format_record_amount,
    load_payment,
    load_payments,
    log_dated_payment,
    run_reconcile,
)
from tests.support.nodes import JsonRpcError, LocalEvm, serve_json_rpc

UNKNOWN_HASH = "0x" + "ab" * 32


@pytest.fixture(autouse=True)
def zero_retry_delays(monkeypatch):
    monkeypatch.setattr(json_rpc, "RETRY_DELAYS_SECONDS", (0, 0))


@pytest.fixture
def chain():
    chain = LocalEvm()
    chain.usdc = chain.deploy_token("USDC", 6)
    return chain


def reconcile_with_node(handler, *flags):
    with serve_json_rpc(handler) as url:
        return run_reconcile("--rpc", url, *flags)


def test_apply_resolves_timeout_revert_and_unrecorded_transfer(chain):
    call = Call("send_usdc", {"to": chain.merchant, "amount": "5"}, "s1", "c1")
    with Ledger() as ledger:
        ledger.before(call)
        sent = chain.transfer_token(chain.usdc, 5_000_000)
        (timed_out,) = ledger.after(call, Result("Error: timed out waiting for the receipt", is_error=True))
    assert timed_out["status"] == "unknown"
    reverted = log_dated_payment("9000 USDC", chain="anvil", tx_hash=chain.transfer_token(chain.usdc, 9_000_000_000))
    unrecorded = chain.transfer_token(chain.usdc, 1_250_000)

    entries = count_entries()
    report = reconcile_with_node(chain.handle_request, "--wallet", chain.wallet)
    assert not report["agrees"]
    assert count_entries() == entries
    assert [(row["reference"], row["amount"]) for row in report["only_in_statement"]] == [(unrecorded, "1.25")]

    assert reconcile_with_node(chain.handle_request, "--wallet", chain.wallet, "--apply")["agrees"]
    assert (load_payment(timed_out["id"])["status"], load_payment(timed_out["id"])["tx_hash"]) == ("confirmed", sent)
    assert (load_payment(reverted)["status"], load_payment(reverted)["failure_type"]) == ("failed", "pre_payment")
    assert (format_record_amount(load_payments()[-1]), load_payments()[-1]["payee"]) == (
        "1.25 USDC",
        chain.merchant.lower(),
    )
    second_report = reconcile_with_node(chain.handle_request, "--wallet", chain.wallet)
    assert (second_report["agrees"], len(second_report["matched"])) == (True, 3)
    with Ledger() as ledger:
        assert "Duplicate payment blocked" in ledger.before(call._replace(call_id="c2")).reason


def test_missing_amounts_use_on_chain_decimals(chain):
    dai = chain.deploy_token("DAI", 18)
    token = log_dated_payment("? unknown", tx_hash=chain.transfer_token(dai, 10**18 + 1), status="pending")
    coin = log_dated_payment(
        "0.4 ETH", chain="anvil", tx_hash=chain.send_transaction(to=chain.merchant, value=5 * 10**17)
    )
    assert reconcile_with_node(chain.handle_request, "--apply")["agrees"]
    assert (format_record_amount(load_payment(token)), load_payment(token)["status"]) == (
        "1.000000000000000001 DAI",
        "confirmed",
    )
    assert format_record_amount(load_payment(coin)) == "0.5 ETH"


def test_success_without_transfer_is_unchecked(chain):
    unknown = log_dated_payment(
        "5 USDC", chain="anvil", tx_hash=chain.send_transaction(to=chain.merchant), status="unknown"
    )
    assert [item["id"] for item in reconcile_with_node(chain.handle_request, "--apply")["unchecked"]] == [unknown]
    assert load_payment(unknown)["status"] == "unknown"


def test_forged_and_empty_transfers_are_never_recorded(chain):
    chain.forge_transfer_log(chain.deploy_token("USDC", 6), 500_000_000)
    chain.transfer_token(chain.usdc, 0)
    report = reconcile_with_node(chain.handle_request, "--wallet", chain.wallet, "--apply")
    assert (load_payments(), len(report["ignored"])) == ([], 1)


def test_logs_are_paged_within_the_nodes_limit_and_the_dates(chain):
    now = chain.web3.eth.get_block("latest")["timestamp"]
    chain.transfer_token(chain.usdc, 1)
    chain.tester.time_travel(now + 3 * 86400)
    expected_hashes = [chain.transfer_token(chain.usdc, units) for units in range(2, 9)]
    requested_blocks = []

    def handle_with_limit(method, params):
        if method == "eth_getLogs":
            first, last = (int(params[0][name], 16) for name in ("fromBlock", "toBlock"))
            if last - first >= 3:
                raise JsonRpcError("query returned more than 10000 results", -32005)
            requested_blocks.extend(range(first, last + 1))
        return chain.handle_request(method, params)

    first, last = (time.strftime("%F", time.gmtime(now + days * 86400)) for days in (2, 4))
    report = reconcile_with_node(handle_with_limit, "--wallet", chain.wallet, "--from", first, "--to", last)
    assert [row["reference"] for row in report["only_in_statement"]] == expected_hashes
    assert len(requested_blocks) == len(set(requested_blocks))


def test_log_search_aborts_above_max_pages(chain, monkeypatch):
    monkeypatch.setattr(evm, "FIRST_PAGE_BLOCKS", 1)
    monkeypatch.setattr(evm, "MAX_PAGES", 2)
    chain.tester.mine_blocks(5)
    assert (
        "later --from" in reconcile_with_node(chain.handle_request, "--wallet", chain.wallet)["unchecked"][0]["reason"]
    )


@pytest.mark.parametrize("failing", ["eth_getTransactionReceipt", "eth_call", "eth_getLogs"])
@pytest.mark.parametrize(
    "fault", [JsonRpcError("busy"), JsonRpcError(status=500), JsonRpcError(status=429), JsonRpcError(), "nonsense"]
)
def test_a_failed_request_never_changes_a_payment(chain, failing, fault):
    sent = chain.transfer_token(chain.usdc, 5_000_000)
    unknown = log_dated_payment(
        "5 USDC", chain="anvil", tx_hash=None if failing == "eth_getLogs" else sent, status="unknown"
    )

    def handle_with_fault(method, params):
        if method == failing and isinstance(fault, JsonRpcError):
            raise fault
        return fault if method == failing else chain.handle_request(method, params)

    report = reconcile_with_node(handle_with_fault, "--wallet", chain.wallet, "--apply")
    assert report["unchecked"]
    assert (report["agrees"], report["only_in_ledger"]) == (False, [])
    assert [(record["id"], record["status"]) for record in load_payments()] == [(unknown, "unknown")]


def test_rate_limited_request_is_retried(chain):
    log_dated_payment("5 USDC", chain="anvil", tx_hash=chain.transfer_token(chain.usdc, 5_000_000))
    request_numbers = iter(range(1000))

    def handle_with_limit(method, params):
        if next(request_numbers) % 2 == 0:
            raise JsonRpcError("project ID request rate exceeded", -32005)
        return chain.handle_request(method, params)

    assert reconcile_with_node(handle_with_limit)["agrees"]


def test_unknown_hash_is_listed_without_amendment(chain):
    paid = log_dated_payment("5 USDC", chain="anvil", tx_hash=UNKNOWN_HASH)
    assert [item["id"] for item in reconcile_with_node(chain.handle_request, "--apply")["only_in_ledger"]] == [paid]
    assert load_payment(paid)["status"] == "confirmed"


def test_a_node_of_another_chain_is_refused(chain):
    log_dated_payment("5 USDC", chain="base", tx_hash=UNKNOWN_HASH)
    with pytest.raises(LedgerError, match="serves anvil, and the ledger's payments are on base"):
        reconcile_with_node(chain.handle_request)
    with pytest.raises(LedgerError, match="serves anvil, not base"):
        reconcile_with_node(chain.handle_request, "--chain", "base")


def test_api_key_in_node_url_is_redacted():
    def reject_with_key(method, params):
        raise JsonRpcError("bad key s3cretkey123", status=401)

    with serve_json_rpc(reject_with_key) as url, pytest.raises(LedgerError, match=r"bad key …$"):
        run_reconcile("--rpc", f"{url}/v3/s3cretkey123")
    with socket.socket() as unbound_socket:
        unbound_socket.bind(("127.0.0.1", 0))
        with pytest.raises(LedgerError, match=r"^127.0.0.1:\d+ did not answer eth_chainId \(ConnectError\)$"):
            run_reconcile("--rpc", f"http://127.0.0.1:{unbound_socket.getsockname()[1]}/v3/s3cretkey123")
    with pytest.raises(UsageError, match="http"):
        run_reconcile("--rpc", "127.0.0.1:8545")


MINT = "EPjFWdd5AufqSSqeM2qN1xzybapC8G4wEGGkZwyTDt1v"


def make_solana_transaction(lamports, tokens=(), err=None):
    """`lamports` is each account's change, the fee included; `tokens` are (account, owner, before, after)."""

    def make_balances(side):
        return [
            {
                "accountIndex": index,
                "mint": MINT,
                "owner": owner,
                "uiTokenAmount": {"amount": str(amounts[side]), "decimals": 6},
            }
            for index, owner, *amounts in tokens
            if amounts[side] is not None
        ]

    meta = {"err": err, "fee": 5000, "preTokenBalances": make_balances(0), "postTokenBalances": make_balances(1)}
    meta |= {"preBalances": [10**10] * len(lamports), "postBalances": [10**10 + change for change in lamports]}
    return {"meta": meta, "transaction": {"message": {"accountKeys": [{"pubkey": f"Key{n}"} for n in range(3)]}}}


def make_solana_handler(transactions, genesis="5eykt4UsFv8P8NJdTREpY1vzqKqZKvdpKuc147dw2N9d"):
    def handle_request(method, params):
        if method == "getTransaction" and params[1].get("maxSupportedTransactionVersion", -1) < 1:
            raise JsonRpcError("Transaction version (1) is not supported by the requesting client.", -32015)
        if method not in ("getGenesisHash", "getTransaction"):
            raise JsonRpcError("Method not found", -32601)
        return genesis if method == "getGenesisHash" else transactions.get(params[0])

    return handle_request


def test_solana_amounts_exclude_fee_and_rent():
    tokens = [(1, "Wallet", 9_000_000, 8_998_000), (2, "Shop", None, 2000)]
    transactions = {
        "A" * 88: make_solana_transaction([-2_044_280, 0, 2_039_280], tokens),
        "B" * 88: make_solana_transaction([-250_005_000, 250_000_000, 0]),
        "C" * 88: make_solana_transaction([-5000, 0, 0], err={"InstructionError": [0, {"Custom": 1}]}),
    }
    amounts = {"A": "? unknown", "B": "0.25 USDC", "C": "3 USDC", "D": "4 USDC"}
    ids = [
        log_dated_payment(amount, chain="solana", tx_hash=letter * 88, status="pending")
        for letter, amount in amounts.items()
    ]
    assert [
        item["id"] for item in reconcile_with_node(make_solana_handler(transactions), "--apply")["only_in_ledger"]
    ] == ids[3:]
    assert [(format_record_amount(record), record["status"]) for record in load_payments()] == [
        ("0.002 USDC", "confirmed"),
        ("0.25 SOL", "confirmed"),
        ("3 USDC", "failed"),
        ("4 USDC", "pending"),
    ]


@pytest.mark.parametrize("genesis", ["EtWTRABZaYq6iMfeYKouRu166VU2xqa1wcaWoxPkrZBG", "7" * 44])
def test_other_solana_cluster_is_not_mainnet(genesis):
    log_dated_payment("1 USDC", chain="solana", tx_hash="A" * 88)
    with pytest.raises(LedgerError, match="the ledger's payments are on solana"):
        reconcile_with_node(make_solana_handler({}, genesis))


BASE_USDC = "0x833589fcd6edb6e08f4c7c32d4f71b54bda02913"
ENTRY_POINT = "0x0000000071727De22E5E9d8BAf0edAc6f37da032"
WALLET, MERCHANT, PAYMASTER, THIRD_PARTY = ("0x" + digit * 40 for digit in "1234")


def make_log(contract, signature, addresses, *words):
    topics = [Web3.keccak(text=signature).to_0x_hex(), *(f"0x{int(address, 16):064x}" for address in addresses)]
    return {"address": contract, "topics": topics, "data": "0x" + "".join(f"{word:064x}" for word in words)}


def make_transfer_log(payee, units, contract=BASE_USDC, sender=WALLET):
    return make_log(contract, "Transfer(address,address,uint256)", (sender, payee), units)


def make_operation_log(is_successful, sender=WALLET, contract=ENTRY_POINT):
    signature = "UserOperationEvent(bytes32,address,address,uint256,bool,uint256,uint256)"
    return make_log(contract, signature, ("0x1", sender, PAYMASTER), 7, is_successful, 1, 1)


GAS_LOG = make_transfer_log(PAYMASTER, 12_000)
RECEIPT_CASES = {
    "reverted operation": ("50 USDC", [GAS_LOG, make_operation_log(False)], "50 USDC", "failed"),
    "forged revert": ("50 USDC", [make_operation_log(False, contract=THIRD_PARTY)], "50 USDC", "unknown"),
    "paymaster gas": (
        "? USDC",
        [GAS_LOG, make_transfer_log(MERCHANT, 5_000_000), make_operation_log(True)],
        "5 USDC",
        "confirmed",
    ),
    "gas without an event": ("50 USDC", [GAS_LOG], "50 USDC", "unknown"),
    "bundle with a revert": (
        "50 USDC",
        [
            make_operation_log(False),
            make_transfer_log(MERCHANT, 1, sender=THIRD_PARTY),
            make_operation_log(True, THIRD_PARTY),
        ],
        "50 USDC",
        "unknown",
    ),
    "native transfer log": (
        "? ETH",
        [make_transfer_log(MERCHANT, 10**18, "0x" + "f" * 39 + "e")],
        "1 ETH",
        "confirmed",
    ),
    "fee manager": (
        "? USDC",
        [make_transfer_log("0xfeec" + "0" * 36, 9), make_transfer_log(MERCHANT, 10**6)],
        "1 USDC",
        "confirmed",
    ),
}


@pytest.mark.parametrize("name", RECEIPT_CASES)
def test_gas_transfers_never_confirm_or_add_a_payment(name):
    money, logs, expected_money, expected_status = RECEIPT_CASES[name]
    log_dated_payment(money, chain="base", tx_hash=UNKNOWN_HASH, payee=MERCHANT, status="unknown")
    responses = {"eth_chainId": hex(8453), "eth_getTransactionReceipt": {"status": "0x1", "logs": logs}}
    reconcile_with_node(lambda method, params: responses.get(method), "--apply")
    assert [(format_record_amount(record), record["status"]) for record in load_payments()] == [
        (expected_money, expected_status)
    ]


def test_log_search_names_contracts_if_the_node_requires_them(chain, monkeypatch):
    expected_hash = chain.transfer_token(chain.usdc, 5)
    token = SimpleNamespace(chain=evm.resolve_chain("31337") or "", address=chain.usdc)
    monkeypatch.setattr(evm, "TOKENS", [token])

    def require_address(method, params):
        if method == "eth_getLogs" and "address" not in params[0]:
            raise JsonRpcError("Please specify an address in your request", -32701)
        return chain.handle_request(method, params)

    report = reconcile_with_node(require_address, "--wallet", chain.wallet)
    assert [row["reference"] for row in report["only_in_statement"]] == [expected_hash]
