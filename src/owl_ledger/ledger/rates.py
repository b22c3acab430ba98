"""The owner's exchange rates. Each change is a signed entry. They affect converted totals only, never a budget."""

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.manual_entry import parse_typed_currency
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.policy import log_owner_action
from owl_ledger.model.errors import NotFoundError, UsageError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.local_time import is_date_only, parse_local_timestamp, to_local_date
from owl_ledger.model.money import format_decimal, parse_amount, parse_currency
from owl_ledger.store.state import load_state_by_prefix


@operation("agent", name="list_rates")
def list_rates(context: LedgerContext) -> list[JsonObject]:
    """Return each rate's `currency`, `quote`, `rate`, `date` (its first day, or "" for every day) and `set_on`."""
    return [rate for _, rate in sorted(load_state_by_prefix(context.db, "rate").items())]


@operation("owner", name="set_rate")
def set_rate(context: LedgerContext, currency: str, rate: str, quote: str, date: str = "") -> JsonObject:
    """State that one `currency` is worth `rate` of `quote`, from `date` until the next stated date."""
    currency, quote, value = parse_typed_currency(currency), parse_typed_currency(quote), parse_amount(rate, "The rate")
    if not value or currency == quote:
        raise UsageError("A rate is more than zero, and between two different currencies.")
    date = _parse_first_date(date)
    with context.open_transaction() as transaction:
        today = to_local_date(transaction.timestamp, context.load_settings().zone)
        stated = {
            "currency": currency,
            "quote": quote,
            "rate": format_decimal(value),
            "date": date,
            "set_on": str(today),
        }
        log_owner_action(transaction, "rate", {f"rate:{currency}:{date}:{quote}": stated})
    return stated


@operation("owner", name="remove_rates")
def remove_rates(context: LedgerContext, currency: str, date: str = "") -> int:
    """Remove the rates of `currency`, or only that of `date`, and return their count."""
    prefix = f"rate:{parse_currency(currency)}:{_parse_first_date(date)}".rstrip(":")
    with context.open_transaction() as transaction:
        keys = [f"{prefix}:{suffix}" for suffix in load_state_by_prefix(transaction.db, prefix)]
        if not keys:
            raise NotFoundError(f"No rate is set for {currency[:20]} {date[:10]}".strip() + ".")
        log_owner_action(transaction, "rate", dict.fromkeys(keys))
    return len(keys)


def _parse_first_date(text: str) -> str:
    if not is_date_only(text):
        raise UsageError(f"The date is {text[:60]!r}: write it as 2026-03-01, without a time.")
    return text and parse_local_timestamp(text, "The date", None)
