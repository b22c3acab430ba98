"""Block explorers' exports of one address: Etherscan and its variants, Blockscout and Solscan. Gas is excluded."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.detect.registry.assets import resolve_asset
from owl_ledger.detect.registry.chains import TOKENS, TokenContract, find_token, is_testnet, normalize_address
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.money import to_major_units
from owl_ledger.reconcile.model import (
    WEI_DECIMALS,
    ParsedRows,
    ParseOptions,
    SkippedRow,
    StatementRow,
    parse_token_symbol,
)
from owl_ledger.reconcile.statements.amounts import parse_amounts, require_amounts
from owl_ledger.reconcile.statements.dates import parse_dates
from owl_ledger.reconcile.statements.table import Table

_HASH_COLUMNS: Final = ("Transaction Hash", "Txhash", "Signature")
_PAYEE_COLUMNS: Final = ("To", "TxTo", "ToAddress")
_TIME_COLUMNS: Final = ("UnixTimestamp", "Block Time", "DateTime*", "Human Time")
_AMOUNT_COLUMNS: Final = ("Value_OUT*", "TokenValue", "TokensTransferred", "TokensTransfered", "Amount", "Value")
_CONTRACT_COLUMNS: Final = ("TokenContractAddress", "Token Address", "ContractAddress")


class _AssetAmount(NamedTuple):
    amount: Decimal | None
    currency: str | None
    exclusion_reason: str = ""


def parse_explorer_table(table: Table, options: ParseOptions, is_recorded: Callable[[str], bool]) -> ParsedRows:
    table.drop_summary_rows(table.get_column(*_TIME_COLUMNS).cells)
    hashes, payees = table.get_column(*_HASH_COLUMNS), table.get_column(*_PAYEE_COLUMNS).cells
    if "" in hashes.cells:
        raise hashes.build_error(hashes.cells.index(""), "and a row needs a hash")
    dates = parse_dates(table.get_column(*_TIME_COLUMNS), options, is_utc=True)
    column = table.get_column(*_AMOUNT_COLUMNS)
    # Explorers write a decimal point; another separator means that a spreadsheet saved the file.
    default_mark = "." if table.separator == "," else None
    (amounts,) = parse_amounts(
        column, mark=options.decimal_mark, default_mark=default_mark, is_integral=_has_minor_units(table)
    )
    values = [amount.value.copy_abs() for amount in require_amounts(column, amounts)]
    is_token_export = table.find_index("TokenSymbol", "Token Address") is not None
    chain = options.chain or _detect_chain(table, is_token_export)
    asset_amounts = (
        _parse_token_amounts(table, values, chain)
        if is_token_export
        else _parse_native_amounts(table, values, options, chain)
    )
    outgoing, statuses = _find_outgoing_rows(table, options, is_recorded), table.get_column("Status").cells
    rows = []
    for index, line in enumerate(table.lines):
        payee, is_failed = normalize_address(payees[index]), statuses[index].lower() not in ("", "0", "ok", "success")
        day, instant = dates[index]
        if not outgoing[index] or not (values[index] or is_failed):
            table.skipped.append(SkippedRow(line, hashes.cells[index], "it took nothing from the wallet", day))
            continue
        amount, currency, exclusion_reason = asset_amounts[index] if values[index] else _AssetAmount(None, None)
        row = StatementRow(
            line,
            day,
            payee,
            amount,
            currency,
            "out",
            "failed" if is_failed else "settled",
            (hashes.cells[index],),
            instant,
        )
        rows.append(row._replace(payee=payee, chain=chain, test=is_testnet(chain), exclusion_reason=exclusion_reason))
    return ParsedRows(rows, table.skipped, [])


def _has_minor_units(table: Table) -> bool:
    return table.find_index("FromAddress", "Decimals") is not None  # Blockscout and Solscan.


def _detect_chain(table: Table, is_token_export: bool) -> str | None:
    """Infer the chain from the addresses of known tokens."""
    contracts = set(table.get_column(*_CONTRACT_COLUMNS).cells) if is_token_export else ()
    chains = {token.chain for contract in contracts if (token := find_token(contract))}
    return chains.pop() if len(chains) == 1 else "solana" if table.find_index("Signature") is not None else None


def _parse_native_amounts(
    table: Table, values: list[Decimal], options: ParseOptions, chain: str | None
) -> list[_AssetAmount]:
    symbol_match = re.search(r"\((\w+)\)", table.get_column("Value_OUT*").name)
    if symbol_match:
        return [_AssetAmount(value, symbol_match[1].upper()) for value in values]
    coin = options.currency or resolve_asset("native", chain).symbol
    if not coin:
        raise InvalidInputError(
            "The export doesn't name its coin. Give --chain NAME, or --currency as in --currency ETH."
        )
    is_in_wei = _has_minor_units(table)
    return [_AssetAmount(to_major_units(value, WEI_DECIMALS) if is_in_wei else value, coin) for value in values]


def _parse_token_amounts(table: Table, values: list[Decimal], chain: str | None) -> list[_AssetAmount]:
    contracts, symbols = table.get_column(*_CONTRACT_COLUMNS).cells, table.get_column("TokenSymbol").cells
    decimals = table.get_column("Decimals", "TokenDecimals")
    in_minor_units = _has_minor_units(table)
    assets = {contract: resolve_asset(contract, chain) for contract in set(contracts) if len(contract) > 20}
    known_tokens: list[TokenContract] = [token for token in TOKENS if token.chain == chain]
    asset_amounts = []
    for index, value in enumerate(values):
        asset, decimals_text = assets.get(contracts[index]), decimals.cells[index]
        if decimals_text and not (decimals_text.isdecimal() and int(decimals_text[:3]) < 80):
            raise decimals.build_error(index, "which is not a number of decimals")
        decimal_count = int(decimals_text) if decimals_text else asset and asset.decimals
        amount = (
            value if not in_minor_units else None if decimal_count is None else to_major_units(value, decimal_count)
        )
        if asset and asset.symbol:
            asset_amounts.append(_AssetAmount(amount, asset.symbol))
            continue
        # Any contract can claim a known symbol and log transfers from any wallet.
        symbol = parse_token_symbol(symbols[index])
        is_imitation = (symbols[index] and not symbol) or (
            asset and any(token.symbol == symbol for token in known_tokens)
        )
        asset_amounts.append(
            _AssetAmount(
                amount, symbol, f"the token {contracts[index]} looks like an imitation" if is_imitation else ""
            )
        )
    return asset_amounts


def _find_outgoing_rows(table: Table, options: ParseOptions, is_recorded: Callable[[str], bool]) -> list[bool]:
    senders = [normalize_address(cell) for cell in table.get_column("From", "FromAddress").cells]
    flows = [cell.lower() for cell in table.get_column("Flow", "Type").cells]
    if options.wallet:
        payees = map(normalize_address, table.get_column(*_PAYEE_COLUMNS).cells)
        if senders and options.wallet not in {*senders, *payees}:
            raise InvalidInputError(f"No row is from or to --wallet {options.wallet}.")
        return [sender == options.wallet for sender in senders]
    if set(flows) <= {"in", "out"}:
        return [flow == "out" for flow in flows]
    if table.find_index("Value_OUT*") is not None:
        return [not received.strip("0.,") for received in table.get_column("Value_IN*").cells]
    wallet = _infer_wallet(table, senders, is_recorded)
    return [sender == wallet for sender in senders]


def _infer_wallet(table: Table, senders: list[str], is_recorded: Callable[[str], bool]) -> str:
    """Return the address that every row has. Of two, return the sender of a recorded payment."""
    payees = map(normalize_address, table.get_column(*_PAYEE_COLUMNS).cells)
    common = set.intersection(*({sender, payee} for sender, payee in zip(senders, payees, strict=True)))
    if len(common) != 1:
        hashes = table.get_column(*_HASH_COLUMNS).cells
        paid = {sender for sender, tx_hash in zip(senders, hashes, strict=True) if is_recorded(tx_hash)}
        common &= paid
    if len(common) != 1:
        raise InvalidInputError("The export doesn't show which address is yours. Give it with --wallet ADDRESS.")
    return common.pop()
