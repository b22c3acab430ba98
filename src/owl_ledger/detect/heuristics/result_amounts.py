"""Complete a payment's amount, currency and chain from its result."""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Final

from owl_ledger.detect.heuristics.amount_units import AmountContext, get_ambiguity_threshold, resolve_amount
from owl_ledger.detect.heuristics.legs import Leg
from owl_ledger.detect.heuristics.payment_fields import (
    LIGHTNING_KEYS,
    RANK_AMOUNT,
    RANK_PRICE,
    RANK_SOURCE,
    RANK_VALUE,
    TARGET_CURRENCY_KEYS,
    AmountField,
    find_amount_field,
    find_asset_field,
    find_chain_field,
    has_amount_field,
    is_cross_currency,
)
from owl_ledger.detect.outcome.free_text import truncate_middle
from owl_ledger.detect.parsing.amounts import (
    CURRENCY_SIGN_PATTERN,
    NUMBER_PATTERN,
    SCALE_WORDS,
    UNITS,
    ParsedAmount,
    get_significant_digits,
    parse_amount_literal,
)
from owl_ledger.detect.parsing.fields import JsonNodes, find_scalar
from owl_ledger.detect.parsing.identifiers import contains_any
from owl_ledger.detect.parsing.output import Output
from owl_ledger.detect.protocols.evm import decode_transfer_logs
from owl_ledger.detect.registry.assets import USD_STABLECOINS, get_native_symbol, is_currency
from owl_ledger.detect.registry.chains import CHAINS, resolve_chain
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import FIAT_DECIMALS, Money
from owl_ledger.model.payment import Payment

_AMOUNT_PATTERN: Final = (
    rf"(?<![\w.,$#/:-])(?:([A-Z]{{3}}) )?((?:{CURRENCY_SIGN_PATTERN})? ?{NUMBER_PATTERN})(?![%/:-]|[.,]?\d)"
    r"(?:( ?)([A-Za-z€][\w.]{0,12}))?"
)
_PAYMENT_PREFIX: Final = (
    r"(?:\b(?:paid|sent|transferred|charged|swapped|bridged|refunded|withdrew|deposited|donated|tipped|spent|sold|zapped"
    r"|sending|paying|transferring|swapping|staked)(?: \w+ card| you| a total of| out)?"
    r"|\b(?:payment|transfer|refund|charge|purchase|payout|withdrawal|transaction|donation|tip|swap|total) of"
    r"|\b(?:bought|purchased|paid|booked|ordered|charged|placed|transaction to|payment to)\b.* for"
    r"|\b(?:payment|transfer|purchase) (?:sent|complete|successful|confirmed)"
    r"|amount|total|cost|^\W*payment)[:*!(| ]{1,4}$"
)
_PAYMENT_SUFFIX: Final = (
    r"\W{0,3}(?:to \S+ )?(?:(?:was|were|has been|have been|successfully) )*"
    r"(?:sent|paid|transferred|charged|refunded|returned)\b"
)
_PAID_AMOUNT_PATTERN: Final = (
    r"(?m)(?i:\b(?:paid|sent|transferred|charged|payment of)|^\W{0,4}amount)[:* ~-]{1,5}(?:(?:about|\d{1,4} ?x) )?"
    rf"(?P<sign>{CURRENCY_SIGN_PATTERN})?(?P<figure>\d[\d_,.' ]{{0,40}})"
    r"(?:(?:[kKmM]|thousand|million) )?(?P<unit>[A-Za-z]{3,8})?(?=(?P<rest>.{0,12}))"
)
_QUANTITY_KEYS: Final = ("quantity", "qty", "count", "shares", "size", "volume", "units", "copies", "years", "nights")
_ADDED_KEYS: Final = ("tax", "vat", "tax_amount", "shipping_cost", "shipping_price", "delivery_fee", "service_fee")
_RATE_WORDS: Final = ("hour", "per_", "interval")
_FEE_SUFFIX: Final = r" ?(?:in |as |for )?(?:fee|gas)| \(\d+ gas"
_UNRELATED_AMOUNT_LABELS: Final = (
    "fee", "gas", "balance", "max", "up to", "today", "remaining", "raw", "subtotal", "limit", "receiv",
    "shipping cost", "delivery cost", "tax amount", "discount amount",
)  # fmt: skip


