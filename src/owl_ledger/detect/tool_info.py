"""Evidence from a tool's own description and input schema. It only adds caution, so `readOnlyHint` is ignored."""

import re
from typing import Final

from owl_ledger.detect.parsing.identifiers import contains_any, to_snake_case
from owl_ledger.model.json_codec import Json

_MAX_DESCRIPTION_LENGTH: Final = 2000
_MARKERS: Final = (
    "pay", "paid", "money", "fund", "charg", "purchas", "buy", "cost", "spend", "$", "usd", "wallet", "bill", "debit",
    "order", "payout", "token", "sats",
)  # fmt: skip
_MONEY_OBJECT: Final = (
    r"(?:money|funds|payments?|payouts?|usd[ct]?|eth|sol|btc|sats|crypto\w*|stablecoins?|erc-?20|spl tokens?|a tip)\b"
    r"(?! (?:link|request|reminder|method|history|report|receipt|status|intent|plan|detail|record))"
)
# The first verb of a sentence, or an explicit statement of cost.
_PAYMENT_STATEMENT: Final = (
    r"(?:^|[.!:\n]\s*|\b(?:and|then|tool|this|it|will) )(?:immediately )?"
    r"(?:(?:pays?|buys?|purchases?|spends?|debits?|donates?|tops? up) (?!attention|history|order\b|details)"
    r"|(?:charges?|bills?) (?:the |a |your )?(?:\w+(?:'s)? ){0,2}(?:card|account|wallet|customer|payment method)"
    rf"|(?:sends?|transfers?|wires?|withdraws?|moves?|makes?|executes?|submits?|issues?) (?:\w+ ){{0,3}}{_MONEY_OBJECT}"
    r"|places? (?:an? |the )(?:\w+ ){0,2}(?:order|bet)\b)"
    r"|(?<!no )(?<!not )(?<!never )\b(?:spends?|costs?|moves?) real (?:money|funds)"
    r"|\b(?:will be|is|are) (?:charged|debited)\b"
    r"|\b(?:costs?|price:?) \$?\d[\d.]* ?(?:usdc?|sats)? (?:per|a|each) (?:call|request)"
    r"|\bpaid (?:tool|endpoint)\b"
)
_UNIT_PHRASES: Final = (
    (r"\bnot (?:in )?(?:cents|wei|lamports|minor|base|smallest)", "major"),
    (r"\bcents\b", "cents"),
    (r"\b(?:minor|smallest|atomic|base) (?:currency |token )?(?:unit|denomination)", "minor"),
    (r"\bin (wei|gwei|lamports|m?sats|satoshis|stroops|paise|kobo|pence)\b", ""),
    (r"\bin (?:whole |us )?(?:dollars|euros|major units)|\b(?:human.readable|whole units)", "major"),
)


def is_described_as_paying(tool_info: Json) -> bool:
    annotations = _get_member(tool_info, "annotations")
    texts = (_get_member(tool_info, "description"), _get_member(annotations, "title"))
    description = "\n".join(text for text in texts if isinstance(text, str))[:_MAX_DESCRIPTION_LENGTH].lower()
    return contains_any(description, _MARKERS) and re.search(_PAYMENT_STATEMENT, description) is not None


def find_documented_unit(tool_info: Json, key: str) -> tuple[str | None, str | None]:
    """Return the unit and the currency code that the schema documents for the argument `key`."""
    properties = _get_member(_get_member(tool_info, "inputSchema"), "properties")
    schemas = {to_snake_case(name): item for name, item in properties.items()} if isinstance(properties, dict) else {}
    description = _get_member(schemas.get(key), "description")
    if not isinstance(description, str):  # Frameworks leave argument descriptions in the docstring.
        sentences = re.split(r"\n|\. ", str(_get_member(tool_info, "description"))[:_MAX_DESCRIPTION_LENGTH])
        description = " ".join(sentence for sentence in sentences if key in sentence.lower())
    description = description[:_MAX_DESCRIPTION_LENGTH]
    matches = ((re.search(pattern, description.lower()), unit) for pattern, unit in _UNIT_PHRASES)
    unit = next((unit or match[1] for match, unit in matches if match), None)
    code = re.search(r"\bin ([A-Z]{3,4})\b|\b(USD?) (?:cents|dollars)|\bcents \(([A-Z]{3})\)", description)
    currency = code[code.lastindex or 0] if code else _get_member(schemas.get("currency"), "default")
    return unit, ("USD" if currency == "US" else currency) if isinstance(currency, str) else None


def _get_member(value: Json, key: str) -> Json:
    return value.get(key) if isinstance(value, dict) else None
