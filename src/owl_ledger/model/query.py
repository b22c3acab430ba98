"""Query and result types of reports. An empty field does not filter."""

from decimal import Decimal
from typing import Any, NamedTuple


class PaymentQuery(NamedTuple):
    starts: str = ""  # Inclusive: a UTC timestamp, or a date in the ledger's time zone.
    ends: str = ""  # Exclusive, in the same forms.
    service: str = ""  # A substring of its name or URL, in any case; or its exact name in double quotes.
    skill: str = ""  # As `service`.
    text: str = ""  # A substring of the service, skill, tool, payee, request or a reference; or an amount.
    status: str = ""
    source: str = ""
    bucket: str = ""
    currency: str = ""
    tool: str = ""
    session: str = ""
    agent: str = ""
    review: str = ""  # Why it needs review: unknown, unverified, flagged or charge.
    tool_substring: str = ""  # In any case.
    payee: str = ""  # Exact. A payment without a payee has its service's name.
    tag: str = ""  # KEY=VALUE, or KEY for any value.


class ActivityQuery(NamedTuple):
    since: str = ""  # An inclusive UTC timestamp.
    tool: str = ""
    wallet: str = ""
    chain: str = ""
    status: str = ""  # ok or error.
    tool_substring: str = ""  # In any case.


class Page(NamedTuple):
    items: list[Any]  # Payment records or activity rows.
    cursor: str = ""  # Selects the next page. Empty on the last.


class Sum(NamedTuple):
    """The payments of one group, bucket and currency."""

    group: str  # A date or a name. Empty for "all", and for payments that have neither.
    bucket: str
    currency: str  # Empty if unknown, in which case nothing is summed.
    amount: Decimal
    payments: int
    unpriced: int  # How many of `payments` are not in `amount`.
    first_seq: int
    day: str = ""  # The first date of its period, if the sums are split by period.
