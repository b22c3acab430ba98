"""Classify an action that has no rule, from its name and arguments."""

from typing import Final, NamedTuple

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.action_name import classify_action_name, find_payment_phrase
from owl_ledger.detect.heuristics.amount_units import AmountContext
from owl_ledger.detect.heuristics.categories import classify_category, classify_resource
from owl_ledger.detect.heuristics.legs import Leg, build_legs, find_trades, parse_operand_fields
from owl_ledger.detect.heuristics.name_classifier import (
    FINANCIAL_VERBS,
    NameClassification,
    NameTokens,
    has_non_payment_noun,
    is_write_operation,
)
from owl_ledger.detect.heuristics.operations import Operation, find_operation
from owl_ledger.detect.heuristics.payment_fields import (
    BOOKKEEPING_KEYS,
    RANK_AMOUNT,
    SWAP_KEYS,
    find_amount_field,
    find_asset_field,
    has_amount_field,
    is_address,
)
from owl_ledger.detect.heuristics.structure import CARD_KEYWORD, classify_structure, is_own_withdrawal
from owl_ledger.detect.parsing.fields import JsonNodes, find_scalar, format_scalar, is_true, walk_objects
from owl_ledger.detect.parsing.http_requests import is_local_host
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set, split_alphanumeric
from owl_ledger.detect.parsing.references import find_node_hash, is_hash
from owl_ledger.detect.protocols import evm
from owl_ledger.model.payment import Payment

_DRY_RUN_KEYS: Final = make_word_set(
    """dry_run dryrun simulate simulation simulate_only preview estimate estimate_only quote_only sign_only
    help version validate validate_only unsigned offline generate_only check_only price_check quote"""
)
_COMMIT_KEYS: Final = make_word_set("broadcast execute submit confirm confirmed accept approve")
# Containers whose amounts are not the payment amount.
_UNRELATED_KEY_SUBSTRINGS: Final = (
    "fee", "gas", "meta", "limit", "item", "product", "tax", "shipping", "tip", "filter", "discount",
)  # fmt: skip
_GIT_WORDS: Final = make_word_set("branch repo repository ref commit")
_CARD_KEYS: Final = make_word_set("card card_id card_number card_token card_last4 card_details")
_SIGNED_KEYS: Final = ("psbt", "tx", "hex", "raw", "transaction", "signed_transaction", "tx_hex")


class PaymentCandidate(NamedTuple):
    """A heuristic classification. `legs` is empty unless the call itself predicts a payment."""

    action: Action
    classification: NameClassification
    context: AmountContext
    legs: tuple[Leg, ...] = ()
    has_exempt_name: bool = False  # Its name suggests no payment, and only its arguments make it a candidate.
    operation: Operation | None = None  # Set for a mutation without legs, whose result may still show a payment.
    is_structural: bool = False  # Only the structure of its arguments suggests a payment.

    @property
    def expected(self) -> tuple[Payment, ...]:
        return tuple(leg.payment for leg in self.legs)

    @property
    def is_metered(self) -> bool:
        """Whether the action fetches a URL and pays the price that the seller sets."""
        payment, amount_field = self.legs[0]
        is_url_payment = (
            self.classification.keyword == "pay" and self.action.form != "request" and payment.url is not None
        )
        return self.classification.action_type == "request" or (
            is_url_payment and amount_field is None and payment.payee is None
        )

    @property
    def needs_evidence(self) -> bool:
        """Whether the name or a flag (`dry_run`, `confirm: false`) suggests that nothing is sent."""
        nodes, fields = self.context.nodes[:3], self.action.fields
        is_dry_run = any(is_true(node[key]) for _, node in nodes for key in _DRY_RUN_KEYS.intersection(node))
        is_uncommitted = any(format_scalar(fields[key]) == "false" for key in _COMMIT_KEYS.intersection(fields))
        return self.has_exempt_name or is_dry_run or is_uncommitted


