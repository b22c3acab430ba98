"""Chains and their tokens: names, ids, coins, decimals and explorers."""

import os
from functools import lru_cache
from typing import Final, NamedTuple

from owl_ledger.detect.parsing.identifiers import split_alphanumeric


class Chain(NamedTuple):
    name: str
    id: int | None  # EIP-155; None for a non-EVM chain.
    coin: str
    decimals: int
    explorer: str | None  # The URL of a transaction, with {} for its hash.
    test: bool = False


class TokenContract(NamedTuple):
    symbol: str
    decimals: int
    chain: str
    address: str  # In lower case on the EVM.


_CHAINS: Final = (
    Chain("ethereum", 1, "ETH", 18, "https://etherscan.io/tx/{}"),
    Chain("sepolia", 11155111, "ETH", 18, "https://sepolia.etherscan.io/tx/{}", test=True),
    Chain("holesky", 17000, "ETH", 18, "https://holesky.etherscan.io/tx/{}", test=True),
    Chain("hoodi", 560048, "ETH", 18, "https://hoodi.etherscan.io/tx/{}", test=True),
    Chain("base", 8453, "ETH", 18, "https://basescan.org/tx/{}"),
    Chain("base-sepolia", 84532, "ETH", 18, "https://sepolia.basescan.org/tx/{}", test=True),
    Chain("polygon", 137, "POL", 18, "https://polygonscan.com/tx/{}"),
    Chain("polygon-amoy", 80002, "POL", 18, "https://amoy.polygonscan.com/tx/{}", test=True),
    Chain("arbitrum", 42161, "ETH", 18, "https://arbiscan.io/tx/{}"),
    Chain("arbitrum-sepolia", 421614, "ETH", 18, "https://sepolia.arbiscan.io/tx/{}", test=True),
    Chain("optimism", 10, "ETH", 18, "https://optimistic.etherscan.io/tx/{}"),
    Chain("optimism-sepolia", 11155420, "ETH", 18, "https://sepolia-optimism.etherscan.io/tx/{}", test=True),
    Chain("avalanche", 43114, "AVAX", 18, "https://snowtrace.io/tx/{}"),
    Chain("avalanche-fuji", 43113, "AVAX", 18, "https://testnet.snowtrace.io/tx/{}", test=True),
    Chain("bsc", 56, "BNB", 18, "https://bscscan.com/tx/{}"),
    Chain("bsc-testnet", 97, "BNB", 18, "https://testnet.bscscan.com/tx/{}", test=True),
    Chain("gnosis", 100, "XDAI", 18, "https://gnosisscan.io/tx/{}"),
    Chain("celo", 42220, "CELO", 18, "https://celoscan.io/tx/{}"),
    Chain("monad", 143, "MON", 18, None),
    Chain("monad-testnet", 10143, "MON", 18, None, test=True),
    Chain("sei", 1329, "SEI", 18, None),
    Chain("sei-testnet", 1328, "SEI", 18, None, test=True),
    Chain("linea", 59144, "ETH", 18, "https://lineascan.build/tx/{}"),
    Chain("tempo", 4217, "USD", 18, None),
    Chain("tempo-testnet", 42431, "USD", 18, None, test=True),
    Chain("anvil", 31337, "ETH", 18, None, test=True),
    Chain("solana", None, "SOL", 9, "https://explorer.solana.com/tx/{}"),
    Chain("solana-devnet", None, "SOL", 9, "https://explorer.solana.com/tx/{}?cluster=devnet", test=True),
    Chain("solana-testnet", None, "SOL", 9, "https://explorer.solana.com/tx/{}?cluster=testnet", test=True),
    Chain("bitcoin", None, "BTC", 8, "https://mempool.space/tx/{}"),
    Chain("bitcoin-testnet", None, "BTC", 8, "https://mempool.space/testnet/tx/{}", test=True),
    Chain("bitcoin-signet", None, "BTC", 8, "https://mempool.space/signet/tx/{}", test=True),
    Chain("bitcoin-regtest", None, "BTC", 8, None, test=True),
    Chain("lightning", None, "BTC", 8, None),
    Chain("stellar", None, "XLM", 7, "https://stellar.expert/explorer/public/tx/{}"),
    Chain("xrpl", None, "XRP", 6, "https://livenet.xrpl.org/transactions/{}"),
    Chain("tron", None, "TRX", 6, "https://tronscan.org/#/transaction/{}"),
    Chain("sui", None, "SUI", 9, None),
    Chain("aptos", None, "APT", 8, None),
    Chain("near", None, "NEAR", 24, None),
    Chain("ton", None, "TON", 9, None),
    Chain("hedera", None, "HBAR", 8, None),
    Chain("algorand", None, "ALGO", 6, None),
    Chain("cardano", None, "ADA", 6, None),
)
CHAINS: Final = {chain.name: chain for chain in _CHAINS}
CHAINS_BY_ID: Final = {chain.id: chain for chain in _CHAINS if chain.id}

