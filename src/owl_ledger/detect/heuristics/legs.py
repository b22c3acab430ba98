"""Build the legs that a call's fields describe: a transfer, a batch, a swap or an exchange order."""

from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.detect.action import Action
from owl_ledger.detect.heuristics.amount_units import (
    AmountContext,
    apply_amount_cap,
    infer_rail_currency,
    resolve_amount,
)
from owl_ledger.detect.heuristics.categories import find_card_limit
from owl_ledger.detect.heuristics.name_classifier import NameClassification, NameTokens
from owl_ledger.detect.heuristics.payment_fields import (
    LIGHTNING_KEYS,
    RANK_AMOUNT,
    RANK_PRICE,
    RANK_VALUE,
    AmountField,
    find_amount_field,
    find_asset_field,
    find_chain_field,
    find_payee,
    has_amount_field,
    has_explicit_testnet,
    is_address,
    is_cross_currency,
)
from owl_ledger.detect.heuristics.structure import CARD_KEYWORD
from owl_ledger.detect.heuristics.trades import build_trade_payment, find_order_nodes
from owl_ledger.detect.parsing.amounts import UNITS, ParsedAmount, parse_amount_literal
from owl_ledger.detect.parsing.fields import JsonNodes, find_scalar, format_scalar, walk_objects
from owl_ledger.detect.parsing.http_requests import find_url, split_url
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set
from owl_ledger.detect.protocols import evm
from owl_ledger.detect.protocols.lightning import find_invoice
from owl_ledger.detect.registry.assets import AMBIGUOUS_SYMBOLS, is_currency, resolve_asset
from owl_ledger.detect.registry.chains import CHAINS, is_testnet, resolve_chain
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.money import EXACT, FIAT_DECIMALS, to_decimal
from owl_ledger.model.payment import Payment

_CHAIN_WORDS: Final = frozenset(name for name in CHAINS if name != "tempo" and not is_testnet(name))
_SERIALIZED_KEYS: Final = ("transaction", "raw_transaction", "signed_transaction", "serialized_transaction", "tx")
_IDEMPOTENCY_KEYS: Final = ("idempotency_key", "idempotency_token", "idempotence_key", "idem_key", "x_idempotency_key")
_SURCHARGE_KEYS: Final = ("tip", "tip_money", "gratuity")
_PRODUCT_KEYS: Final = ("product_id", "product", "sku", "brand")
_ADDED_COST_KEYS: Final = make_word_set("fee fees fee_amount tax tax_amount shipping shipping_cost shipping_amount")
_REQUEST_BODY_KEYS: Final = make_word_set("body data d json json_body payload form params query")
_CAPTURE_VERBS: Final = make_word_set("confirm complete")
_AUTHORISATION_KEYS: Final = (
    "payment_intent", "payment_intent_id", "intent", "authorization_id", "payment_id", "charge_id", "charge", "id",
)  # fmt: skip
_PAYEE_LISTS: Final = ("recipients", "addresses", "to", "payees", "receivers")
_BATCH_KEY_PREFIXES: Final = (
    "payment", "transfer", "payout", "transaction", "disbursement", "withdrawal", "recipient", "beneficiar", "reward",
)  # fmt: skip
_AMOUNTS_BY_PAYEE: Final = ("payments", "transfers", "payouts", "amounts", "outputs", "recipients", "payees", "splits")


class Leg(NamedTuple):
    payment: Payment
    amount_field: AmountField | None = None  # From the call; the result may determine its unit.


