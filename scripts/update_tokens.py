"""Write detect/registry/tokens.tsv from the x402 package's default assets and Aave's token list.

It needs `x402[svm]`.

    python scripts/update_tokens.py node_modules/@aave-dao/aave-address-book/tokenlist.json
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from x402.mechanisms.evm.default_assets import DEFAULT_ASSETS as EVM_ASSETS
from x402.mechanisms.svm.default_assets import DEFAULT_ASSETS as SOLANA_ASSETS

from owl_ledger.detect.registry.chains import TOKENS_PATH, normalize_address, resolve_chain

_HEADER = "# symbol, decimals, chain, address. From x402 (Apache-2.0) and the Aave address book (MIT): see scripts/.\n"
_BRIDGED_SYMBOLS = {"USDBC": "USDC", "USD₮": "USDT", "USD₮0": "USDT0"}
# Upgraded in place to USDT0. Stored records and budgets name them USDT.
_USDT_ADDRESSES = ("0xc2132d05d31c914a87c6611c10748aeb04b58e8f", "0xfd086bc7cd5c481dcc9c85ebe478a1c0b69fcbb9")


def list_tokens(aave_path: Path) -> Iterator[tuple[str, int, str, str]]:
    for network, assets in (EVM_ASSETS | SOLANA_ASSETS).items():
        yield from ((asset["symbol"], asset["decimals"], network, asset["asset"]) for asset in assets)
    for token in json.loads(aave_path.read_text())["tokens"]:
        if "underlying" in token["tags"]:
            yield token["symbol"], token["decimals"], str(token["chainId"]), token["address"]


def main() -> None:
    rows = {}
    for name, decimals, network, address in list_tokens(Path(sys.argv[1])):
        symbol = _BRIDGED_SYMBOLS.get(name.upper(), name.upper()).removesuffix(".E")
        symbol = "USDT" if address.lower() in _USDT_ADDRESSES else symbol
        if symbol.isalnum():
            rows.setdefault((resolve_chain(network), normalize_address(address)), (symbol, decimals))
    lines = [f"{symbol}\t{decimals}\t{chain}\t{address}\n" for (chain, address), (symbol, decimals) in rows.items()]
    Path(TOKENS_PATH).write_text(_HEADER + "".join(lines))


if __name__ == "__main__":
    main()
