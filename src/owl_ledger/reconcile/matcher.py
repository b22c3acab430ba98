"""Match a statement's rows with the ledger's payments, one to one: by reference, then by vendor and amount.

A row that shares only its vendor, or only its amount, with a payment is ambiguous. It neither confirms the payment
nor is recorded as a second one.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Final

from owl_ledger.model.money import FIAT_DECIMALS
from owl_ledger.reconcile.amount_matcher import AmountMatcher, PaymentKey, RowKey
from owl_ledger.reconcile.model import LedgerItem, MatchResult, Rail, Statement, StatementRow, partition_items
from owl_ledger.reconcile.reference_matcher import ReferenceMatcher
from owl_ledger.reconcile.vendors import NO_VENDOR, VendorIndex

# A payment has one id of each kind. If a statement lists that kind and lacks this id, it lacks the payment.
_UNIQUE_ID: Final = re.compile(r"(pi|ch|py|re|tr|po)_|(0x)[0-9a-f]{64}$|()[1-9A-HJ-NP-Za-km-z]{86,88}$")
_ADDRESS: Final = re.compile(r"[0-9A-Za-z]{26,}")


def match_statement(statement: Statement, payments: Sequence[LedgerItem], window_days: int) -> MatchResult:
    reference_matcher = ReferenceMatcher()
    rows, unmatched = reference_matcher.match_rows(statement.rows, payments)
    listed_prefixes = {prefix for row in statement.rows for prefix in _find_id_prefixes(row.references)}
    rows, excluded_rows = partition_items(rows, lambda row: row.outcome != "failed" and not row.exclusion_reason)
    candidates, excluded_payments = partition_items(
        unmatched,
        lambda item: (
            item.is_expected and not item.is_unpaid and listed_prefixes.isdisjoint(_find_id_prefixes(item.references))
        ),
    )
    matcher = AmountMatcher(statement, rows, candidates, window_days)

    def get_service(item: LedgerItem) -> str:
        return _get_vendor_name(item, statement.rail)

    def get_payee(item: LedgerItem) -> str:
        return item.payee or ""

    # The last pass indexes fewer names, so it finds rows that a similar, longer name had claimed.
    for get_name in (get_service, get_payee, get_service):
        matcher.match_equal_keys(*_build_vendor_keys(matcher.payments, get_name, is_strict=True))
    matcher.match_equal_keys(_get_row_amount, lambda item: None if get_service(item) else _get_payment_amount(item))
    if statement.rail == "bank":  # A token payment is not expected here, but a card may have paid its price.
        currencies = {None, *FIAT_DECIMALS, *(row.currency for row in statement.rows)}
        token_payments, excluded_payments = partition_items(
            excluded_payments, lambda item: not item.is_unpaid and item.currency not in currencies
        )
        matcher.payments += token_payments
    for get_name in (get_service, get_payee):
        matcher.flag_equal_keys(*_build_vendor_keys(matcher.payments, get_name, is_strict=False))
    matcher.flag_equal_keys(_get_row_amount, _get_payment_amount)
    return MatchResult(
        reference_matcher.matches + matcher.matches,
        reference_matcher.ambiguous_groups + matcher.ambiguous_groups,
        matcher.rows + excluded_rows,
        matcher.payments + excluded_payments,
    )


def _find_id_prefixes(references: tuple[str, ...]) -> Iterator[str]:
    return (match[match.lastindex or 0] for text in references if (match := _UNIQUE_ID.match(text)))


def _get_vendor_name(item: LedgerItem, rail: Rail) -> str:
    """Return "" if the payment names no vendor that a row on `rail` could contradict."""
    if rail == "chain":
        return item.payee if item.payee and _ADDRESS.fullmatch(item.payee) else ""
    is_provider = rail != "bank" and rail in item.service.casefold()
    return "" if is_provider else item.payee or "" if item.service == "unknown" else item.service


def _get_row_amount(row: StatementRow) -> Hashable:
    return row.direction != "out", row.currency, row.amount


def _get_payment_amount(item: LedgerItem) -> Hashable:
    return None if item.amount is None or item.currency is None else (item.is_refund, item.currency, item.amount)


def _build_vendor_keys(
    payments: list[LedgerItem], get_name: Callable[[LedgerItem], str], *, is_strict: bool
) -> tuple[RowKey, PaymentKey]:
    """Key by vendor and direction. If `is_strict`, also by amount."""
    index = VendorIndex(map(get_name, payments), is_strict=is_strict)

    def get_row_key(row: StatementRow) -> Hashable:
        return index.find_key(row.counterparty, row.description), _get_row_amount(
            row
        ) if is_strict else row.direction != "out"

    def get_payment_key(item: LedgerItem) -> Hashable:
        vendor, detail = index.get_key(get_name(item)), _get_payment_amount(item) if is_strict else item.is_refund
        return None if vendor == NO_VENDOR or detail is None else (vendor, detail)

    return get_row_key, get_payment_key
