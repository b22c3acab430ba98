"""Currencies, native coins and tokens, and their decimals."""

from typing import Final, NamedTuple

from owl_ledger.detect.parsing.identifiers import make_word_set
from owl_ledger.detect.registry.chains import CHAINS, TOKENS, normalize_address
from owl_ledger.model.money import FIAT_DECIMALS as FIAT_DECIMALS

USD_STABLECOINS: Final = make_word_set("USDC USDT USDT0 DAI PYUSD PATHUSD PUSD USDS USDG USAT RLUSD MUSD MEGAUSD")
_NATIVE_DECIMALS: Final = {chain.coin: chain.decimals for chain in CHAINS.values() if chain.coin not in FIAT_DECIMALS}
# Coins that exist on exactly one chain.
_NATIVE_CHAINS: Final = {
    chain.coin: name for name, chain in CHAINS.items() if not (chain.id or chain.test or chain.coin == "BTC")
}
# By symbol and chain, because they differ between chains: USDC has 18 on BSC. Without a chain, the first listed.
_TOKEN_DECIMALS: Final = {
    (token.symbol, chain): token.decimals for token in reversed(TOKENS) for chain in (token.chain, None)
}
# The symbols that identify an asset in names and free text. Most listed tokens are too ambiguous: LINK, CASH.
SYMBOLS: Final = frozenset(
    {*FIAT_DECIMALS, *USD_STABLECOINS, *_NATIVE_DECIMALS}
    | make_word_set("WETH EURC WBTC CBBTC MATIC LTC DOGE BCH XMR ZEC ATOM DOT ARB SEI STRK STX XTZ BONK JUP")
)
# Symbols that are also English words, and identify an asset only in upper case.
AMBIGUOUS_SYMBOLS: Final = make_word_set(
    "ALL BAM BOB CUP DOT GEL MAD MOP NEAR PEN PHP RON RUB SOS TON TOP TRY MON ADA APT ALGO"
)
_SYMBOL_ALIASES: Final = {
    "USDC.E": "USDC", "USD COIN": "USDC", "ETHER": "ETH", "ETHEREUM": "ETH", "SOLANA": "SOL", "BITCOIN": "BTC",
    "LITECOIN": "LTC", "MONERO": "XMR", "DOGECOIN": "DOGE", "ZCASH": "ZEC",
    "XBT": "BTC", "DOLLAR": "USD", "DOLLARS": "USD", "EURO": "EUR", "EUROS": "EUR",
}  # fmt: skip
_QUOTE_SYMBOLS: Final = (
    "USDT", "USDC", "FDUSD", "USD", "EUR", "GBP", "CAD", "AUD", "CHF", "JPY", "BRL", "TRY", "BTC", "XBT", "ETH", "BNB",
)  # fmt: skip
NATIVE_ASSET_IDS: Final = ("native", "0x" + "0" * 40, "0x" + "e" * 40)


class Asset(NamedTuple):
    symbol: str | None = None
    decimals: int | None = None
    chain: str | None = None  # Set if exactly one chain has the asset.


def resolve_asset(name: str, chain: str | None) -> Asset:
    """Resolve a currency code, a symbol or a token address. Unknown decimals stay None."""
    name = name.strip()
    if name.lower() in NATIVE_ASSET_IDS:
        native_chain = CHAINS.get(chain or "")
        return Asset(native_chain.coin, native_chain.decimals) if native_chain else Asset()
    if name.startswith("So1111111111111111111111111111111111111"):
        return Asset("SOL", 9, "solana")
    if len(name) > 20:
        return _resolve_address(normalize_address(name), chain)
    symbol = _SYMBOL_ALIASES.get(name.upper(), name.upper())
    if symbol in FIAT_DECIMALS:
        return Asset(symbol, FIAT_DECIMALS[symbol])
    if symbol in _NATIVE_DECIMALS:
        return Asset(symbol, _NATIVE_DECIMALS[symbol], None if chain else _NATIVE_CHAINS.get(symbol))
    if (symbol, None) in _TOKEN_DECIMALS:
        return Asset(symbol, _TOKEN_DECIMALS.get((symbol, chain)))
    is_symbol = (
        name.isascii() and name.isalnum() and name[0].isalpha() and 1 < len(name) <= (8 if name.isupper() else 5)
    )
    return Asset(symbol) if is_symbol or symbol in SYMBOLS else Asset()


def _resolve_address(address: str, chain: str | None) -> Asset:
    tokens = [token for token in TOKENS if token.address == address]
    # A Solana mint identifies its cluster, whichever one the call names.
    tokens = [token for token in tokens if chain in (None, token.chain)] or (tokens if chain == "solana" else [])
    if len({(token.symbol, token.decimals) for token in tokens}) != 1:
        return Asset()
    is_one_network = len({token.chain.partition("-")[0] for token in tokens}) == 1
    return Asset(tokens[0].symbol, tokens[0].decimals, tokens[0].chain if is_one_network else None)


def split_pair(pair: str, default_quote: str | None = None) -> tuple[str | None, str | None]:
    """Return the base and quote symbols of `ETH/USD`, `ETHUSDT` or `XETHZEUR`. A stock symbol has `default_quote`."""
    pair = pair.upper()
    parts = pair.replace("-", "/").replace("_", "/").split("/")
    if len(parts) == 2 and parts[1] in SYMBOLS:
        return parts[0], parts[1]
    if default_quote:
        return pair or None, default_quote
    if len(pair) == 8 and pair[0] == "X" and pair[4] in "XZ" and pair[5:] in _QUOTE_SYMBOLS:  # Kraken's long form.
        return pair[1:4], pair[5:]
    quote = next(filter(pair.endswith, _QUOTE_SYMBOLS), None)
    return pair.removesuffix(quote or "") or None, quote


def get_native_symbol(chain: str | None) -> str | None:
    """Return the asset of an amount in wei or ether; ETH if `chain` is None."""
    return resolve_asset("native", chain or "ethereum").symbol


def is_currency(word: str) -> bool:
    """Whether `word`, from a name or free text, identifies a known asset."""
    code = word.upper()
    return code in _SYMBOL_ALIASES or (code in SYMBOLS and (word == code or code not in AMBIGUOUS_SYMBOLS))
