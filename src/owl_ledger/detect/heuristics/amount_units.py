"""Convert an amount field to major units. A bare integer is ambiguous: `2500` may be dollars or cents."""

from decimal import Decimal
from typing import Final, NamedTuple

from owl_ledger.detect.heuristics.payment_fields import (
    PERSON_KEYS,
    RANK_PRICE,
    RANK_VALUE,
    TOKEN_WORDS,
    AmountField,
    find_amount_field,
    find_asset_field,
    find_cap_fields,
    has_amount_field,
    is_address,
    is_person,
)
from owl_ledger.detect.parsing.amounts import UNITS, convert_to_major_units
from owl_ledger.detect.parsing.fields import JsonNodes, find_scalar
from owl_ledger.detect.parsing.identifiers import make_word_set
from owl_ledger.detect.registry.assets import (
    AMBIGUOUS_SYMBOLS,
    SYMBOLS,
    USD_STABLECOINS,
    Asset,
    get_native_symbol,
    is_currency,
    resolve_asset,
)
from owl_ledger.detect.registry.chains import CHAINS
from owl_ledger.detect.rules.loader import ProviderUnits, find_provider_units
from owl_ledger.model.money import FIAT_DECIMALS, Money
from owl_ledger.model.payment import Payment

_OBJECT_ID_PREFIXES: Final = ("pi_", "ch_", "re_", "tr_", "po_", "py_", "in_", "sub_")
_PROVIDER_OBJECT_FIELDS: Final = make_word_set("livemode object entity psp_reference amount_money transfer_code")
_MINOR_UNIT_FIELDS: Final = make_word_set(
    """payment_intent payment_method_id amount_money psp_reference merchant_account livemode object entity totals
    external_account_id originating_account_id statement_descriptor amount_refunded amount_received"""
)
_API_FIELDS: Final = make_word_set("created created_at date_created create_time updated_at inserted_at")
# Providers use different exponents for these currencies.
_AMBIGUOUS_EXPONENT_CURRENCIES: Final = make_word_set("ISK UGX CLP IDR CVE MGA COP HUF TWD")
# Payment rails that have one currency.
_RAIL_CURRENCIES: Final = {
    "ach": "USD", "fedwire": "USD", "fednow": "USD", "zelle": "USD", "venmo": "USD", "alipay": "CNY", "paypay": "JPY",
    "sepa": "EUR", "bacs": "GBP", "pix": "BRL",
    "upi": "INR", "imps": "INR", "neft": "INR", "spei": "MXN", "interac": "CAD", "mpesa": "KES",
}  # fmt: skip
# The integer from which an amount is ambiguous, and the integer from which it can only be in atomic units.
_AMBIGUITY_THRESHOLDS: Final = {"ETH": 100, "native": 100, "SOL": 1000, "ALGO": 1000}
_ATOMIC_UNIT_THRESHOLDS: Final = {
    **{chain.coin: 10**12 for chain in CHAINS.values() if chain.decimals >= 18 and chain.coin != "USD"},
    "WETH": 10**12, "native": 10**12, "DAI": 10**15, "BTC": 1000,
    "SOL": 10**7, "APT": 10**7, "SUI": 10**7, "TON": 10**7,
}  # fmt: skip
# Excludes the fiat codes that are also words: `send bob 5`, `send all`.
_OPERAND_SYMBOLS: Final = SYMBOLS - AMBIGUOUS_SYMBOLS.intersection(FIAT_DECIMALS)
_MIN_CHARGE: Final = 50  # In minor units.
_LIGHTNING_WORDS: Final = make_word_set("l402 lightning ln nwc cashu")
_TOKEN_KEYS: Final = ("token_address", "contract_address", "mint", "token_mint", "input_mint")


