"""Build a statement from a node: one request for each recorded hash, and a wallet's transfer logs."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import date, datetime, time, timedelta
from typing import Final, NamedTuple

from owl_ledger.detect.registry.chains import CHAINS, is_testnet, normalize_address
from owl_ledger.model.errors import LedgerError, UsageError
from owl_ledger.model.local_time import to_local_date
from owl_ledger.model.record import (
    PaymentRecord,
    get_currency,
    get_money,
    get_section,
    is_failed_before_payment,
    normalize_reference,
)
from owl_ledger.reconcile.comparison import UncheckedPayment
from owl_ledger.reconcile.ledger_items import get_record_chain, is_on_chain, is_refund
from owl_ledger.reconcile.model import ParseOptions, Statement, StatementRow
from owl_ledger.reconcile.nodes.evm import EvmNode
from owl_ledger.reconcile.nodes.json_rpc import JsonRpcClient, NodeError, NodeRejectionError
from owl_ledger.reconcile.nodes.solana import SolanaNode
from owl_ledger.reconcile.nodes.transaction import ChainTransaction, ChainTransfer

DEFAULT_DAYS: Final = 30
MAX_CONSECUTIVE_FAILURES: Final = 3
_NATIVE_COINS: Final = frozenset(chain.coin for chain in CHAINS.values())


class NodeStatement(NamedTuple):
    statement: Statement
    expected_ids: set[str]  # Payments that the statement would show if they had been made.
    unchecked: tuple[UncheckedPayment, ...]


def connect_node(rpc: JsonRpcClient, options: ParseOptions) -> EvmNode | SolanaNode:
    node: EvmNode | SolanaNode
    try:
        node = EvmNode(rpc)
    except NodeRejectionError as error:
        try:
            node = SolanaNode(rpc)
        except NodeRejectionError:
            raise NodeError(f"{error}, and it is no Solana node either") from None
    if options.chain and _is_other_chain(options.chain, node.chain):
        raise LedgerError(f"{rpc.host} serves {node.chain}, not {options.chain}. Nothing was checked.")
    if options.wallet and not (isinstance(node, EvmNode) and re.fullmatch("0x[0-9a-f]{40}", options.wallet)):
        raise UsageError("--wallet lists ERC-20 transfers: it takes 0x and 40 hex digits, and needs an EVM node.")
    return node


def _is_other_chain(name: str, served: str) -> bool:
    """A node reports only a chain id. If both `served` and `name` are unregistered, they may be one chain."""
    return name != served and (name in CHAINS or served in CHAINS or ":" in name)


class NodeStatementBuilder:
    def __init__(self, node: EvmNode | SolanaNode, options: ParseOptions, records: Iterable[PaymentRecord]) -> None:
        self._node, self._wallet, self._zone = node, options.wallet, options.zone
        self._chain = options.chain or node.chain
        self._records_by_hash: dict[str, list[PaymentRecord]] = {}
        self._records_without_hash: list[PaymentRecord] = []
        self._rows: list[StatementRow] = []
        self._expected_ids: set[str] = set()
        self._unchecked: list[UncheckedPayment] = []
        other_chains = set()
        for record in filter(is_on_chain, records):
            tx_hash, chain = str(record.get("tx_hash") or ""), get_record_chain(record)
            if chain and chain != self._chain and _is_other_chain(chain, node.chain):
                other_chains.add(chain)
            elif re.fullmatch(node.hash_pattern, tx_hash):
                self._records_by_hash.setdefault(normalize_reference(tx_hash), []).append(record)
            elif not tx_hash:
                self._records_without_hash.append(record)
        if (
            other_chains
            and not self._records_by_hash
            and not (self._wallet and (self._records_without_hash or options.chain))
        ):
            raise LedgerError(
                f"The node serves {node.chain}, and the ledger's payments are on {', '.join(sorted(other_chains))}. "
                "Nothing was checked."
                + (f" If that is the chain you mean, give --chain {node.chain}." if self._wallet else "")
            )

    def build_statement(
        self, first_day: date | None, last_day: date | None, today: date, report_progress: Callable[[int, int], None]
    ) -> NodeStatement:
        records = [
            *self._records_without_hash,
            *(record for group in self._records_by_hash.values() for record in group),
        ]
        days = [day for record in records if (day := to_local_date(record.get("timestamp"), self._zone))]
        last_day = last_day or max([today, *days])
        first_day = first_day or min([last_day - timedelta(days=DEFAULT_DAYS), *days])
        self._fetch_transactions(report_progress)
        if self._wallet and isinstance(self._node, EvmNode):
            self._add_wallet_transfers(self._node, self._wallet, first_day, last_day)
        statement = Statement(f"{self._chain} node", "chain", self._rows, [], first_day, last_day, self._chain)
        return NodeStatement(statement, self._expected_ids, tuple(self._unchecked))

    def _fetch_transactions(self, report_progress: Callable[[int, int], None]) -> None:
        failure_count = 0
        for tx_hash, records in self._records_by_hash.items():
            report_progress(1, len(self._records_by_hash))
            try:
                if failure_count == MAX_CONSECUTIVE_FAILURES:
                    self._mark_unchecked(records, "not asked, since the node kept failing")
                    continue
                self._add_transaction(
                    tx_hash,
                    records,
                    self._node.fetch_transaction(
                        tx_hash, self._wallet, with_coin=any(map(_is_native_payment, records))
                    ),
                )
                failure_count = 0
            except NodeError as error:
                failure_count += not isinstance(error, NodeRejectionError)
                self._mark_unchecked(records, str(error))

    def _mark_unchecked(self, records: list[PaymentRecord], reason: str) -> None:
        self._unchecked += [UncheckedPayment(str(record["id"]), reason) for record in records]

    def _add_transaction(
        self, tx_hash: str, records: list[PaymentRecord], transaction: ChainTransaction | None
    ) -> None:
        if transaction is None:
            self._expected_ids.update(str(record["id"]) for record in records if get_record_chain(record))
            records_without_chain = [
                record for record in records if not get_record_chain(record) and not is_failed_before_payment(record)
            ]
            self._mark_unchecked(
                records_without_chain, f"it names no chain, and this node of {self._chain} doesn't know its hash"
            )
            return
        if transaction.outcome == "pending":
            self._mark_unchecked(records, "its transaction is not in a block yet")
            return
        amounts = {money.value for record in records if (money := get_money(get_section(record, "amount")))}
        if transaction.has_failed_operation and amounts.isdisjoint(
            transfer.amount for transfer in transaction.transfers
        ):
            self._mark_unchecked(records, "an operation in its bundle reverted; --wallet identifies yours")
            return
        if transaction.outcome == "settled" and not transaction.transfers:
            # An old token's transfer can fail inside a transaction that succeeds.
            self._mark_unchecked(
                [record for record in records if not is_failed_before_payment(record)],
                "its transaction succeeded, but shows no transfer",
            )
            return
        self._expected_ids.update(str(record["id"]) for record in records)
        day = to_local_date(records[0].get("timestamp"), self._zone) or date.min
        own_transfers = [
            transfer for transfer in transaction.transfers if self._wallet and transfer.sender == self._wallet
        ]
        for transfer in own_transfers or transaction.transfers or [ChainTransfer(None, None, None, None)]:
            row = self._build_row(tx_hash, day, _fill_native_currency(transfer, records[0]))._replace(
                outcome=transaction.outcome
            )
            if not own_transfers or transfer.unlisted_token:
                row = row._replace(exclusion_reason="another part of the same transaction", is_context=True)
            self._rows.append(row._replace(direction="refund") if is_refund(records[0]) else row)

    def _build_row(self, tx_hash: str, day: date, transfer: ChainTransfer) -> StatementRow:
        row = StatementRow(0, day, transfer.payee or "", transfer.amount, transfer.currency, references=(tx_hash,))
        return row._replace(payee=transfer.payee, chain=self._chain, test=is_testnet(self._chain))

    def _add_wallet_transfers(self, node: EvmNode, wallet: str, first_day: date, last_day: date) -> None:
        try:
            self._rows += list(self._iterate_wallet_rows(node, wallet, first_day, last_day))
        except NodeError as error:
            self._unchecked.append(UncheckedPayment(None, f"the wallet's transfers were not listed: {error}"))
            return
        if node.lists_only_known_tokens:
            self._unchecked.append(
                UncheckedPayment(None, "the node lists logs only by contract, so only known tokens were searched")
            )
        has_native_logs = any(row.currency in _NATIVE_COINS for row in self._rows if row.instant)
        for record in self._records_without_hash:
            if (has_native_logs or not _is_native_payment(record)) and not is_refund(record):
                self._expected_ids.add(str(record["id"]))

    def _iterate_wallet_rows(
        self, node: EvmNode, wallet: str, first_day: date, last_day: date
    ) -> Iterator[StatementRow]:
        start_time = datetime.combine(first_day, time.min, self._zone)
        end_time = datetime.combine(last_day, time.max, self._zone)
        for tx_hash, instant, transfer in node.iterate_outgoing_transfers(wallet, start_time, end_time):
            if normalize_address(tx_hash) in self._records_by_hash:
                continue
            row = self._build_row(tx_hash, instant.astimezone(self._zone).date(), transfer)._replace(instant=instant)
            if node.is_gas_transfer(tx_hash, transfer):
                row = row._replace(category="fee")
            # Any contract can claim a known symbol and log transfers from any wallet.
            if transfer.unlisted_token and node.fetch_signer(tx_hash) != wallet:
                row = row._replace(
                    exclusion_reason=f"the wallet didn't sign {tx_hash}, and its token is not a known one"
                )
            yield row


def _fill_native_currency(transfer: ChainTransfer, record: PaymentRecord) -> ChainTransfer:
    """On an unregistered chain, the native coin takes the recorded payment's currency."""
    is_unnamed_coin = transfer.currency is None and transfer.unlisted_token is None and _is_native_payment(record)
    return transfer._replace(currency=get_currency(get_section(record, "amount"))) if is_unnamed_coin else transfer


def _is_native_payment(record: PaymentRecord) -> bool:
    return get_currency(get_section(record, "amount")) in _NATIVE_COINS
