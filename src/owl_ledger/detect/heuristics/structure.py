"""Weigh the evidence that a mutating action pays: the words of its operation, and the structure of its arguments."""

from typing import Final, NamedTuple

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.name_classifier import (
    NameClassification,
    NameTokens,
    classify_name,
    has_action_verb,
    weigh_payment_words,
)
from owl_ledger.detect.heuristics.operations import Operation
from owl_ledger.detect.heuristics.payment_fields import (
    BOOKKEEPING_KEYS,
    find_asset_field,
    find_cap_fields,
    find_payee,
    has_amount_field,
)
from owl_ledger.detect.parsing.amounts import parse_amount_literal
from owl_ledger.detect.parsing.fields import JsonNodes, normalize_keys, walk_objects
from owl_ledger.detect.parsing.http_requests import find_url
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set
from owl_ledger.detect.registry.assets import is_currency

CARD_KEYWORD: Final = "card"
ORDER_KEYWORD: Final = "order"
_GUARD_WEIGHT: Final = 2  # Reached by a strong word, by a weak word and one argument, or by two kinds of argument.
_CERTAIN_WEIGHT: Final = 3  # With a word, a success that confirms nothing is then recorded as unknown.

# Substrings of argument keys, which are joined with a space on each side.
_MONEY_KEYS: Final = ("_cents ", "_usd ", "_usdc ", "_sats ", "_dollars ", " deposit ", " valor ", " monto ")
_QUANTITY_KEYS: Final = ("amount", "value ", "price ", "_limit ", "quantity ", "qty ", " units ", " leverage ")
_ACCOUNT_KEYS: Final = (
    "beneficiar", "payee", "creditor", "iban", "account_number", "routing_number", "bank_code", "merchant", "card_",
    "_card ", "wallet", "funding", "to_account", "source_account", "from_account", "debit_account", " outcome ",
)  # fmt: skip
# These name a payee only beside a payment word or a currency.
_PARTY_KEYS: Final = (
    "party", "destination", "recipient", "receiver", "vendor", "seller", "worker", "participant",
)  # fmt: skip
_WORD_KEYS: Final = (" gift", " reward", " payout", " voucher", " withdraw", " pix")  # Each counts as a weak word.
_REFERENCE_KEYS: Final = (
    "payment_id ", "transfer_id ", "transaction_id ", "payout_id ", " charge", "invoice_id ", "subscription_id ",
    "escrow_id ", " plan", " offer", " product", " sku", " package", "items ", " confirm ", "quote",
)  # fmt: skip
# With an action verb, each of these suffices: a payment instrument, or a seller's priced offer.
_COMMITMENT_KEYS: Final = (
    " payment ", " payment_method", " payment_token", " payment_info", " card_number", " cvv ", "quote_id ",
    "quotation_id ", "offer_id ", "offering_id ", " rate_id ", " rate_key ", " fare_id ", " prebook_id ", " bid_price ",
    " expected_price ",
)  # fmt: skip
_PRODUCT_KEYS: Final = ("items ", " product", " sku", " package_id ", " variant_id ", " denomination ")
_DELIVERY_KEYS: Final = (" recipient", " shipping_address ", " address_to ", " delivery_address ")
_ENTRY_KEYS: Final = (
    "_category ",
    " account_code ",
    " unit_amount ",
    " topic ",
)  # Of a bookkeeping entry or a message.
_SIGNED_KEYS: Final = (" signed_transaction ", " signed_tx ", " raw_tx ", " raw_transaction ", " tx_blob ", " tx_hex ")
# Arguments whose content a tool stores or forwards.
_CONTENT_KEYS: Final = make_word_set(
    "payload message value record records row rows document documents fields properties"
)
_BODY_KEYS: Final = make_word_set("data attributes request body params arguments payment")
_POSITION_WORDS: Final = ("vault", "pool", "protocol", "stak", "liquidity", "lend")


class _Arguments(NamedTuple):
    nodes: JsonNodes
    keys: str
    has_amount: bool
    has_cap: bool


def classify_structure(action: Action, name: NameTokens, operation: Operation) -> NameClassification | None:
    """An uncertain classification is guarded, and recorded only if the result shows that something was created."""
    arguments = _collect_arguments(action, operation)
    keys, has_amount = arguments.keys, arguments.has_amount
    is_entry = not BOOKKEEPING_KEYS.isdisjoint(action.fields) or contains_any(keys, _ENTRY_KEYS)
    if is_entry or is_own_withdrawal(action, name) or not (action.fields or action.url or action.operands[1:]):
        return None
    if contains_any(keys, _SIGNED_KEYS) or _has_lightning_invoice(action):
        return NameClassification("pay", True, "pay")
    if arguments.has_cap and action.form != "request" and find_url(action) and has_action_verb(operation.words):
        return NameClassification("request")
    operation = operation._replace(weight=max(operation.weight, contains_any(keys, _WORD_KEYS)))
    weight = operation.weight + _weigh_arguments(action, operation, arguments)
    # With an unknown object, an amount may be of anything: `charge_battery`.
    is_other_object = name[:1] in (("send",), ("charge",)) and weigh_payment_words(name[1:] or name) == 0
    if weight - (is_other_object and has_amount and action.form == "tool") < _GUARD_WEIGHT:
        return None
    if "card" in keys and contains_any(keys, (" balance", "limit")):
        return NameClassification("pay", False, CARD_KEYWORD)
    has_operand = len(action.operands) > 2 and _has_amount_operand(action)
    is_explicit = action.form != "tool" and (has_amount or has_operand or (operation.weight == 2 and not action.fields))
    is_certain = (
        operation.weight == 2 or (operation.weight == 1 and (has_amount or is_explicit))
    ) and weight + is_explicit >= _CERTAIN_WEIGHT
    if (classification := classify_name(name)).action_type in ("pay", "swap"):
        return classification._replace(is_certain=is_certain and classification.keyword != ORDER_KEYWORD)
    return NameClassification("pay", is_certain, "structure")