def merge_result_fields(leg: Leg, context: AmountContext, output: Output, nodes: JsonNodes) -> Payment:
    """`nodes` are the result objects that describe the payment."""
    payment = leg.payment._replace(chain=leg.payment.chain or _find_result_chain(leg.payment, output, nodes))
    if leg.amount_field and payment.kind == "payment" and is_cross_currency(leg.amount_field):
        charged = _find_source_amount(payment, context, output, nodes)
        if charged or payment.amount is None:
            return charged or payment
    if leg.amount_field and _is_provisional(leg.amount_field, payment, context):
        currency = payment.currency if leg.amount_field.rank == RANK_PRICE else None
        charged = merge_result_fields(Leg(payment._replace(amount=None, currency=currency)), context, output, nodes)
        return payment if charged.amount is None else charged
    is_settled = payment.amount is not None and payment.currency is not None
    if is_settled and not (
        leg.amount_field and leg.amount_field.amount.is_integer and leg.amount_field.amount.value >= 50
    ):
        return _resolve_dollar_token(payment, context, output)
    if leg.amount_field is None and payment.amount is None and (swapped := _parse_swap_event(payment, context, output)):
        return swapped
    # A swap's fields also name the output asset.
    context_nodes = [*context.nodes, *nodes] if payment.kind != "swap" else context.nodes if leg.amount_field else []
    if payment.kind == "swap" and leg.amount_field:
        context_nodes = [*context_nodes, *((("result",), _select_input_decimals(node)) for _, node in output.nodes[:5])]
    merged_context = context._replace(nodes=context_nodes)
    result_field = _find_result_amount_field(payment, nodes, context.nodes)
    if leg.amount_field is not None:
        payment = _resolve_unit_from_result(payment, leg.amount_field, result_field, merged_context, output)
    elif payment.amount is None:
        payment = _apply_result_amount(
            payment,
            result_field,
            merged_context._replace(nodes=[*nodes, *context.nodes] if result_field else merged_context.nodes),
            output,
        )
    return _resolve_dollar_token(payment, context, output)


def _select_input_decimals(node: JsonObject) -> JsonObject:
    return {key: node[key] for key in node if key.endswith("decimals") and key.startswith(("in", "from", "sell"))}


def _find_source_amount(payment: Payment, context: AmountContext, output: Output, nodes: JsonNodes) -> Payment | None:
    """Return the debited amount of a cross-currency payment, if the result states its currency."""
    unpriced, empty_context = payment._replace(amount=None, currency=None), context._replace(nodes=[])
    result_field = _apply_result_amount(
        unpriced, _find_result_amount_field(unpriced, nodes, context.nodes), empty_context._replace(nodes=nodes), output
    )
    interpretations = (result_field, _apply_result_amount(unpriced, None, empty_context, output))
    target = (find_scalar(context.nodes, TARGET_CURRENCY_KEYS) or "").upper()
    debits = (item for item in interpretations if item.amount and item.currency not in (None, target))
    return next((item for item in debits if payment.currency in (None, item.currency)), None)


def _is_provisional(amount_field: AmountField, payment: Payment, context: AmountContext) -> bool:
    """Return whether the charged amount overrides this field: a pre-tax price, a quantity or a USD valuation."""
    if amount_field.rank == RANK_PRICE or (
        "purchase" in context.name and not payment.currency and amount_field.amount.is_integer
    ):
        return True
    asset = find_asset_field(context.nodes) if payment.currency == "USD" and payment.kind == "payment" else None
    return asset is not None and asset.symbol is not None and asset.symbol not in FIAT_DECIMALS


def _parse_swap_event(payment: Payment, context: AmountContext, output: Output) -> Payment | None:
    """Parse a result with input and output mints as a swap. A large integer is in atomic units."""
    events = [node for _, node in output.nodes[:20] if "input_mint" in node and "output_mint" in node]
    amount_field = find_amount_field([((), events[0])], RANK_SOURCE) if len(events) == 1 else None
    if amount_field is None:
        return None
    is_raw = amount_field.amount.is_integer and amount_field.amount.value >= 10_000
    amount_field = amount_field._replace(unit="raw") if is_raw else amount_field
    return resolve_amount(payment._replace(kind="swap"), amount_field, context._replace(nodes=[]))


