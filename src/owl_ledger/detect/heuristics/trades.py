"""Orders at an exchange, a broker or a prediction market: a side, a size and an instrument."""

from typing import Final

from owl_ledger.detect.parsing.amounts import parse_amount_literal
from owl_ledger.detect.parsing.fields import JsonNodes, find_scalar, walk_objects
from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set, split_alphanumeric
from owl_ledger.detect.registry.assets import is_currency, resolve_asset
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.money import EXACT, FIAT_DECIMALS, Money
from owl_ledger.model.payment import Payment

_SIDE_KEYS: Final = (
    "side", "action", "direction", "transaction_type", "type", "order_side", "instruction", "buy_sell", "order_action",
    "trd_side", "trade_side", "trade_type",
)  # fmt: skip
# The size of a position or a bet is not an amount of the instrument.
_SIDES: Final = {
    **dict.fromkeys(("buy", "bid", "long"), "buy"),
    **dict.fromkeys(("sell", "ask"), "sell"),
    **dict.fromkeys(("short", "back", "lay"), "unknown"),
}
_ORDER_NOUNS: Final = make_word_set("order orders trade trades bet bets position positions")
_DERIVATIVE_SUBSTRINGS: Final = (
    "leverage",
    "reduce_only",
    "position",
    "margin",
    "contract",
    "future",
    "perp",
    "option",
)
_INSTRUMENT_KEYS: Final = (
    "symbol", "pair", "product_id", "market", "instrument", "inst_id", "ticker", "token_id", "coin", "currency_pair",
    "instrument_name", "instrument_id", "instrument_token", "tradingsymbol", "market_id", "contract_id", "contract",
    "conid", "epic", "security_id", "asset", "isin", "figi", "symbol_id", "product_code", "market_slug",
    "market_ticker", "outcome_id", "selection_id", "stock_code", "trading_symbol", "trading_pair", "pair_id",
    "asset_id",
)  # fmt: skip
_SIZE_KEYS: Final = (
    "quantity", "qty", "size", "shares", "volume", "base_size", "sz", "amount", "count", "units", "order_qty",
    "vol", "lots", "contracts", "stake", "order_quantity", "total_quantity", "base_amount", "base_quantity",
)  # fmt: skip
_NOTIONAL_KEYS: Final = (
    "notional", "quote_order_qty", "quote_size", "quote_amount", "funds", "amount_usd", "usd_amount",
    "amount_in_dollars", "dollar_amount", "cash_amount", "total_cash_amount",
    "amount_quote", "quote_qty", "quote_quantity",
)  # fmt: skip
_FILLED_COST_KEYS: Final = (
    "filled_total", "filled_value", "executed_value", "cummulative_quote_qty", "deal_funds", "cum_exec_value", "cost",
)  # fmt: skip
_PRICE_KEYS: Final = ("limit_price", "price", "px", "limit_px")
_QUOTE_CURRENCIES: Final = ("USDT", "USDC", "FDUSD", "USD", "EUR", "GBP", "BTC", "ETH")


def _find_side(node: JsonObject) -> str | None:
    if isinstance(node.get("is_buy"), bool):
        return "buy" if node["is_buy"] else "sell"
    if "instrument" in node and "units" in node and "side" not in node:
        return "sell" if str(node["units"]).startswith("-") else "buy"
    words = (split_alphanumeric(str(node[key])[:40])[:1] for key in _SIDE_KEYS if key in node)
    side = next((_SIDES[word] for first in words for word in first if word in _SIDES), None)
    return side or next((value.lower() for value in node.values() if value in ("buy", "sell", "BUY", "SELL")), None)


def find_order_nodes(nodes: JsonNodes, name: tuple[str, ...]) -> list[tuple[str, JsonNodes]]:
    """Return the side and the objects of each order. The side may also be a word of `name`."""
    orders = [(side, [*walk_objects([node]), *nodes[:1]]) for _, node in nodes[:100] if (side := _find_side(node))]
    verbs = ("buy", "sell", "long", "short") if name[:1] in (("open",), ("place",)) else ("buy", "sell")
    if not orders and (sides := [_SIDES[word] for word in name[:4] if word in verbs]):
        pairs = [word for word in name[:4] if is_currency(_parse_market_pair(word.upper())[0] or "")]  # `/buy/btcusd`
        orders = [(sides[0], [*nodes, *(((), {"pair": pair}) for pair in pairs)])]
    is_order = not _ORDER_NOUNS.isdisjoint(name) or "place" in name
    if not orders and is_order:  # The side may be a number, an outcome or the size's sign.
        orders = [
            ("unknown", [*walk_objects([node]), *nodes[:1]])
            for _, node in nodes[:100]
            if any(key.endswith(("side", "outcome", "buy_sell", "direction", "symbol", "ticker")) for key in node)
        ]
    return [
        (side, order)
        for side, order in orders
        if (
            find_scalar(order, _INSTRUMENT_KEYS)
            or (side != "unknown" and (is_order or find_scalar(order, _PRICE_KEYS)))
        )
        and find_scalar(order, (*_SIZE_KEYS, *_NOTIONAL_KEYS, *(_PRICE_KEYS if is_order else ())))
    ]


