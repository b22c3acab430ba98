"""Parsers for arguments that several commands take."""

from owl_ledger.ledger.manual_entry import parse_typed_currency
from owl_ledger.model.money import Money, parse_money


def parse_money_argument(text: str) -> Money:
    """Parse text such as `5 USDC`. A currency's name, such as "dollars" or "sats", would match no payment or budget."""
    return parse_money(text)._replace(currency=parse_typed_currency(text.split()[-1]))
