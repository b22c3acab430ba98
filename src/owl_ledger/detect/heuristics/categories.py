"""Categories of spending whose names have no payment verb: issued cards, exchange orders and priced purchases."""

from typing import Final

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.name_classifier import NameClassification, NameTokens, is_mutation, is_write_operation
from owl_ledger.detect.heuristics.operations import split_request_segments
from owl_ledger.detect.heuristics.payment_fields import (
    RANK_VALUE,
    AmountField,
    find_amount_field,
    find_cap_fields,
    has_amount_field,
)
from owl_ledger.detect.heuristics.structure import CARD_KEYWORD
from owl_ledger.detect.heuristics.trades import find_order_nodes
from owl_ledger.detect.parsing.fields import walk_objects
from owl_ledger.detect.parsing.http_requests import is_loopback_host
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set, split_identifier

_ISSUE_VERBS: Final = make_word_set("create issue new generate mint request provision book")
_CREDENTIAL_NOUNS: Final = make_word_set("card credential credentials creds")
# (verbs, nouns): a name with one of each buys something at the seller's price.
_PURCHASES: Final = tuple(
    (make_word_set(verbs), make_word_set(nouns))
    for verbs, nouns in (
        ("register registration registrations renew renewal renewals purchase buy", "domain domains registrar"),
        ("book booking bookings", "flight flights hotel hotels stay stays ride trip ticket tickets rates"),
        ("complete confirm submit place", "checkout checkouts cart purchase"),
        ("topup topups recharge reload disburse", "create send credit credits airtime balance wallet account"),
        ("order orders provision incoming rent reserve", "numbers number"),
    )
)
# (nouns, argument key substrings): creating the noun with one such argument buys it.
_PRICED_RESOURCES: Final = (
    (make_word_set("label labels postage transactions"), ("rate_id", "rate", "shipment", "carrier", "ship_to")),
    (
        make_word_set("domain domains"),
        ("years", "period", "registrant", "purchase_price", "expected_price", "cost", "price", "duration", "payment"),
    ),
    (make_word_set("checks cheques"), ("amount",)),
    (make_word_set("postcard postcards letter letters"), ("address_line", "address_zip", "postal")),
    (make_word_set("delivery deliveries ride rides"), ("dropoff",)),
)
_COMMIT_VERBS: Final = make_word_set("confirm submit place execute accept pay purchase complete approve commit release")
_COMMITTED_RESOURCES: Final = make_word_set("orders checkouts quotes payments transfers payouts")


def classify_category(action: Action, name: NameTokens) -> NameClassification | None:
    if name == ("update",) and action.form == "request" and "/create/" in action.name:
        name = ("create", *split_identifier(action.name.partition("/create/")[0])[-1:])  # `/domain/create/a.example`
    if action.form == "request" and is_loopback_host(action.origin):
        return None
    if action.form == "request" and (classification := _classify_endpoint(action, name)):
        return classification
    return classify_resource(action, name)


def classify_resource(action: Action, name: NameTokens) -> NameClassification | None:
    if (
        name[:1] == ("get",)
        and not _CREDENTIAL_NOUNS.isdisjoint(name)
        and action.form == "tool"
        and has_amount_field([((), action.fields)])
    ):
        return NameClassification("pay", False, CARD_KEYWORD)  # Credentials that are issued for one purchase.
    if not is_write_operation(name) or (action.form == "command" and "." in action.name):
        return None
    words = {*name, *(split_identifier(action.name[-150:].partition(" ")[2]) if action.form == "request" else ())}
    domain = str(action.fields.get("domain") or action.fields.get("domain_name"))
    if "." in domain and len(name) < 4 and is_mutation(name):  # Excludes `renew_certificate`.
        words.add("domain")
    is_creation = not _ISSUE_VERBS.isdisjoint(name) or name[:1] in (("order",), ("send",))
    is_card = not {"card", "cards"}.isdisjoint(name) or ("spend" in name and not {"request", "token"}.isdisjoint(name))
    is_page_size = action.form == "command" and "cards" in name and action.fields.keys() == {"limit"}
    if is_creation and is_card and not is_page_size and find_card_limit(action):
        return NameClassification("pay", True, CARD_KEYWORD)
    is_closing = "close" in name and not {"position", "positions"}.isdisjoint(name)
    if is_closing or find_order_nodes(walk_objects([action.fields]), name):
        return NameClassification("swap", True, "trade")
    keys = " ".join(key for _, node in walk_objects([action.fields])[:3] for key in node)
    head = next((word for word in reversed(name) if word not in _ISSUE_VERBS), None)
    is_priced = any(head in nouns and contains_any(keys, markers) for nouns, markers in _PRICED_RESOURCES)
    is_transferred_in = {"transfer", "domain"} <= words and contains_any(keys, ("auth", "epp"))
    is_purchase = is_transferred_in or any(words & verbs and words & nouns for verbs, nouns in _PURCHASES)
    if is_purchase or (is_creation and is_priced):
        return NameClassification("pay", True, "purchase")
    return None


def _classify_endpoint(action: Action, name: NameTokens) -> NameClassification | None:
    """Classify a POST that converts a currency, buys a label or commits an order, with or without an amount."""
    if not action.name.startswith("POST "):
        return None
    if name == ("update",) and split_request_segments(action)[-2:] == [("labels",), ("rates",)]:
        return NameClassification("pay", True, "purchase")  # The rate's id ends the path.
    if len(name) < 2:
        return None
    if name[0] == "create" and name[-1] in ("conversions", "exchanges", "conversion") and is_write_operation(name):
        has_source = not {"sell_currency", "from_currency", "source_currency"}.isdisjoint(action.fields)
        return NameClassification("swap", True, "swap") if has_source else None
    is_commit = name[0] in _COMMIT_VERBS and name[-1] in _COMMITTED_RESOURCES and len(name) <= 3
    return NameClassification("pay", True, "purchase") if is_commit else None


def find_card_limit(action: Action) -> AmountField | None:
    """Return the largest amount or limit at any depth of the arguments."""
    fields = []
    for _, node in walk_objects([action.fields])[:20]:
        # `limit: 500` is a page size elsewhere, so `find_cap_fields` accepts it only as text.
        limits = find_cap_fields(
            [((), {**node, "limit": str(node["limit"])} if type(node.get("limit")) is int else node)]
        )
        limits |= {
            key.replace("balance", "amount").removeprefix("initial_"): node[key] for key in node if "balance" in key
        }
        fields.append(find_amount_field([((), node | limits)], RANK_VALUE))
    return max(filter(None, fields), key=lambda field: field.amount.value, default=None)