# Chains that are known only by id or full name, because their names are common words.
_OTHER_CHAINS: Final = {
    14: "flare", 50: "xdc", 51: "xdc-testnet", 146: "sonic", 324: "zksync", 988: "stable", 1088: "metis",
    1868: "soneium", 2201: "stable-testnet", 4326: "megaeth", 5000: "mantle", 5042: "arc", 9745: "plasma",
    31611: "mezo-testnet", 31612: "mezo", 36900: "adi", 38833: "igra", 57073: "ink", 72344: "radius-testnet",
    181228: "hpp-sepolia", 190415: "hpp", 534352: "scroll", 723487: "radius", 5042002: "arc-testnet",
    11142220: "celo-sepolia",
}  # fmt: skip

TOKENS_PATH: Final = os.path.join(os.path.dirname(__file__), "tokens.tsv")
# Tokens that the sources of tokens.tsv lack.
_EXTRA_TOKENS: Final = (
    TokenContract("USDC", 6, "sepolia", "0x1c7d4b196cb0c7b01d743fbc6116a902379c7238"),
    TokenContract("USDC", 6, "polygon-amoy", "0x41e94eb019c0762f9bfcf9fb1e58725bfb0e7582"),
    TokenContract("USDC", 6, "avalanche-fuji", "0x5425890298aed601595a70ab815c96711a31bc65"),
    TokenContract("USDC", 6, "tempo", "0x20c000000000000000000000b9537d11c60e8b50"),
    TokenContract("PATHUSD", 6, "tempo", "0x20c0000000000000000000000000000000000000"),
    TokenContract("PATHUSD", 6, "tempo-testnet", "0x20c0000000000000000000000000000000000000"),
    TokenContract("SOL", 9, "solana", "So11111111111111111111111111111111111111112"),
    TokenContract("PUSD", 6, "polygon", "0xc011a7e12a19f7b1f670d46f03b03f3342e82dfb"),
)


def _load_tokens() -> tuple[TokenContract, ...]:
    with open(TOKENS_PATH, encoding="utf-8") as file:
        rows = [line.split() for line in file if not line.startswith("#")]
    return *(TokenContract(symbol, int(decimals), *rest) for symbol, decimals, *rest in rows), *_EXTRA_TOKENS


TOKENS: Final = _load_tokens()