def build_legs(action: Action, classification: NameClassification, context: AmountContext) -> list[Leg]:
    """A leg is marked ambiguous if the call has an amount field that yields neither an amount nor a cap."""
    if classification.action_type == "request":  # The body is the seller's input and does not describe the payment.
        payment_nodes = [(path, node) for path, node in context.nodes if _REQUEST_BODY_KEYS.isdisjoint(path)]
        context = context._replace(nodes=payment_nodes)
    base = _build_base_payment(action, classification, context)
    if trades := find_trades(action, classification, context.name):
        currency = infer_rail_currency(context).symbol
        return [
            Leg(build_trade_payment(base, side, nodes, (*context.name, *context.origin), currency))
            for side, nodes in trades
        ]
    if classification.keyword == CARD_KEYWORD:
        limit = find_card_limit(action)
        return [Leg(apply_amount_cap(resolve_amount(base, limit, context), limit, context, is_metered=False), limit)]
    legs = _select_legs(base, classification, context)
    legs = [
        leg._replace(payment=leg.payment._replace(test=False))
        if leg.payment.currency in FIAT_DECIMALS and action.form != "request"
        else leg
        for leg in legs
    ]
    if all(payment.amount is not None or payment.cap for payment, _ in legs):
        return legs
    max_rank = RANK_AMOUNT if _is_metered(legs[0].payment, classification) else RANK_PRICE
    has_amount = has_amount_field(walk_objects([action.fields]), max_rank)
    if not (has_amount or has_amount_field(context.nodes[:1], RANK_PRICE)):
        return legs
    return [
        Leg(
            payment._replace(
                is_amount_ambiguous=payment.is_amount_ambiguous or (payment.amount is None and not payment.cap)
            ),
            amount_field,
        )
        for payment, amount_field in legs
    ]


def _is_metered(payment: Payment, classification: NameClassification) -> bool:
    return classification.action_type == "request" or (
        classification.keyword == "pay" and payment.url is not None and payment.payee is None
    )


def _select_legs(base: Payment, classification: NameClassification, context: AmountContext) -> list[Leg]:
    if classification.action_type == "swap":
        return [_build_swap_leg(base, context)]
    rows = _find_batch_rows(context.nodes)
    if not rows:
        return [_build_transfer_leg(base, classification, context)]
    shared = [(path, node) for path, node in context.nodes[:20] if not path]
    return [
        _build_transfer_leg(base, classification, context._replace(nodes=[((), row), *shared]), row) for row in rows
    ]


def _build_base_payment(action: Action, classification: NameClassification, context: AmountContext) -> Payment:
    hints = (
        [] if action.form == "request" else [word for word in (*context.name, *context.origin) if word in _CHAIN_WORDS]
    )
    hints += [action.origin] if "jsonrpc" in action.fields else []
    hints += [flag for flag in ("testnet", "devnet") if action.fields.get(flag) in (True, "true")]
    has_test_key = action.form == "request" and "k_test_" in action.headers.get("authorization", "")
    url = find_url(action)
    is_capture = classification.keyword == "capture" or (
        classification.keyword == "payment" and not _CAPTURE_VERBS.isdisjoint(context.name)
    )
    return Payment(
        kind="refund" if classification.action_type == "refund" else "payment",
        chain=find_chain_field(context.nodes, *hints),
        url=url,
        service=split_url(url)[0] if url else (context.minor_unit_provider or "").capitalize() or None,
        confirmation_id=find_scalar(context.nodes[:1], _AUTHORISATION_KEYS) if is_capture else None,
        idempotency_key=find_scalar([((), dict(action.headers)), *context.nodes], _IDEMPOTENCY_KEYS),
        charge=classification.keyword in ("charge", "charges", "capture"),
        test=has_test_key or has_explicit_testnet(context.nodes),
    )


