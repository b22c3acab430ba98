"""Read transactions from a Solana node. Transfers are derived from balance changes, which covers every program."""

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import Final

from owl_ledger.detect.registry.chains import find_token, resolve_chain
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import to_major_units
from owl_ledger.reconcile.nodes.json_rpc import JsonRpcClient
from owl_ledger.reconcile.nodes.transaction import ChainTransaction, ChainTransfer

# A node refuses a transaction of a later version than the one named. jsonParsed lists looked-up accounts too.
_TRANSACTION_OPTIONS: Final = {"encoding": "jsonParsed", "commitment": "finalized", "maxSupportedTransactionVersion": 1}
_SOL_DECIMALS: Final = 9


class SolanaNode:
    hash_pattern = r"[1-9A-HJ-NP-Za-km-z]{64,88}"

    def __init__(self, rpc: JsonRpcClient) -> None:
        self._rpc = rpc
        with rpc.translate_parse_errors("a genesis hash"):
            cluster = f"solana:{rpc.call_method('getGenesisHash')[:32]}"
        # Any cluster id resolves to "solana" by its prefix, but only one is mainnet.
        chain_name = resolve_chain(cluster)
        self.chain = (
            chain_name if chain_name and (chain_name != "solana" or cluster.startswith("solana:5eykt4Us")) else cluster
        )

    def fetch_transaction(self, tx_hash: str, wallet: str | None, *, with_coin: bool) -> ChainTransaction | None:
        """Return None unless it is finalized. Beside token transfers, SOL is included only `with_coin`."""
        transaction = self._rpc.call_method("getTransaction", tx_hash, _TRANSACTION_OPTIONS)
        if transaction is None:
            return None
        with self._rpc.translate_parse_errors("a transaction"):
            if transaction["meta"]["err"] is not None:
                return ChainTransaction("failed")
            tokens = tuple(self._find_token_transfers(transaction["meta"]))
            return ChainTransaction(
                "settled", (*tokens, *_find_native_transfers(transaction)) if with_coin or not tokens else tokens
            )

    def _find_token_transfers(self, meta: JsonObject) -> Iterator[ChainTransfer]:
        changes: dict[tuple[str, int], dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for sign, side in ((-1, "preTokenBalances"), (1, "postTokenBalances")):
            for balance in meta.get(side) or ():
                token_amount, owner = (
                    balance["uiTokenAmount"],
                    balance.get("owner") or f"account {balance['accountIndex']}",
                )
                changes[balance["mint"], token_amount["decimals"]][owner] += sign * int(token_amount["amount"])
        for (mint, decimals), by_owner in changes.items():
            token = find_token(mint, self.chain)
            for transfer in _infer_transfers(by_owner, decimals, token.symbol if token else None):
                yield transfer._replace(unlisted_token=None if token else mint)


def _find_native_transfers(transaction: JsonObject) -> Iterator[ChainTransfer]:
    """Exclude the fee, and the rent of new token accounts."""
    meta = transaction["meta"]
    keys = [
        key if isinstance(key, str) else key["pubkey"] for key in transaction["transaction"]["message"]["accountKeys"]
    ]
    token_indexes = {
        balance["accountIndex"] for side in ("pre", "post") for balance in meta.get(f"{side}TokenBalances") or ()
    }
    balances = enumerate(zip(keys, meta["preBalances"], meta["postBalances"], strict=False))
    changes = {
        key: after - before + (index == 0) * meta["fee"]
        for index, (key, before, after) in balances
        if index not in token_indexes
    }
    return _infer_transfers(changes, _SOL_DECIMALS, "SOL")


def _infer_transfers(changes: dict[str, int], decimals: int, currency: str | None) -> Iterator[ChainTransfer]:
    senders = [owner for owner, change in changes.items() if change < 0]
    for owner, change in changes.items():
        if change > 0 and senders:
            amount = to_major_units(Decimal(change), decimals)
            yield ChainTransfer(senders[0] if len(senders) == 1 else None, owner, amount, currency)