_SOLANA_CLUSTERS: Final = {
    "102": "solana-testnet",
    "103": "solana-devnet",
    "5eykt4UsFv8P8NJdTREpY1vzqKqZKvdp": "solana",
    "EtWTRABZaYq6iMfeYKouRu166VU2xqa1": "solana-devnet",
    "4uhcVJyU9pJkvQyS88uRDiswHXSCkY3z": "solana-testnet",
}
_ETHEREUM_WORDS: Final = ("ethereum", "mainnet", "testnet", "devnet", "homestead", "evm", "erc")
_SOLANA_MONIKERS: Final = {"d": "devnet", "ud": "devnet", "t": "testnet", "ut": "testnet"}
# Aliases of chains, in names and in the host names of nodes and explorers.
_ALIASES: Final = {
    "eth": "ethereum", "etherscan": "ethereum", "basescan": "base", "matic": "polygon", "polygonscan": "polygon",
    "arb": "arbitrum", "arb1": "arbitrum", "arbiscan": "arbitrum", "opt": "optimism", "op": "optimism",
    "optimistic": "optimism", "avax": "avalanche", "snowtrace": "avalanche", "bnb": "bsc", "bscscan": "bsc",
    "sol": "solana", "solscan": "solana", "btc": "bitcoin", "mempool": "bitcoin", "xrp": "xrpl",
    "fuji": "avalanche", "amoy": "polygon", "holesky": "ethereum", "hoodi": "ethereum", "sepolia": "ethereum",
}  # fmt: skip
_TEST_WORDS: Final = ("sepolia", "holesky", "hoodi", "amoy", "fuji", "devnet", "signet", "regtest", "testnet")


def find_token(address: str, chain: str | None = None) -> TokenContract | None:
    """Return the token at `address` on `chain`, or on the first chain that has it if `chain` is None."""
    address = normalize_address(address)
    return next((token for token in TOKENS if token.address == address and chain in (None, token.chain)), None)


def normalize_address(address: str) -> str:
    return address.lower() if address[:2] in ("0x", "0X") else address


def is_testnet(chain: str | None) -> bool:
    return chain is not None and (CHAINS[chain].test if chain in CHAINS else chain.endswith(_TEST_WORDS))


def build_explorer_url(chain: str | None, tx_hash: str) -> str | None:
    template = CHAINS[chain].explorer if chain in CHAINS else None
    return template.format(tx_hash) if template and tx_hash.isascii() and tx_hash.isalnum() else None


def resolve_chain(*hints: str) -> str | None:
    """Resolve names, ids, CAIP-2 ids and node URLs, in combination: "solana" and "devnet"."""
    return _resolve_chain_cached(tuple(hint[:200] for hint in hints[:8]))


@lru_cache(maxsize=256)
def _resolve_chain_cached(hints: tuple[str, ...]) -> str | None:
    words: list[str] = []
    for hint in hints:
        number = hint.removeprefix("eip155:")
        if number.isascii() and number.isdigit():
            chain = CHAINS_BY_ID.get(int(number))
            return chain.name if chain else _OTHER_CHAINS.get(int(number), f"eip155:{number}")
        if len(hints) == 1 and hint in _OTHER_CHAINS.values():
            return hint
        if hint.startswith("solana:") and hint[7:39] in _SOLANA_CLUSTERS:
            return _SOLANA_CLUSTERS[hint[7:39]]
        words += split_alphanumeric(hint)
    families = [_ALIASES.get(word, word) for word in words if word in _ALIASES or word in CHAINS]
    # "ethereum" also names the family of every EVM chain.
    family = next((name for name in families if name != "ethereum"), families[0] if families else None)
    if family is None:
        return "ethereum" if "mainnet" in words and "infura" in words and len(words) < 8 else None
    if family == "ethereum" and hints[-1].isalpha() and hints[-1].lower() not in (*_ALIASES, *_ETHEREUM_WORDS):
        return hints[-1].lower()  # A network of the family that isn't listed here.
    words = [_SOLANA_MONIKERS.get(word, word) for word in words] if family == "solana" else words
    network = next((word for word in _TEST_WORDS if word in words), None)
    if network is None or family == "lightning":
        return family
    if family == "ethereum" and network in CHAINS:
        return network
    testnets = [name for name in CHAINS if name.startswith(f"{family}-")]
    return testnets[0] if network == "testnet" and len(testnets) == 1 else f"{family}-{network}"