def _collect_arguments(action: Action, operation: Operation) -> _Arguments:
    """Without a payment word, a nested object may be data that the action only stores or forwards."""
    trees = [action.fields, *(normalize_keys(word) for word in action.operands[:5] if word.startswith("{"))]
    nodes = [
        (path, node)
        for path, node in walk_objects(trees)[:20]
        if (_CONTENT_KEYS.isdisjoint(path) if operation.weight else _BODY_KEYS.issuperset(path))
    ]
    keys = [key for _, node in nodes for key, value in node.items() if value]
    prices = " ".join(key for key in keys if not key.startswith(("max", "min", "budget")))
    has_amount = has_amount_field(nodes) or contains_any(f" {prices} ", _MONEY_KEYS)
    has_cap = any(find_cap_fields([(path, {**node, "limit": None})]) for path, node in nodes)
    return _Arguments(nodes, f" {' '.join(keys)} ", has_amount, has_cap)


def _weigh_arguments(action: Action, operation: Operation, arguments: _Arguments) -> int:
    """A quantity, a currency or a reference counts only beside a payment word: any record may have them."""
    nodes, keys, words, has_word = arguments.nodes, arguments.keys, operation.words, operation.weight > 0
    has_account = contains_any(keys, _ACCOUNT_KEYS)
    has_currency = find_asset_field(nodes) is not None or (arguments.has_amount and contains_any(keys, _MONEY_KEYS))
    has_payee = not is_currency(find_payee(nodes) or "USD") or contains_any(keys, _PARTY_KEYS)
    has_party = has_account or (has_payee and (has_word or has_currency))
    has_number = contains_any(keys.replace("budget_amount", ""), _QUANTITY_KEYS) or _has_amount_operand(action)
    is_financial = has_account or has_currency or action.form != "tool" or "create" in words
    is_limited = (arguments.has_cap or " limit " in keys) and has_account and has_action_verb(words)
    is_priced = arguments.has_amount or is_limited or (has_number and (is_financial if has_word else has_currency))
    is_bank_transfer = "transfer" in words and contains_any(keys, ("to_account", "iban", "beneficiar", "receiver"))
    has_reference = has_word and (has_currency or bool(action.unparsed_bodies) or contains_any(keys, _REFERENCE_KEYS))
    has_reference = has_reference and (words[0] != "send" or is_priced or "gift" in words)
    has_commitment = _is_commitment(action, words, arguments)
    return is_priced + (has_party and (is_priced or is_bank_transfer)) + has_reference + _GUARD_WEIGHT * has_commitment


def _is_commitment(action: Action, words: NameTokens, arguments: _Arguments) -> bool:
    """A seller sends or submits a quote, and a buyer accepts it."""
    keys = arguments.keys
    has_delivery = contains_any(keys, _DELIVERY_KEYS) or (action.form == "request" and " quantity " in keys)
    is_order = has_delivery and contains_any(keys, _PRODUCT_KEYS)
    is_offer = contains_any(keys, _COMMITMENT_KEYS) and {"send", "submit"}.isdisjoint(words)
    is_lease = " years " in keys and "register" in words
    return (is_order or is_offer or is_lease) and (has_action_verb(words) or arguments.has_amount)


def _has_amount_operand(action: Action) -> bool:
    """The only operand of a noun is its id: `order 1042`."""
    is_lookup = len(action.operands) == 2 and action.operands[0] in ("order", "tx", "transaction", "payment", "card")
    return not is_lookup and any(map(parse_amount_literal, action.operands[:6]))


def is_own_withdrawal(action: Action, name: NameTokens) -> bool:
    """A withdrawal from a lending or staking position returns the owner's own funds."""
    origin = "" if action.form == "tool" else action.origin[-200:].lower()  # A server's name never exempts a tool.
    words = " ".join((*name, origin, *action.fields)) if "withdraw" in name else ""
    return contains_any(words, _POSITION_WORDS) and find_payee([((), action.fields)]) is None


def _has_lightning_invoice(action: Action) -> bool:
    texts = (text for text in (*action.operands, *action.fields.values()) if isinstance(text, str))
    return any(len(text) > 100 and text[:4].lower() in ("lnbc", "lntb") for text in texts)