def build_trade_payment(
    base: Payment, side: str, nodes: JsonNodes, name: tuple[str, ...], default_currency: str | None
) -> Payment:
    """The amount is set only if the order states its source amount, because the fill price is unknown."""
    instrument = (find_scalar(nodes, _INSTRUMENT_KEYS) or "").upper()
    base_asset, quote = (
        (instrument, None)
        if is_currency(instrument) and ("spot" in name or _is_spot(nodes))
        else _parse_market_pair(instrument)
    )
    amount = size = parse_amount_literal(find_scalar(nodes, _SIZE_KEYS))
    keys = " ".join(key for _, node in nodes for key in node)
    is_contract_count = (
        size is not None and size.is_integer and size.value >= 100 and base_asset in ("BTC", "XBT", "ETH")
    )
    is_lot_count = base_asset in FIAT_DECIMALS and find_scalar(nodes, ("volume", "lots")) is not None
    is_derivative = (
        is_contract_count
        or is_lot_count
        or contains_any(f"{keys} {base.url} {' '.join(name)}".lower(), _DERIVATIVE_SUBSTRINGS)
    )
    symbol = base_asset if side == "sell" and not is_derivative else None
    if side == "buy":
        is_total_price = size is None and find_scalar(nodes, ("ord_type", "order_type")) == "price"
        amount = parse_amount_literal(
            find_scalar(nodes, (*_NOTIONAL_KEYS, "price") if is_total_price else _NOTIONAL_KEYS)
        )
        in_dollars = "USD" if find_scalar(nodes, ("amount_usd", "usd_amount", "amount_in_dollars")) else None
        symbol = quote or in_dollars or find_scalar(nodes, ("currency",)) or default_currency
    currency = resolve_asset(symbol, None).symbol if symbol else None
    if amount and currency:
        return base._replace(kind="swap", amount=amount.value, currency=currency)
    price = parse_amount_literal(find_scalar(nodes, _PRICE_KEYS)) if side == "buy" and quote else None
    is_limit_order = "market" not in (find_scalar(nodes, ("order_type", "type", "ord_type")) or "").lower()
    cap = (
        Money(EXACT.multiply(size.value, price.value), currency)
        if size and price and currency and is_limit_order
        else None
    )
    return base._replace(
        kind="swap", currency=quote and currency if side == "buy" else None, cap=cap, is_amount_ambiguous=True
    )


def _is_spot(nodes: JsonNodes) -> bool:
    """A bare symbol may also name a perpetual contract."""
    return any(str(value).lower() in ("spot", "crypto") for _, node in nodes for value in node.values())


def apply_filled_cost(payment: Payment, nodes: JsonNodes) -> Payment:
    """Set the amount of a buy order from its result, once the order is completely filled."""
    cost = parse_amount_literal(find_scalar(nodes, _FILLED_COST_KEYS))
    is_filled = (find_scalar(nodes, ("status", "state", "order_status")) or "").lower() in ("filled", "closed", "done")
    is_buy = (find_scalar(nodes, ("side",)) or "").lower() == "buy"
    currency = payment.currency or (
        resolve_asset(find_scalar(nodes, ("currency",)) or "", None).symbol if is_buy else None
    )
    return (
        payment._replace(amount=cost.value, currency=currency)
        if cost and cost.value and is_filled and currency
        else payment
    )


def _parse_market_pair(market: str) -> tuple[str | None, str | None]:
    """Return the base and quote assets of `ETHUSDT`, `BTC/EUR` or the inverted `KRW-BTC`."""
    parts = split_alphanumeric(market)
    if len(parts) == 2 and any(map(is_currency, parts)):
        first, second = parts[0].upper(), parts[1].upper()
        if first in FIAT_DECIMALS and second not in FIAT_DECIMALS and not second.startswith("USD"):
            return second, first
        return (first, second) if is_currency(second) else (None, None)
    quote = next((code for code in _QUOTE_CURRENCIES if market.endswith(code) and market != code), None)
    return (market.removesuffix(quote), quote) if quote and len(parts) == 1 else (None, None)