class AmountContext(NamedTuple):
    """The context in which an amount field is interpreted."""

    name: tuple[str, ...]  # Tokens of the action name.
    origin: tuple[str, ...]  # Tokens of the server, program or host.
    nodes: JsonNodes
    uses_major_units: bool = False  # A rule declares that this tool's `amount` is in major units.
    is_origin_host: bool = False  # `origin` is a request's host, and not a name that the user chose.
    is_card_limit: bool = False  # Card issuers are divided between minor and major units.
    is_provider_tool: bool = False  # An MCP tool, an installed program or an SDK function.
    is_command: bool = False  # Every argument is a string.

    @property
    def has_minor_unit_evidence(self) -> bool:
        """Whether the provider's host, or its name together with its object format, shows minor units."""
        if self.is_origin_host and self.minor_unit_provider in self.origin[-2:-1]:
            return True
        return self.minor_unit_provider is not None and any(
            not _PROVIDER_OBJECT_FIELDS.isdisjoint(node) or str(node.get("id")).startswith(_OBJECT_ID_PREFIXES)
            for _, node in self.nodes[:12]
        )

    @property
    def minor_unit_provider(self) -> str | None:
        return self.provider.name if self.provider and self.provider.unit == "minor" else None

    @property
    def provider(self) -> ProviderUnits | None:
        """A provider's name only makes an integer ambiguous. Its host determines the unit."""
        return find_provider_units((*self.origin, *self.name[:1]))

    @property
    def can_use_minor_units(self) -> bool:
        is_api = self.minor_unit_provider is not None or "api" in self.origin or self.is_origin_host
        return (
            is_api
            or has_api_fields(self.nodes)
            or any(
                not _MINOR_UNIT_FIELDS.isdisjoint(node) or str(node.get("currency")).swapcase() in FIAT_DECIMALS
                for _, node in self.nodes[:12]
            )
        )


def has_api_fields(nodes: JsonNodes) -> bool:
    """Return whether an object is an API's own resource, whose integers may be in minor units."""
    return any(not _API_FIELDS.isdisjoint(item[1]) and has_amount_field([item]) for item in nodes[:12])


def has_api_arguments(nodes: JsonNodes) -> bool:
    """A tool that passes an API's fields through has its ids or many arguments, unlike one written for a model."""
    texts = (value for _, node in nodes[:5] for value in node.values() if isinstance(value, str) and " " not in value)
    return any(len(node) > 5 for _, node in nodes[:1]) or not all(map(is_person, texts))


def resolve_amount(base: Payment, amount_field: AmountField | None, context: AmountContext) -> Payment:
    """Return `base` with the amount, currency and chain of `amount_field` and its sibling fields."""
    own_nodes = [((), amount_field.parent_object)] if amount_field else []
    named_asset = find_asset_field([*own_nodes, *context.nodes], base.chain)
    asset = named_asset or _infer_asset(base, amount_field, context)
    symbol = (amount_field.amount.currency if amount_field else None) or asset.symbol
    amount = None
    if amount_field is not None:
        threshold = get_ambiguity_threshold(
            base._replace(currency=symbol), context, is_text=amount_field.is_text and not context.is_command
        )
        amount = _convert_amount(amount_field, asset, threshold)
        if amount is None and amount_field.unit is None:
            amount = _convert_certain_minor_units(amount_field, asset, base.chain, context)
    if symbol == "USD" and asset.symbol in USD_STABLECOINS:
        symbol = asset.symbol
    elif symbol == "native" and named_asset and named_asset.symbol != "native":
        # Tools use "wei" for the atomic unit of any token.
        amount, symbol = (amount if named_asset.decimals == 18 else None), named_asset.symbol
    elif symbol == "native":
        symbol = get_native_symbol(base.chain)
    elif (
        amount_field
        and named_asset
        and named_asset.symbol != "native"
        and _is_key_currency_overridden(amount_field, context)
    ):
        symbol = named_asset.symbol
    chain = base.chain or asset.chain or ("solana" if symbol == "SOL" else None)
    return base._replace(amount=amount, currency=symbol, chain=chain)


def _is_key_currency_overridden(amount_field: AmountField, context: AmountContext) -> bool:
    """Return whether a key such as `amount_eth` is reused for token transfers. A fiat key is a valuation."""
    is_coin = amount_field.is_currency_from_key and amount_field.amount.currency not in (
        *FIAT_DECIMALS,
        *USD_STABLECOINS,
    )
    return is_coin and not {"send", "transfer", "pay"}.isdisjoint(context.name)


