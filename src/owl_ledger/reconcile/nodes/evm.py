"""Read transactions and a wallet's ERC-20 transfers from an EVM node."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Final, NamedTuple

from owl_ledger.detect.protocols.evm import TRANSFER_TOPIC
from owl_ledger.detect.registry.chains import CHAINS, TOKENS, find_token, resolve_chain
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.money import to_major_units
from owl_ledger.reconcile.model import WEI_DECIMALS, parse_token_symbol
from owl_ledger.reconcile.nodes.json_rpc import JsonRpcClient, NodeError, NodeRejectionError
from owl_ledger.reconcile.nodes.transaction import ChainTransaction, ChainTransfer

FIRST_PAGE_BLOCKS: Final = 128_000  # Halving reaches the common limits of 2,000, 1,000 and 500 exactly.
MAX_PAGES: Final = 20_000
_DECIMALS_SELECTOR: Final = "0x313ce567"
_SYMBOL_SELECTOR: Final = "0x95d89b41"
USER_OPERATION_TOPIC: Final = "0x49628fd1471006c1482da88028e9ce4dbb080b815c9b0344d39e5a8e6ec1419f"
# ERC-4337 versions 0.6 to 0.8. Any other contract could log a forged failure.
_ENTRY_POINTS: Final = (
    "0x5ff137d4b0fdcd49dca30c7cf57e578a026d2789",
    "0x0000000071727de22e5e9d8baf0edac6f37da032",
    "0x4337084d9e255ff0702461cf8895ce9e3b5ff108",
)
_NATIVE_TRANSFER_EMITTER: Final = "0x" + "f" * 39 + "e"  # EIP-7708.
_TEMPO_FEE_MANAGER: Final = "0xfeec" + "0" * 36


class _UserOperation(NamedTuple):
    sender: str
    paymaster: str
    is_successful: bool
    is_authentic: bool


def _parse_user_operations(logs: list[JsonObject]) -> list[_UserOperation]:
    return [
        _UserOperation(
            _parse_address(log["topics"][2]),
            _parse_address(log["topics"][3]),
            bool(int(log["data"][66:130], 16)),
            log["address"].lower() in _ENTRY_POINTS,
        )
        for log in logs
        if len(log["topics"]) == 4 and log["topics"][0].lower() == USER_OPERATION_TOPIC
    ]


def _find_gas_addresses(operations: list[_UserOperation]) -> set[str | None]:
    """Return the addresses whose token transfers pay for or refund gas."""
    return {_TEMPO_FEE_MANAGER, *(operation.paymaster for operation in operations if int(operation.paymaster, 16))}


def _parse_quantity(quantity: Json) -> int:
    return quantity if type(quantity) is int else int(quantity, 16)


def _parse_address(topic: str) -> str:
    return "0x" + topic[-40:].lower()


class EvmNode:
    hash_pattern = r"0[xX][0-9a-fA-F]{64}"

    def __init__(self, rpc: JsonRpcClient) -> None:
        self._rpc = rpc
        with rpc.translate_parse_errors("a chain id"):
            self.chain = resolve_chain(str(_parse_quantity(rpc.call_method("eth_chainId")))) or ""
        self.lists_only_known_tokens = False
        self._coin = CHAINS[self.chain].coin if self.chain in CHAINS else None
        self._get_token_metadata = cache(self._fetch_token_metadata)
        self._get_block_time = cache(self._fetch_block_time)

    def fetch_transaction(self, tx_hash: str, wallet: str | None, *, with_coin: bool) -> ChainTransaction | None:
        """Return None for an unknown hash. Beside token transfers, the native coin is included only `with_coin`."""
        receipt = self._rpc.call_method("eth_getTransactionReceipt", tx_hash)
        if receipt is None:
            return ChainTransaction("pending") if self._rpc.call_method("eth_getTransactionByHash", tx_hash) else None
        with self._rpc.translate_parse_errors("a receipt"):
            if {0: "failed", 1: "settled"}[_parse_quantity(receipt["status"])] == "failed":
                return ChainTransaction("failed")
            operations = _parse_user_operations(receipt["logs"])
            # A reverted operation still pays for gas, inside a transaction that succeeds.
            own_operations = [operation for operation in operations if operation.sender == wallet] or operations
            failed = [operation for operation in own_operations if not operation.is_successful]
            if failed == own_operations != [] and all(operation.is_authentic for operation in failed):
                return ChainTransaction("failed")
            gas_addresses = _find_gas_addresses(operations)
            logged = [transfer for log in receipt["logs"] if (transfer := self._parse_transfer(log))]
            transfers = [transfer for transfer in logged if gas_addresses.isdisjoint((transfer.sender, transfer.payee))]
            has_native_logs = any(log["address"].lower() == _NATIVE_TRANSFER_EMITTER for log in receipt["logs"])
            if not has_native_logs and (with_coin or not transfers):
                sent = self._rpc.call_method("eth_getTransactionByHash", tx_hash)
                if sent and (wei := _parse_quantity(sent["value"])):
                    addresses = _parse_address(sent["from"]), sent["to"] and _parse_address(sent["to"])
                    transfers.append(ChainTransfer(*addresses, to_major_units(Decimal(wei), WEI_DECIMALS), self._coin))
            return ChainTransaction("settled", tuple(transfers), bool(failed))

    def is_gas_transfer(self, tx_hash: str, transfer: ChainTransfer) -> bool:
        receipt = self._rpc.call_method("eth_getTransactionReceipt", tx_hash)
        with self._rpc.translate_parse_errors("a receipt"):
            operations = _parse_user_operations(receipt["logs"] if receipt else [])
        own_operations = [
            operation for operation in operations if operation.sender == transfer.sender and operation.is_authentic
        ]
        are_all_failed = bool(own_operations) and not any(operation.is_successful for operation in own_operations)
        return are_all_failed or transfer.payee in _find_gas_addresses(own_operations)

    def iterate_outgoing_transfers(
        self, wallet: str, start_time: datetime, end_time: datetime
    ) -> Iterator[tuple[str, datetime, ChainTransfer]]:
        """Yield the hash, time and transfer of each log from `wallet` in [start_time, end_time)."""
        with self._rpc.translate_parse_errors("a block or a log"):
            head = _parse_quantity(self._rpc.call_method("eth_blockNumber"))
            for log in self._iterate_logs(
                wallet, self._find_first_block(start_time, head), self._find_first_block(end_time, head) - 1
            ):
                transfer = self._parse_transfer(log)
                if transfer and transfer.sender == wallet != transfer.payee:
                    seconds = self._get_block_time(_parse_quantity(log["blockNumber"]))
                    yield log["transactionHash"], datetime.fromtimestamp(seconds, UTC), transfer

    def fetch_signer(self, tx_hash: str) -> str:
        with self._rpc.translate_parse_errors("a transaction"):
            return _parse_address(self._rpc.call_method("eth_getTransactionByHash", tx_hash)["from"])

    def _find_first_block(self, time: datetime, head: int) -> int:
        """Return the first block at or after `time`. Search backwards from `head`: a node may lack old blocks."""

        def is_reached(block: int) -> bool:
            return self._get_block_time(block) >= time.timestamp()

        upper_bound, step = head + 1, 1
        while upper_bound > 0 and is_reached(max(0, upper_bound - step)):
            upper_bound, step = max(0, upper_bound - step), step * 2
        return bisect_left(range(upper_bound), True, lo=max(0, upper_bound - step), key=is_reached)

    def _fetch_block_time(self, block: int) -> int:
        header = self._rpc.call_method("eth_getBlockByNumber", hex(block), False)
        if header is None:
            raise NodeError(f"{self._rpc.host} lacks block {block}: give a later --from, or use an archive node")
        return _parse_quantity(header["timestamp"])

    def _iterate_logs(self, wallet: str, first: int, last: int) -> Iterator[JsonObject]:
        """Nodes report their range limits in no standard way, so a rejected range is halved and retried."""
        log_filter: JsonObject = {"topics": [TRANSFER_TOPIC, "0x" + wallet[2:].zfill(64)]}
        span = FIRST_PAGE_BLOCKS
        while first <= last:
            end = min(last, first + span - 1)
            try:
                yield from self._rpc.call_method(
                    "eth_getLogs", {"fromBlock": hex(first), "toBlock": hex(end), **log_filter}
                )
            except NodeRejectionError as error:
                # Some public nodes require contract addresses, which limits the search to known tokens.
                contracts = [token.address for token in TOKENS if token.chain == self.chain]
                if "specify an address" in str(error).lower() and contracts and "address" not in log_filter:
                    log_filter["address"], self.lists_only_known_tokens = contracts, True
                    continue
                if end == first:
                    raise
                while span > end - first:
                    span //= 2
                continue
            first = end + 1
            if (last - first) // span > MAX_PAGES:
                raise NodeError(
                    f"{self._rpc.host} gives logs for {span} blocks at a time, so these dates need over "
                    f"{MAX_PAGES:,} requests: give a later --from, or use another node"
                )

    def _parse_transfer(self, log: JsonObject) -> ChainTransfer | None:
        """Ignore NFT transfers, which have four topics, and zero transfers, which anyone can log for any wallet."""
        topics = log["topics"]
        if len(topics) != 3 or topics[0].lower() != TRANSFER_TOPIC or log.get("removed") or len(log["data"]) < 3:
            return None
        units, contract = int(log["data"][:66], 16), log["address"].lower()
        if not units:
            return None
        addresses = _parse_address(topics[1]), _parse_address(topics[2])
        if contract == _NATIVE_TRANSFER_EMITTER:
            return ChainTransfer(*addresses, to_major_units(Decimal(units), WEI_DECIMALS), self._coin)
        token = find_token(contract, self.chain)
        symbol, decimals = (token.symbol, token.decimals) if token else self._get_token_metadata(contract)
        amount = None if decimals is None else to_major_units(Decimal(units), decimals)
        return ChainTransfer(*addresses, amount, symbol, None if token else contract)

    def _fetch_token_metadata(self, contract: str) -> tuple[str | None, int | None]:
        """Return the symbol and decimals. Both are optional in ERC-20, and never assumed."""
        decimals, symbol = (
            self._call_contract(contract, _DECIMALS_SELECTOR),
            self._call_contract(contract, _SYMBOL_SELECTOR),
        )
        # A string follows its offset and length. A few old tokens return bytes32.
        text = symbol[64 : 64 + int.from_bytes(symbol[32:64])] if len(symbol) > 32 else symbol.rstrip(b"\0")
        decimal_count = int.from_bytes(decimals) if len(decimals) == 32 else None
        return parse_token_symbol(
            text.decode(errors="replace")
        ), decimal_count if decimal_count is not None and decimal_count < 78 else None

    def _call_contract(self, contract: str, selector: str) -> bytes:
        try:
            return bytes.fromhex(self._rpc.call_method("eth_call", {"to": contract, "data": selector}, "latest")[2:])
        except NodeRejectionError as error:
            if "revert" in str(error).lower() or "invalid opcode" in str(error).lower():
                return b""
            raise