def parse_operand_fields(action: Action) -> JsonObject:
    """Parse `send 5 USDC 0xabc…` in any operand order, and an `AMOUNT=5` prefix."""
    operands = action.operands[:50]
    amount_operands = [word for word in operands if not word.startswith("0x") and parse_amount_literal(word)]
    tokens = [
        word
        for before, word in zip(("", *operands), operands, strict=False)
        if _is_token(word, before in amount_operands)
    ]
    invoices = [word for word in operands if word.lower().startswith(("lnbc", "lntb", "lightning:"))]
    payees = [word for word in operands if is_address(word) or "@" in word.strip("@")]
    payees = [word for word in payees if word not in tokens and word not in invoices]
    fields: JsonObject = {
        key: action.env[key.upper()] for key in ("amount", "to", "recipient") if key.upper() in action.env
    }
    if tokens:
        fields["currency"] = tokens[0]
    elif len(payees) > 1 and "token" in " ".join((action.name, *operands[:2])):
        fields["token_address"] = payees[0]
    has_party = bool(payees) or find_payee([((), action.fields)]) is not None
    payees = [word for word in payees if not _has_private_key_length(word)]
    fields.update({key: words[-1] for key, words in (("to", payees), ("invoice", invoices)) if words})
    # A bare integer without another payment field may be an id.
    if len(amount_operands) == 1 and (fields or not amount_operands[0].isdigit() or has_party):
        fields["amount"] = amount_operands[0]
    return fields


def _has_private_key_length(word: str) -> bool:
    """Return whether `word` has the length of a WIF, hex, Solana or Stellar private key."""
    return len(word) in (51, 52, 64, 66, 87, 88) or (len(word) == 56 and word[0] == "S")


def _is_token(word: str, follows_amount: bool) -> bool:
    if word.upper() in AMBIGUOUS_SYMBOLS:
        return follows_amount and word.upper() != "ALL"
    is_named = is_currency(word) and (follows_amount or word.lower() not in CHAINS)
    return is_named or word.lower() in UNITS or (len(word) > 30 and resolve_asset(word, None).symbol is not None)


def _find_batch_rows(nodes: JsonNodes) -> list[JsonObject]:
    """Return one object for each leg of a batch, or an empty list."""
    for _, node in nodes[:3]:
        for key, items in node.items():
            if key in _AMOUNTS_BY_PAYEE and _is_payee_map(items):
                return [{"to": payee, "amount": amount} for payee, amount in items.items()]
            if not isinstance(items, list) or not items:
                continue
            if all(isinstance(item, dict) and find_amount_field([((), item)], RANK_VALUE) for item in items):
                if find_payee([((), items[0])]) or key.startswith(_BATCH_KEY_PREFIXES):
                    return items
            elif key in _PAYEE_LISTS and all(isinstance(item, str) for item in items):
                amounts = node.get("amounts") or [node.get("amount_each", node.get("amount"))] * len(items)
                if isinstance(amounts, list) and len(amounts) == len(items):
                    return [{"to": payee, "amount": amount} for payee, amount in zip(items, amounts, strict=True)]
    return []


def _is_payee_map(amounts: Json) -> bool:
    """Return whether `amounts` maps payees to amounts: `{"ann": 5, "bob": "7 USDC"}`."""
    if not isinstance(amounts, dict) or not amounts or has_amount_field([((), amounts)], RANK_PRICE):
        return False
    is_one_party = "id" in amounts or find_payee([((), amounts)]) is not None
    return not is_one_party and all(map(parse_amount_literal, amounts.values()))