def apply_amount_cap(
    payment: Payment, amount_field: AmountField | None, context: AmountContext, *, is_metered: bool
) -> Payment:
    """Set `cap` to the call's own maximum, or to an ambiguous amount interpreted in major units."""
    caps = find_cap_fields(context.nodes)
    is_ambiguous = payment.amount is None and (amount_field is not None or has_amount_field(context.nodes))
    limit = amount_field if is_ambiguous and amount_field else find_amount_field([((), caps)], RANK_PRICE)
    cap = resolve_amount(payment, limit, context) if limit else Payment()
    if limit and not cap.currency and is_metered and _LIGHTNING_WORDS.isdisjoint((*context.name, *context.origin)):
        # Pay-per-request clients default to USDC.
        cap = resolve_amount(payment._replace(currency="USDC"), limit, context)
    max_amount = limit.amount.value if limit and cap.amount is None and limit.unit is None else cap.amount
    money = Money(max_amount, cap.currency) if max_amount and cap.currency else None
    is_unpriced = bool(caps) and payment.amount is None and money is None and max_amount != 0
    return payment._replace(is_amount_ambiguous=is_ambiguous or is_unpriced, cap=money)


def _convert_amount(amount_field: AmountField, asset: Asset, threshold: Decimal | None) -> Decimal | None:
    parsed_amount = amount_field.amount
    if parsed_amount.currency is not None:
        return parsed_amount.value
    if amount_field.unit is not None:
        return convert_to_major_units(parsed_amount.value, _get_decimals(amount_field, asset))
    return (
        None
        if parsed_amount.is_integer and threshold is not None and parsed_amount.value >= threshold
        else parsed_amount.value
    )


def _get_decimals(amount_field: AmountField, asset: Asset) -> int | None:
    if amount_field.unit in ("cent", "cents"):
        return 2 if FIAT_DECIMALS.get(asset.symbol or "", 2) == 2 else asset.decimals
    if amount_field.unit in ("micro", "nano"):
        return 6 if amount_field.unit == "micro" else 9
    explicit_decimals = find_scalar([((), amount_field.parent_object)], ("decimals", "token_decimals")) or ""
    return (
        int(explicit_decimals)
        if explicit_decimals.isascii() and explicit_decimals.isdigit() and len(explicit_decimals) < 3
        else asset.decimals
    )


def get_ambiguity_threshold(payment: Payment, context: AmountContext, *, is_text: bool = True) -> Decimal | None:
    """Return the smallest bare integer that may be in minor units, or None if the unit is certain."""
    symbol, payee = payment.currency, payment.payee or ""
    if symbol not in FIAT_DECIMALS and (symbol or payment.chain or is_address(payee)):
        if symbol == "BTC" or (not symbol and payee.startswith(("bc1", "tb1"))):
            return Decimal(1 if payment.chain == "lightning" else 2)
        if symbol in ("APT", "SUI") or any("pay_to" in node or "scheme" in node for _, node in context.nodes[:12]):
            return Decimal(100)  # Tools for these chains, and x402 offers, use atomic units.
        by_address = find_scalar(context.nodes[:12], _TOKEN_KEYS)
        if context.uses_major_units and symbol and not by_address:
            return Decimal(_ATOMIC_UNIT_THRESHOLDS[symbol]) if symbol in _ATOMIC_UNIT_THRESHOLDS else None
        if (context.is_origin_host or context.is_provider_tool) and symbol in USD_STABLECOINS:
            return Decimal(1000)
        return Decimal(
            10_000 if by_address and symbol in USD_STABLECOINS else _AMBIGUITY_THRESHOLDS.get(symbol or "", 100_000)
        )
    if FIAT_DECIMALS.get(symbol or "") == 0 and symbol not in _AMBIGUOUS_EXPONENT_CURRENCIES:
        return None
    if context.provider and context.provider.unit == "major":
        return None
    has_person_payee = is_person(find_scalar(context.nodes[:1], PERSON_KEYS))
    if context.minor_unit_provider or context.is_card_limit:
        return Decimal(1)
    if context.can_use_minor_units:
        return Decimal(1000 if has_person_payee and not context.is_origin_host else _MIN_CHARGE)
    # A provider's tool usually passes its API's unit through.
    return (
        None
        if symbol is None or has_person_payee
        else Decimal(
            _MIN_CHARGE if context.is_provider_tool and not is_text and has_api_arguments(context.nodes) else 1000
        )
    )


