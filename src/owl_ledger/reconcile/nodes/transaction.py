"""A transaction as a node reports it, on any chain."""

from decimal import Decimal
from typing import NamedTuple

from owl_ledger.reconcile.model import RowOutcome


class ChainTransfer(NamedTuple):
    sender: str | None
    payee: str | None
    amount: Decimal | None  # None if the token's decimals are unknown.
    currency: str | None
    unlisted_token: str | None = None  # The contract address, if `currency` is only its self-declared symbol.


class ChainTransaction(NamedTuple):
    outcome: RowOutcome
    transfers: tuple[ChainTransfer, ...] = ()
    has_failed_operation: bool = False  # An ERC-4337 operation of an unidentified sender reverted.