def _find_result_amount_field(payment: Payment, nodes: JsonNodes, call_nodes: JsonNodes) -> AmountField | None:
    if payment.kind == "swap":
        return find_amount_field(nodes, RANK_SOURCE)
    nodes = [(path, node) for path, node in nodes if not (path and "unit_price" in node)]  # A line item.
    totals = [row for _, node in nodes for row in _filter_objects(node.get("totals")) if row.get("type") == "total"]
    has_quantity = find_scalar([*nodes, *call_nodes], _QUANTITY_KEYS) not in (None, "1")  # A unit price.
    has_quantity |= any(contains_any(str(item), _RATE_WORDS) for _, node in nodes[:3] for item in node.items())
    amount_field = find_amount_field(
        [*nodes, *(((), row) for row in totals[:1])], RANK_AMOUNT if has_quantity else RANK_PRICE
    )
    is_bare = (
        amount_field
        and amount_field.rank == RANK_VALUE
        and not amount_field.amount.currency
        and not find_asset_field([((), amount_field.parent_object)])
    )
    # A price may exclude the tax, shipping or fee fields of its object.
    is_partial = (
        amount_field
        and amount_field.rank == RANK_PRICE
        and any(amount_field.parent_object.get(key) for key in _ADDED_KEYS)
    )
    return None if is_bare or is_partial else amount_field


def _filter_objects(value: object) -> list[dict[str, object]]:
    return [row for row in value if isinstance(row, dict)] if isinstance(value, list) else []


def _resolve_unit_from_result(
    payment: Payment, call_field: AmountField, result_field: AmountField | None, context: AmountContext, output: Output
) -> Payment:
    """Use a result that repeats the call's amount with a currency or in another unit."""
    payment, parsed_amount = resolve_amount(payment, call_field, context), call_field.amount
    result_amounts = [
        result_amount for _, result_amount, _ in find_text_amounts(output.free_text) if result_amount.currency
    ]
    if result_field is not None:
        if (
            parsed_amount.is_integer
            and result_field.amount.is_integer
            and result_field.amount.value == parsed_amount.value * 100
            and not call_field.unit
        ):
            return payment._replace(amount=parsed_amount.value)  # The tool converted it to cents for its provider.
        field = resolve_amount(payment, result_field, context)
        if field.amount is not None and (not result_field.amount.is_integer or result_field.unit):
            result_amounts.insert(0, ParsedAmount(field.amount, field.currency))
    for result_amount in result_amounts:
        symbol = _resolve_symbol(result_amount, payment)
        if payment.currency in (None, symbol, "USD") and _is_same_amount(
            result_amount, call_field, payment.amount, context
        ):
            return payment._replace(amount=result_amount.value, currency=symbol or payment.currency)
    return payment


def _is_same_amount(
    result_amount: ParsedAmount, call_field: AmountField, amount: Decimal | None, context: AmountContext
) -> bool:
    parsed_amount = call_field.amount
    if result_amount.value == amount:
        return True
    if not parsed_amount.is_integer or get_significant_digits(result_amount.value) != get_significant_digits(
        parsed_amount.value
    ):
        return False
    if result_amount.value != parsed_amount.value:
        return result_amount.value * 100 <= parsed_amount.value
    # Tools also print a currency after minor units: "Refunded 2499 USD".
    if call_field.unit is not None or result_amount.value.as_tuple().exponent != 0:
        return call_field.unit is None
    return (
        not context.can_use_minor_units
        if result_amount.currency in FIAT_DECIMALS
        else result_amount.currency not in USD_STABLECOINS
    )


def _resolve_symbol(parsed_amount: ParsedAmount, payment: Payment) -> str | None:
    return get_native_symbol(payment.chain) if parsed_amount.currency == "native" else parsed_amount.currency


def _apply_result_amount(
    payment: Payment, result_field: AmountField | None, context: AmountContext, output: Output
) -> Payment:
    if result_field is None and len(logged := decode_transfer_logs(output.nodes)) == 1:
        result_field = AmountField(ParsedAmount(logged[0].units), 0, "raw", {"token_address": logged[0].token})
    by_field = resolve_amount(payment, result_field, context)
    text_amount = parse_text_amount(output.free_text)
    is_clear = result_field is not None and result_field.rank <= RANK_AMOUNT and by_field.amount is not None
    if text_amount is None or (is_clear and (by_field.currency or text_amount.value != by_field.amount)):
        return by_field
    threshold = get_ambiguity_threshold(by_field, context) if text_amount.is_integer else None
    if threshold is not None and text_amount.value >= threshold:
        return by_field
    return by_field._replace(
        amount=text_amount.value, currency=_resolve_symbol(text_amount, by_field) or by_field.currency
    )


