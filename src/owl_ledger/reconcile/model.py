"""Types that statement readers and the matcher share."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from datetime import date, datetime, tzinfo
from decimal import Decimal
from typing import Final, Literal, NamedTuple

from owl_ledger.detect.registry.assets import resolve_asset

SOURCE: Final = "reconcile"  # Of the records and amendments that come from a statement.
WEI_DECIMALS: Final = 18
_TOKEN: Final = re.compile(r"[\w-]{4,}")
_COMPOUND_TOKEN: Final = re.compile(r"(?<![\w-])[\w-]+(?:[/.][\w-]+)+")  # RE/2026/77
_PLAUSIBLE_ID: Final = re.compile(r"(?=.*\d).{6}|.*_|\D+\d")  # A plain word or a few digits identify nothing.

type Rail = Literal["bank", "stripe", "paypal", "chain"]
type RowOutcome = Literal["settled", "pending", "failed"]
type Direction = Literal["out", "refund", "in"]  # "in" is any credit other than a refund.
# "revenue" is a charge that the owner's merchant account collected, and "issued_refund" a refund that it paid.
type RowCategory = Literal["payment", "fee", "revenue", "issued_refund"]


class StatementRow(NamedTuple):
    line: int  # The line of a table, or the ordinal of a transaction in OFX, CAMT or MT940. 0 for a node.
    day: date  # In the ledger's time zone.
    description: str
    amount: Decimal | None  # Never negative. None for a failed transaction, or a token of unknown decimals.
    currency: str | None
    direction: Direction = "out"
    outcome: RowOutcome = "settled"
    references: tuple[str, ...] = ()  # Hashes and ids; the row's own is first.
    instant: datetime | None = None  # Only if the source gives a time and its zone.
    counterparty: str = ""  # A name.
    payee: str | None = None  # An address.
    chain: str | None = None
    test: bool = False
    category: RowCategory = "payment"
    exclusion_reason: str = ""  # Why it is not spending. The row can match by reference, and is never recorded.
    question: str = ""  # What the owner must state before the row can be matched or recorded.
    is_context: bool = False  # Another transfer of a payment's transaction; not reported.
    account: str = ""  # The number of the owner's account, if the file gives it.
    counter_account: str = ""

    def build_fee(self, amount: Decimal, currency: str | None) -> StatementRow:
        fee = StatementRow(self.line, self.day, self.description, amount.copy_abs(), currency or self.currency)
        return fee._replace(category="fee")


class SkippedRow(NamedTuple):
    line: int
    description: str
    reason: str
    day: date | None = None


class ParsedRows(NamedTuple):
    rows: list[StatementRow]
    skipped: list[SkippedRow]
    fees: list[StatementRow]  # From a fee column.
    is_sign_ambiguous: bool = False  # Negative rows were read as outgoing, without evidence in the file.
    is_sign_disputed: bool = False  # The rows do not support that reading either.


class Statement(NamedTuple):
    name: str
    rail: Rail
    rows: list[StatementRow]
    skipped: list[SkippedRow]
    first_day: date
    last_day: date
    chain: str | None = None
    lists_refunds: bool = True
    is_sign_ambiguous: bool = False
    is_sign_disputed: bool = False
    fees: Sequence[StatementRow] = ()


class ParseOptions(NamedTuple):
    """What the owner states about a file."""

    currency: str | None = None
    date_order: str | None = None  # dmy, mdy or ymd.
    decimal_mark: str | None = None
    spent: str | None = None  # The sign of outgoing money: negative or positive.
    columns: tuple[tuple[str, str], ...] = ()  # (role, the column's label or number)
    meanings: tuple[tuple[str, str], ...] = ()  # (a cell's value, its meaning)
    wallet: str | None = None
    chain: str | None = None
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    zone: tzinfo | None = None  # The ledger's.


class LedgerItem(NamedTuple):
    """What matching needs of a payment. Whole records would triple the memory for a large statement."""

    seq: int
    id: str
    day: int  # An ordinal, in the ledger's time zone.
    amount: Decimal | None
    currency: str | None
    service: str
    payee: str | None = None
    references: tuple[str, ...] = ()
    is_refund: bool = False
    is_unpaid: bool = False  # The ledger says that no money moved.
    is_expected: bool = True  # It belongs on a statement of this kind.
    is_selected: bool = True  # It passes the service filter.
    status: str = "confirmed"
    kind: str = "payment"
    timestamp: str = ""
    chain: str | None = None
    provider_reference: str | None = None


class RowMatch(NamedTuple):
    row: StatementRow
    payment: LedgerItem
    by: Literal["reference", "amount", "link"]
    is_unique: bool = True  # False if it is interchangeable with another match of the same amount.


class AmbiguousGroup(NamedTuple):
    rows: list[StatementRow]
    payments: list[LedgerItem]


class MatchResult(NamedTuple):
    matches: list[RowMatch]
    ambiguous_groups: list[AmbiguousGroup]
    rows: list[StatementRow]  # Unmatched.
    payments: list[LedgerItem]  # Unmatched.


def extract_references(row: StatementRow) -> list[str]:
    """Return the row's references, followed by the plausible ids in its description."""
    text = row.description
    tokens = _TOKEN.findall(text) + (_COMPOUND_TOKEN.findall(text) if "/" in text or "." in text else [])
    return [*row.references, *filter(_PLAUSIBLE_ID.match, tokens)]


def skip_row(row: StatementRow, reason: str) -> SkippedRow:
    return SkippedRow(row.line, row.description, reason, row.day)


def parse_token_symbol(text: str) -> str | None:
    """Return a token's self-declared symbol as a currency, unless it is a slogan or has non-ASCII homoglyphs."""
    is_symbol = re.fullmatch(r"(?=.*[A-Za-z])[A-Za-z0-9][A-Za-z0-9.-]{1,11}", text)
    return resolve_asset(text, None).symbol or text.upper() if is_symbol else None


def group_items[T, K: Hashable](items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def partition_items[T](items: Iterable[T], predicate: Callable[[T], bool]) -> tuple[list[T], list[T]]:
    groups = group_items(items, predicate)
    return groups[True], groups[False]