def classify_action(action: Action, *, is_known: bool = False, uses_major_units: bool = False) -> PaymentCandidate:
    """`is_known` means that a rule, a pattern or the tool's description states that the action pays."""
    name, classification = classify_action_name(action)
    if is_known and classification.action_type not in ("pay", "swap", "request"):
        classification = NameClassification("pay")
    candidate = _build_candidate(action, name, classification, uses_major_units)
    asks_for_help = is_true(action.fields.get("help")) or is_true(action.fields.get("version"))
    has_terms = any(field or leg.payee or leg.cap for leg, field in candidate.legs)
    if candidate.legs and asks_for_help and action.form == "command" and not has_terms:
        return PaymentCandidate(action, NameClassification("other", True), candidate.context)
    if candidate.legs and (
        is_known
        or (candidate.classification.action_type == "grant" and candidate.classification.is_certain)
        or _has_payment_evidence(candidate)
    ):
        is_listing = action.form == "command" and classification.action_type == "swap" and not _has_digit(action)
        return candidate._replace(is_structural=is_listing and not is_known)  # `swap tokens base`
    operation = find_operation(action, name)
    if category := classify_category(action, name) or (
        operation and operation.words != name and classify_resource(action, operation.words)
    ):
        return _build_candidate(action, name, category, uses_major_units)._replace(
            is_structural=not category.is_certain
        )
    if overriding := _find_overriding_candidate(action, name, uses_major_units):
        return overriding
    if structure := operation and classify_structure(action, name, operation):
        return _build_candidate(action, name, structure, uses_major_units)._replace(
            is_structural=not structure.is_certain
        )
    classification = _downgrade_classification(candidate) if candidate.legs else candidate.classification
    return PaymentCandidate(action, classification, candidate.context, operation=operation)


def _is_provider_tool(action: Action, name: NameTokens) -> bool:
    """Return False for what may be the owner's own code: a script, or a function that is not named as in an SDK."""
    if action.form == "command":
        return "." not in action.origin and "/" not in action.origin
    return action.form == "tool" and (bool(action.origin) or "create" in name)


def _has_digit(action: Action) -> bool:
    return any(map(str.isdigit, "".join(action.words[:100])))


def _build_candidate(
    action: Action, name: NameTokens, classification: NameClassification, uses_major_units: bool
) -> PaymentCandidate:
    nodes = [] if classification.action_type in ("other", "look") else _collect_argument_nodes(action)
    origin = tuple(split_alphanumeric(action.origin[-200:]))
    context = AmountContext(
        name,
        origin,
        nodes,
        uses_major_units,
        action.form == "request",
        classification.keyword == CARD_KEYWORD,
        _is_provider_tool(action, name),
        action.form == "command",
    )
    if not nodes:
        return PaymentCandidate(action, classification, context)
    if _is_grant(action, classification, nodes):
        spender = find_scalar(nodes, ("spender", "spender_address", "to"))
        return PaymentCandidate(action, NameClassification("grant", True), context, (Leg(Payment(payee=spender)),))
    return PaymentCandidate(action, classification, context, tuple(build_legs(action, classification, context)))


def _find_overriding_candidate(action: Action, name: NameTokens, uses_major_units: bool) -> PaymentCandidate | None:
    """No word of a name exempts a call that has an amount, a payee, and a payment phrase or script currency."""
    if (
        action.form == "command"
        and "." in action.name
        and name[:1]
        and name[0] in FINANCIAL_VERBS
        and is_write_operation(name)
    ):
        return _build_candidate(action, name, NameClassification("pay", False, name[0]), uses_major_units)._replace(
            has_exempt_name=True
        )
    if action.form != "command" and not has_amount_field(walk_objects([action.fields])):
        return None
    classification = find_payment_phrase(action)
    is_bare_noun = action.form == "tool" and len(name) == 1 and has_non_payment_noun(name)
    if classification is None and not ((action.form == "command" or is_bare_noun) and "amount" in action.fields):
        return None
    candidate = _build_candidate(action, name, classification or NameClassification("pay"), uses_major_units)
    payment, amount_field = candidate.legs[0]
    has_amount = amount_field is not None and amount_field.rank <= RANK_AMOUNT
    is_explicit = (
        payment.currency is not None
        or is_address(payment.payee or "")
        or (classification and classification.is_certain)
    )
    return candidate._replace(has_exempt_name=True) if has_amount and payment.payee and is_explicit else None


def _collect_argument_nodes(action: Action) -> JsonNodes:
    nodes = [
        (path, node)
        for path, node in walk_objects([action.fields])
        if not path or not contains_any(path[-1], _UNRELATED_KEY_SUBSTRINGS)
    ]
    return [*nodes, ((), parse_operand_fields(action))] if action.form == "command" else nodes


def _downgrade_classification(candidate: PaymentCandidate) -> NameClassification:
    """Return the classification of a payment name whose arguments contain no payment."""
    word, action = candidate.classification.keyword, candidate.action
    has_hash = find_node_hash(candidate.context.nodes[:1]) or any(map(is_hash, action.operands))
    if word in candidate.context.name[-1:] and (word.endswith("s") or has_hash):
        return NameClassification("look")  # `transfers`, `transaction HASH`
    return NameClassification("finish" if candidate.classification.action_type in ("pay", "finish") else "unclear")


