"""Currencies, tokens and transactions against their sources."""

import pytest

from owl_ledger.detect.protocols.evm import decode_raw_transaction
from owl_ledger.detect.registry.assets import Asset, resolve_asset, split_pair
from owl_ledger.detect.registry.chains import is_testnet, resolve_chain
from owl_ledger.model.money import FIAT_DECIMALS

ADDRESS = "0x" + "12" * 20


def test_fiat_decimals_match_iso_4217():
    from iso4217 import Currency

    accounting_units = {"VED", "BOV", "CHE", "CHW", "CLF", "COU", "MXV", "USN", "UYI", "UYW", "XAD"}
    listed = {currency.code: currency.exponent for currency in Currency if currency.exponent is not None}
    assert {code: FIAT_DECIMALS.get(code) for code in listed.keys() - accounting_units} == {
        code: exponent for code, exponent in listed.items() if code not in accounting_units
    }


def test_every_x402_evm_default_asset_resolves():
    from x402.mechanisms.evm.default_assets import DEFAULT_ASSETS

    for network, assets in DEFAULT_ASSETS.items():
        for asset in assets:
            resolved = resolve_asset(asset["asset"], resolve_chain(network))
            assert resolved[:2] == (asset["symbol"].upper().removesuffix(".E"), asset["decimals"]), network


@pytest.mark.parametrize(
    ("name", "chain", "expected"),
    [
        ("0x2260FAC5E5542a773Aa44fBCfeDf7C193bc2C599", None, Asset("WBTC", 8, "ethereum")),
        ("0x2260FAC5E5542a773Aa44fBCfeDf7C193bc2C599", "base", Asset()),
        ("0x4200000000000000000000000000000000000006", None, Asset("WETH", 18)),
        ("2b1kV6DkPAnxd5ixfnxCpjxmKwqjjaYmCZfHsFu24GXo", "solana", Asset("PYUSD", 6, "solana")),
        ("USDC", None, Asset("USDC", 6)),
        ("USDT", None, Asset("USDT", 6)),
        ("USDC", "bsc", Asset("USDC", 18)),
        ("USDC", "sui", Asset("USDC")),
    ],
)
def test_token_resolves_by_address_or_by_symbol_and_chain(name, chain, expected):
    assert resolve_asset(name, chain) == expected


def test_chain_name_that_is_a_common_word_resolves_only_alone():
    assert [resolve_chain(hint) for hint in ("988", "stable", "https://stable.example.com")] == [
        "stable",
        "stable",
        None,
    ]
    assert is_testnet(resolve_chain("eip155:5042002")) and not is_testnet(resolve_chain("eip155:5042"))


@pytest.mark.parametrize(
    ("pair", "default_quote", "expected"),
    [
        ("ETH/USD", "USD", ("ETH", "USD")),
        ("btc-usdc", None, ("BTC", "USDC")),
        ("DOTUSD", None, ("DOT", "USD")),
        ("SOLFDUSD", None, ("SOL", "FDUSD")),
        ("XXBTZEUR", None, ("XBT", "EUR")),
        ("SETH", "USD", ("SETH", "USD")),
        ("MSFT", None, ("MSFT", None)),
    ],
)
def test_split_pair(pair, default_quote, expected):
    assert split_pair(pair, default_quote) == expected


@pytest.mark.parametrize(
    "fee_fields", [{"gasPrice": 7}, {"gasPrice": 7, "accessList": []}, {"maxFeePerGas": 7, "maxPriorityFeePerGas": 1}]
)
def test_raw_transaction_decodes_as_eth_account_encodes_it(fee_fields):
    from eth_account import Account

    fields = {"chainId": 8453, "nonce": 3, "gas": 21000, "to": ADDRESS, "value": 10**18, "data": "0x" + "ab" * 300}
    raw = Account.create().sign_transaction(fields | fee_fields).raw_transaction.hex()
    assert decode_raw_transaction(raw) == (8453, 3, ADDRESS, 10**18, fields["data"])
    assert {decode_raw_transaction(raw[:length]) for length in range(0, len(raw), 7)} == {None}