def _resolve_dollar_token(payment: Payment, context: AmountContext, output: Output) -> Payment:
    """Map on-chain USD to the stablecoin that the result names, or to USDC for x402; otherwise keep only a cap."""
    is_on_chain = payment.chain not in (None, "lightning") or payment.tx_hash is not None
    needs_currency = payment.currency == "USD" or (
        payment.currency is None and payment.amount is not None and find_asset_field(context.nodes) is None
    )
    if not needs_currency or not is_on_chain or payment.kind == "swap" or payment.chain == "lightning":
        return payment
    named = [symbol for symbol in USD_STABLECOINS if symbol in output.text]
    is_x402 = "x402" in (*context.name, *context.origin) or "x402" in output.text
    if not named and payment.currency and is_x402 and not re.search(r"\b(?:ETH|SOL|BTC|sats)\b", output.text):
        named = ["USDC"]
    if len(named) == 1:
        return payment._replace(currency=named[0])
    is_from_call = has_amount_field(context.nodes) and find_asset_field(context.nodes) is None
    if (is_from_call or payment.chain in CHAINS) and payment.currency and payment.amount is not None:
        return payment._replace(amount=None, currency=None, is_amount_ambiguous=True, cap=Money(payment.amount, "USD"))
    return payment


def _find_result_chain(payment: Payment, output: Output, nodes: JsonNodes) -> str | None:
    if chain := find_chain_field(nodes):
        return chain
    text = output.text[:20_000]
    if "reimage" in text or find_scalar(nodes, LIGHTNING_KEYS):
        return "lightning"
    if "/tx/" in text and (link := re.search(r"https://([\w.-]{1,60})/(\w{1,20}/)?tx/\w+(\?cluster=\w+)?", text)):
        return resolve_chain(link[1], link[2] or "", link[3] or "")
    chain_pattern = r" on ([A-Za-z-]{3,20}(?: (?:[Ss]epolia|[Dd]evnet|[Tt]estnet))?)\b"
    if " on " in text and (chain := next(filter(None, map(resolve_chain, re.findall(chain_pattern, text))), None)):
        return chain
    return "solana" if payment.tx_hash and len(payment.tx_hash) > 80 else None


def parse_text_amount(free_text: str) -> ParsedAmount | None:
    """Return None if statements conflict. An amount without currency needs a following payee or "sent"."""
    text_amount = [
        parsed_amount
        for before, parsed_amount, after in find_text_amounts(free_text)
        if (parsed_amount.currency or after.lstrip().startswith(("to ", "sent", "scheduled", "has been ")))
        and (re.search(_PAYMENT_PREFIX, before) or re.match(_PAYMENT_SUFFIX, after))
    ]
    text_amount = [parsed_amount for parsed_amount in text_amount if parsed_amount.currency] or text_amount
    return text_amount[0] if len({parsed_amount.value for parsed_amount in text_amount}) == 1 else None


def has_paid_amount_text(free_text: str) -> bool:
    """Return whether an amount follows a payment verb, even an unparsable one: "Paid 2 x $4"."""
    for match in re.finditer(_PAID_AMOUNT_PATTERN, truncate_middle(free_text)):
        is_money = match["sign"] or is_currency(match["unit"] or "") or match["unit"] == "cents"
        if is_money and not re.match(_FEE_SUFFIX, match["rest"].lower()) and re.search("[1-9]", match["figure"]):
            return True
    return False


def find_text_amounts(free_text: str) -> Iterator[tuple[str, ParsedAmount, str]]:
    """Yield each amount that is not a fee or balance, with the lower-case text before and after it."""
    free_text = truncate_middle(free_text)
    for match in re.finditer(_AMOUNT_PATTERN, free_text) if free_text else ():
        code, number, space, word = match[1] or "", match[2].strip(), match[3], (match[4] or "").rstrip(".")
        is_unit = is_currency(word) or word.lower() in UNITS or word == "€" or (word.isupper() and 2 < len(word) < 7)
        parsed_amount = parse_amount_literal(
            f"{number} {word}" if is_unit else f"{code} {number}" if is_currency(code) else number
        )
        start, end = match.start(1 if is_currency(code) else 2), match.end(4 if is_unit else 2)
        before = free_text[max(start - 100, 0) : start].rpartition("\n")[2].lower() + " " * (match[2][0] == " ")
        after = free_text[end : end + 80].partition("\n")[0].lower()
        is_unrelated = contains_any(before[-24:].rpartition(". ")[2], _UNRELATED_AMOUNT_LABELS) or re.match(
            _FEE_SUFFIX, after
        )
        if parsed_amount and (is_unit or space or not word) and not is_unrelated and word.lower() not in SCALE_WORDS:
            yield before, parsed_amount, after