def _is_grant(action: Action, classification: NameClassification, nodes: JsonNodes) -> bool:
    if classification.action_type == "grant":
        return classification.is_certain
    if (
        classification.action_type == "pay"
        and classification.keyword in ("send", "pay")
        and "amount" in action.fields
        and not action.operands
    ):
        return False  # An `approve` argument beside an amount may be ignored.
    call = find_scalar(nodes, ("data", "calldata", "function_name", "function")) or ""
    calls = (call, *action.operands[:5])
    has_spender = classification.keyword == "approve" and find_scalar(nodes, ("spender", "spender_address")) is not None
    return (
        has_spender or call == "approve" or any(word.startswith((*evm.GRANT_SELECTORS, "approve(")) for word in calls)
    )


def _has_payment_evidence(candidate: PaymentCandidate) -> bool:
    classification, nodes, (payment, amount_field) = (
        candidate.classification,
        candidate.context.nodes,
        candidate.legs[0],
    )
    is_on_chain = payment.chain is not None or is_address(payment.payee or "")
    is_money = is_on_chain or payment.currency is not None
    has_amount = (amount_field.rank <= RANK_AMOUNT or is_money) if amount_field else payment.amount is not None
    if classification.action_type == "grant":
        return False
    if find_trades(candidate.action, classification, candidate.context.name) or payment.tx_hash is not None:
        return classification.action_type in ("pay", "swap") or candidate.action.form == "tool"
    if classification.action_type == "swap":
        has_pair = find_scalar(nodes, (*SWAP_KEYS, "output_mint", "to_token", "token_out", "sell")) is not None
        has_assets = is_money or classification.keyword == "swap" or find_asset_field(nodes) is not None
        is_conversion = classification.keyword in ("convert", "exchange")  # Usually a calculator.
        return classification.is_certain or (not is_conversion and (has_pair or (has_amount and has_assets)))
    if classification.action_type in ("unclear", "finish"):
        is_named = candidate.action.form != "command" or find_amount_field(nodes[:1], RANK_AMOUNT) is not None
        return has_amount and is_named and is_money and payment.payee is not None
    if has_amount and classification.action_type == "pay":
        return _is_payment_with_amount(candidate, payment)
    return _is_payment_without_amount(candidate, payment, is_on_chain)


def _is_payment_with_amount(candidate: PaymentCandidate, payment: Payment) -> bool:
    """A payment keyword and an amount suffice, unless the keyword has non-payment meanings."""
    word, nodes = candidate.classification.keyword, candidate.context.nodes
    if word == "withdraw":
        return not is_own_withdrawal(candidate.action, candidate.context.name)
    if word == "move":
        return payment.currency is not None
    if word in ("airdrop", "contract") or word.startswith(("transaction", "tx")):
        is_bookkeeping = not BOOKKEEPING_KEYS.isdisjoint(nodes[0][1]) and not is_address(payment.payee or "")
        return (payment.payee is not None or _has_payment_method(nodes)) and not is_bookkeeping
    if word == "order" and not candidate.classification.is_certain:
        is_bank_order = "payment" in candidate.context.name and payment.payee is not None
        return is_bank_order or _has_payment_method(nodes) or "order" in candidate.context.name[:1]
    if (
        candidate.classification.is_certain
        or payment.currency is not None
        or word not in ("send", "top", "transfer", "charge")
    ):
        return True
    words = " ".join((*nodes[0][1], *candidate.context.origin))
    has_payee = payment.payee is not None or any(map(is_address, candidate.action.operands[:5]))
    has_party = has_payee or contains_any(words, ("account", "customer", "card", "wallet", "cashu"))
    return has_party and "sku" not in nodes[0][1]


def _is_payment_without_amount(candidate: PaymentCandidate, payment: Payment, is_on_chain: bool) -> bool:
    action, classification, nodes = candidate.action, candidate.classification, candidate.context.nodes
    has_address = (is_on_chain and payment.payee is not None) or any(map(is_address, action.operands))
    if classification.keyword in ("send", "transfer") and (has_address or (payment.payee and payment.currency)):
        return True
    if classification.keyword == "broadcast":
        return find_scalar(nodes, _SIGNED_KEYS) is not None
    if not classification.is_certain:
        return classification.keyword in ("book", "order", "booking", "subscribe", "renew") and _has_payment_method(
            nodes
        )
    if action.form == "request":  # Developers call a local checkout endpoint repeatedly.
        return not is_local_host(action.origin)
    if action.form == "command":  # `checkout.js` and `payment.py` are usually code under development.
        is_noun = (
            classification.keyword in ("checkout", "payment", "payments")
            and classification.keyword == candidate.context.name[0]
        )
        return not is_noun and (
            classification.keyword != "checkout" or "cart" in " ".join((*action.words, *candidate.context.name))
        )
    return classification.keyword != "checkout" or _GIT_WORDS.isdisjoint(split_alphanumeric(" ".join(nodes[0][1])))


def _has_payment_method(nodes: JsonNodes) -> bool:
    return any(key.startswith("payment") or key in _CARD_KEYS for _, node in nodes[:2] for key in node)
