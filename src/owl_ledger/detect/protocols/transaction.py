"""The result of decoding a blockchain transaction."""

from decimal import Decimal
from typing import NamedTuple

from owl_ledger.detect.parsing.amounts import convert_to_major_units
from owl_ledger.detect.registry.assets import resolve_asset
from owl_ledger.model.payment import Payment


class DecodedTransaction(NamedTuple):
    legs: tuple[Payment, ...]
    terms: str  # What it does, without its nonce, blockhash, fees and signature: equal for a duplicate.
    grantees: tuple[str, ...] = ()  # Addresses that it authorizes to spend later.


def build_transfer(base: Payment, payee: str | None, units: int, asset_id: str) -> Payment:
    """Return a transfer of `units` of `asset_id`. Its amount stays unknown if the asset's decimals are."""
    asset = resolve_asset(asset_id, base.chain)
    amount = convert_to_major_units(Decimal(units), asset.decimals)
    return base._replace(
        amount=amount,
        currency=asset.symbol,
        chain=asset.chain or base.chain,
        payee=payee,
        is_amount_ambiguous=amount is None,
    )