def _convert_certain_minor_units(
    amount_field: AmountField, asset: Asset, chain: str | None, context: AmountContext
) -> Decimal | None:
    """Convert an integer that is certainly in minor units; otherwise return None."""
    symbol, units = asset.symbol or "", amount_field.amount.value
    currency = amount_field.parent_object.get("currency")
    if isinstance(currency, dict) and currency.get("decimals") == asset.decimals:
        is_certain = True
    elif symbol in FIAT_DECIMALS:
        # Below the provider's minimum charge, the integer may be in major units.
        is_certain = (
            context.has_minor_unit_evidence and symbol not in _AMBIGUOUS_EXPONENT_CURRENCIES and units >= _MIN_CHARGE
        )
    elif asset.decimals and units >= 10 ** (asset.decimals - 2) and _has_decimals_field(context.nodes, asset.decimals):
        is_certain = True
    else:
        is_certain = (
            symbol in _ATOMIC_UNIT_THRESHOLDS and units >= _ATOMIC_UNIT_THRESHOLDS[symbol] and chain != "lightning"
        )
    return convert_to_major_units(units, asset.decimals) if is_certain and (symbol != "BTC" or chain) else None


def _has_decimals_field(nodes: JsonNodes, decimals: int) -> bool:
    """A result that states the token's decimals beside an integer counts in atomic units."""
    return any(
        key.endswith("decimals") and value == decimals
        for path, node in nodes[:12]
        if path
        for key, value in node.items()
    )


def _infer_asset(base: Payment, amount_field: AmountField | None, context: AmountContext) -> Asset:
    """Infer the asset from the name or the rail: `send_usdc`, `solana_transfer`, an ACH transfer."""
    if base.currency:
        return resolve_asset(base.currency, base.chain)
    words = (*context.origin, *context.name)
    coins = [word for word in context.name if (is_currency(word) or word in UNITS) and word not in CHAINS]
    if context.name[:2] == ("eth", "send"):  # A JSON-RPC method, on any EVM chain.
        coins = []
    if context.name[-2:-1] in (("send",), ("transfer",)) and context.name[-1].upper() in _OPERAND_SYMBOLS:
        return resolve_asset(context.name[-1], base.chain)
    if coins and (coins[-1] in ("usdc", "usdt") or TOKEN_WORDS.isdisjoint(words)):
        return resolve_asset(UNITS[coins[-1]][0] if coins[-1] in UNITS else coins[-1], base.chain)
    family = (base.chain or "").partition("-")[0]
    is_value = amount_field is not None and amount_field.rank == RANK_VALUE and (base.payee or "").startswith("0x")
    is_native_transfer = (
        family in words and family in CHAINS and CHAINS[family].id is None and TOKEN_WORDS.isdisjoint(words)
    )
    has_no_token = family in CHAINS and any(
        node.get(key, "") is None for _, node in context.nodes[:4] for key in _TOKEN_KEYS
    )
    if "native" in words or is_value or is_native_transfer or has_no_token or family in ("bitcoin", "lightning"):
        return resolve_asset("native", family) if family in CHAINS else Asset("native", 18)
    return infer_rail_currency(context)


def infer_rail_currency(context: AmountContext) -> Asset:
    rail = (find_scalar(context.nodes[:3], ("payment_method", "rail", "method", "transfer_mode", "type")) or "").lower()
    words = (*context.origin, *context.name, rail)
    currency = next((_RAIL_CURRENCIES[word] for word in words if word in _RAIL_CURRENCIES), None)
    currency = currency or (context.provider and context.provider.currency)
    return resolve_asset(currency, None) if currency else Asset()