def _build_transfer_leg(
    base: Payment, classification: NameClassification, context: AmountContext, row: JsonObject | None = None
) -> Leg:
    nodes = context.nodes
    payee = find_payee(nodes) or (format_scalar(row.get("account_id")) if row else None)
    payment = base._replace(payee=payee, chain=base.chain or _infer_payee_chain(payee or "", nodes))
    texts = [text for _, node in nodes[:3] for text in node.values() if isinstance(text, str) and len(text) > 80]
    if texts and (invoice := find_invoice(" ".join(texts))):
        payee = invoice.payment_hash
        payment = payment._replace(
            chain="lightning", currency="BTC", tx_hash=payee, payee=payee, service="Lightning", test=invoice.test
        )
        if invoice.amount is not None:
            return Leg(payment._replace(amount=invoice.amount))
    serialized = find_scalar(nodes[:3], _SERIALIZED_KEYS) or ""
    if serialized.startswith("0x") and len(serialized) > 66 and (transaction := evm.parse_transaction(serialized)):
        fields = {"to": transaction.to, "value": hex(int(transaction.value)), "data": transaction.data}
        nodes = [((), fields), *nodes]
        context = context._replace(nodes=nodes)
        payment = payment._replace(
            payee=transaction.to, chain=resolve_chain(str(transaction.chain_id or "")) or payment.chain
        )
    if transfer := _parse_token_call(nodes):
        token = {"token_address": transfer.token or payment.payee}
        units = AmountField(ParsedAmount(transfer.units, None, True), 0, "raw", token)
        payment = resolve_amount(payment._replace(payee=transfer.payee), units, context._replace(nodes=[]))
        return Leg(payment._replace(is_amount_ambiguous=payment.amount is None))
    amount_field = find_amount_field(nodes if row is None else nodes[:1], RANK_VALUE)
    if amount_field is None and "tip" in context.name:
        amount_field = find_amount_field([((), {"amount": find_scalar(nodes, ("tip_amount",))})], RANK_VALUE)
    if amount_field is None and payment.payee and is_address(payment.payee):
        amount_field = find_amount_field(
            [((), {"amount": find_scalar(nodes, ("quantity", "qty", "size", "volume", "vol"))})], RANK_VALUE
        )
    if (
        amount_field is None
        and classification.keyword in ("buy", "purchase")
        and find_scalar(nodes, ("quantity", "qty")) in (None, "1")
    ):
        amount_field = find_amount_field(nodes[:1], RANK_PRICE)
    is_face_value = amount_field and amount_field.rank == RANK_VALUE and find_scalar(nodes[:3], _PRODUCT_KEYS)
    if is_face_value or (amount_field and any(key in node for _, node in nodes[:3] for key in _SURCHARGE_KEYS)):
        amount_field = None  # Only the result has the total.
    payment = resolve_amount(payment, amount_field, context)
    if classification.keyword == "buy" and amount_field and _can_be_quantity(amount_field, payment, nodes):
        return Leg(base._replace(kind="swap" if find_asset_field(nodes) else "payment", is_amount_ambiguous=True))
    if amount_field and is_cross_currency(amount_field) and _can_be_target_amount(amount_field, payment):
        return Leg(payment._replace(amount=None, is_amount_ambiguous=True), amount_field)
    payment = apply_amount_cap(payment, amount_field, context, is_metered=_is_metered(payment, classification))
    upper_bound = _compute_upper_bound(payment, amount_field, context)
    return Leg(payment._replace(upper_bound=upper_bound) if upper_bound else payment, amount_field)


def _compute_upper_bound(payment: Payment, amount_field: AmountField | None, context: AmountContext) -> Decimal | None:
    """Return the largest total of competing amount fields, a tip, a fee or a quantity, if it exceeds the amount."""
    if payment.amount is None or amount_field is None:
        return None
    node, amounts = amount_field.parent_object, [payment.amount]
    keys = [key for key, value in node.items() if has_amount_field([((), {key: value})])]
    for key in keys if len(keys) > 1 else ():
        field = find_amount_field([((), {key: node[key]})], RANK_AMOUNT)
        other = resolve_amount(payment, field._replace(parent_object=node), context) if field else None
        if field and other and other.currency == payment.currency:
            is_bare = field.unit is None and other.amount is None and key == "amount"
            amounts.append(field.amount.value if is_bare else other.amount or Decimal(0))
    if amount_field.unit and "amount" in node and keys == ["amount"] and payment.currency in FIAT_DECIMALS:
        amounts.append(amount_field.amount.value)  # The unit came from a separate argument, which may be ignored.
    quantity = to_decimal(find_scalar([((), node)], ("quantity", "qty", "count"))) if node.get("amount") else None
    bound = EXACT.multiply(max(amounts), max(quantity or 1, 1))
    # A network fee has its own unit.
    for key in ("tip_amount", *(_ADDED_COST_KEYS if payment.currency in FIAT_DECIMALS else ())):
        cost = parse_amount_literal(node.get(key))
        if cost and cost.currency in (None, payment.currency) and amount_field.amount.value:
            # It has the amount's unit.
            bound = EXACT.add(bound, cost.value * (payment.amount / amount_field.amount.value))
    return bound if bound > payment.amount else None


def _infer_payee_chain(payee: str, nodes: JsonNodes) -> str | None:
    if find_scalar(nodes, LIGHTNING_KEYS):
        return "lightning"
    if payee.startswith("0x") and find_scalar(nodes, ("network", "chain")) == "mainnet":
        return "ethereum"
    return "bitcoin" if payee.startswith("bc1") else None


def _can_be_quantity(amount_field: AmountField, payment: Payment, nodes: JsonNodes) -> bool:
    is_priced = amount_field.amount.currency or payment.currency in FIAT_DECIMALS or find_scalar(nodes, ("currency",))
    return not is_priced and (amount_field.amount.is_integer or find_asset_field(nodes) is not None)


def _can_be_target_amount(amount_field: AmountField, payment: Payment) -> bool:
    """Return whether the source currency is missing or differs from the amount's own `currency`."""
    currency = find_scalar([((), amount_field.parent_object)], ("currency",))
    return payment.currency is None or (currency is not None and currency.upper() != payment.currency)


def _parse_token_call(nodes: JsonNodes) -> evm.TokenTransfer | None:
    """Parse an ERC-20 `transfer` from call data or from a function name and its arguments."""
    if transfer := evm.decode_transfer_calldata(find_scalar(nodes, ("data", "calldata"))):
        return transfer
    args = nodes[0][1].get("args") or nodes[0][1].get("function_args")
    if not isinstance(args, list) or len(args) != 2 or not (units := parse_amount_literal(args[1])):
        return None
    function = (find_scalar(nodes[:1], ("function_name", "function", "method")) or "").partition("(")[0]
    token = find_scalar(nodes, ("contract_address", "address", "contract"))
    return evm.TokenTransfer(str(args[0]), units.value, token) if function == "transfer" else None


def _build_swap_leg(base: Payment, context: AmountContext) -> Leg:
    """Return the leg for the source asset."""
    nodes = [
        (path, node)
        for path, node in context.nodes
        if not path or not path[-1].startswith(("to", "out", "buy", "dest"))
    ]
    node = nodes[0][1]
    if isinstance(source := node.get("from"), str) and (is_currency(source) or resolve_asset(source, None).chain):
        nodes[0] = (), {"from_token": source, **node}
    modes = " ".join(f"{key} {value}" for key, value in node.items() if value is True or isinstance(value, str))
    is_exact_out = contains_any(modes.lower().replace("_", ""), ("exactout", "side buy"))
    amount_field = None if is_exact_out else find_amount_field(nodes, RANK_AMOUNT)
    payment = resolve_amount(
        base._replace(kind="swap"), amount_field, context._replace(name=(), origin=(), nodes=nodes)
    )
    has_amount = any("amount" in key for key in node)  # It may be the output amount.
    return Leg(payment._replace(is_amount_ambiguous=has_amount and payment.amount is None), amount_field)


def find_trades(action: Action, classification: NameClassification, name: NameTokens) -> list[tuple[str, JsonNodes]]:
    """A transfer to a payee is not a trade, whatever `side` and `symbol` arguments accompany it."""
    if classification.keyword in ("send", "pay", "transfer", "payment", "withdraw") and find_payee(
        [((), action.fields)]
    ):
        return []
    orders = find_order_nodes(walk_objects([action.fields]), name)
    has_side = any(word.lower() in ("buy", "sell") for word in action.operands[1:6])
    # `order BTC_USD buy 0.5` does not say which asset its number counts.
    return orders or ([("unknown", [])] if has_side and not {"order", "trade"}.isdisjoint(name) else [])
