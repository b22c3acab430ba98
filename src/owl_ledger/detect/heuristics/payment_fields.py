"""Find the amount, asset, chain and payee fields of arguments or results that have no rule."""

from functools import lru_cache
from typing import Final, NamedTuple

from owl_ledger.detect.parsing.amounts import UNITS, ParsedAmount, parse_amount_literal
from owl_ledger.detect.parsing.fields import JsonNodes, find_scalar, format_scalar
from owl_ledger.detect.parsing.identifiers import make_word_set
from owl_ledger.detect.registry.assets import NATIVE_ASSET_IDS, Asset, is_currency, resolve_asset
from owl_ledger.detect.registry.chains import is_testnet, resolve_chain
from owl_ledger.model.json_codec import Json, JsonObject
from owl_ledger.model.money import to_major_units

# Amount keys without their unit suffix, in order of precedence.
_AMOUNT_NAMES: Final = (
    "amount_paid paid_amount total_paid amount_charged charged_amount total_charged "
    "amount_spent price_paid paid charged spent",
    "from_amount amount_from input_amount amount_input sell_amount source_amount src_amount send_amount amount_send "
    "pay_amount amount_pay payment_amount transfer_amount refund_amount refunded_amount withdraw_amount exact_amount "
    "instructed_amount amount_to_capture capture_amount",
    "with_tax total_with_tax total_incl_vat total_incl_tax total_including_tax total_inc_tax gross_total",
    "grand_total total_amount amount_total total_price order_total total total_money",
    "amount amt sum amount_money token_amount amount_token transaction_amount donation_amount notional",
    "amount_sent sent_amount sent amount_transferred transferred_amount amounts",  # May include the fee.
    "",  # Only a unit: `lamports`, `sats`.
    "value",
    "total_cost cost price expected_price purchase_price total_charge",
)
_RANKS: Final = {name: rank for rank, names in enumerate(_AMOUNT_NAMES) for name in names.split() or [""]}
# Values for `max_rank`.
RANK_SPENT: Final = _RANKS["amount_paid"]
RANK_SOURCE: Final = _RANKS["from_amount"]
RANK_AMOUNT: Final = _RANKS[""]
RANK_VALUE: Final = _RANKS["value"]
RANK_PRICE: Final = _RANKS["price"]

_MINOR_UNIT_WORDS: Final = make_word_set("cents cent minor atomic raw base smallest atoms micro nano yocto planck")
_MAJOR_UNIT_WORDS: Final = make_word_set("ui formatted decimal human readable display major")
_OTHER_DOLLARS: Final = make_word_set("AUD CAD NZD SGD HKD TWD MXN ARS CLP COP")  # These also use "$".
TOKEN_WORDS: Final = make_word_set("token tokens erc20 erc spl jetton asset ft mint")
_IGNORED_WORDS: Final = make_word_set("in unit units str string")
_CAP_WORDS: Final = make_word_set("max maximum budget cap limit ceiling")
_CAP_QUALIFIERS: Final = make_word_set("spend spending payment pay per request call allowed")
_OPTION_CONTAINERS: Final = make_word_set("options opts config settings payment payment_options x402")
TARGET_CURRENCY_KEYS: Final = (
    "to_currency", "target_currency", "destination_currency", "receive_currency", "recipient_currency",
    "payout_currency",
)  # fmt: skip
SWAP_KEYS: Final = (
    "from_token", "token_in", "input_token", "input_mint", "sell_token", "from_asset", "from_currency", "from_symbol",
    "from_token_address", "token_in_address", "from_mint", "from_coin", "src_token", "source_token", "source_asset",
    "token_from", "sell_asset", "sell_token_mint", "in_token", "origin_asset",
)  # fmt: skip
_CURRENCY_KEYS: Final = (
    *SWAP_KEYS, "source_currency", "currency", "currency_code", "iso_currency_code", "currency_iso_code",
    "currency_id", "amount_currency", "refund_currency", "transfer_currency", "payment_currency", "order_currency",
    "token_symbol", "token_address",
    "mint", "mint_address", "token_mint", "token", "asset", "asset_code", "asset_id", "asset_symbol", "symbol", "coin",
    "ccy", "denom", "contract_address", "token_contract", "token_id", "coin_type", "token_name", "unit",
)  # fmt: skip
_SOURCE_CHAIN_KEYS: Final = (
    "from_chain", "source_chain", "src_chain", "from_chain_id", "source_chain_id", "origin_chain_id",
)  # fmt: skip
_CHAIN_KEYS: Final = (
    "chain_id", "caip2", "chain", "blockchain", "chain_name", "network", "network_id", "cluster", "rpc_url", "rpc",
    "node",
)  # fmt: skip
_NOT_CHAINS: Final = make_word_set(
    "mainnet testnet devnet evm visa mastercard amex default ach wire swift sepa rtp card"
)
# Payee keys of human-facing tools, which use major units.
PERSON_KEYS: Final = (
    "to", "recipient", "payee", "receiver", "beneficiary", "vendor", "merchant", "recipient_email", "to_email", "iban",
    "recipient_iban", "to_iban", "recipient_name", "payee_name", "to_user", "to_account", "recipient_account", "seller",
    "supplier", "contractor", "employee", "biller", "merchant_name", "biller_name", "vendor_name",
)  # fmt: skip
LIGHTNING_KEYS: Final = ("lightning_address", "ln_address", "lnaddress", "lnurl")
_PAYEE_KEYS: Final = (
    "to_address", "recipient_address", "destination_address", "receiver_address", "target_address", "pay_to", "to_addr",
    "dst_addr", "to_wallet", "to_wallet_address", "recipient_wallet", *LIGHTNING_KEYS, *PERSON_KEYS, "destination",
    "dest", "recipient_id", "payee_id", "receiver_id", "beneficiary_id", "counterparty_id", "counterparty", "vendor_id",
    "merchant_id", "to_account_id", "receiver_account_id", "destination_account", "destination_account_id",
    "destination_id", "external_account_id", "receiving_account_id", "to_pubkey", "account_number", "address",
    "phone_number", "phone", "msisdn",
)  # fmt: skip
BOOKKEEPING_KEYS: Final = make_word_set("budget_id category_id category cleared ledger_id journal_id")
_CURRENCY_ORDER: Final = {key: index for index, key in enumerate(_CURRENCY_KEYS)}
_PAYEE_ORDER: Final = {key: index for index, key in enumerate(_PAYEE_KEYS)}


class AmountField(NamedTuple):
    """An amount field whose unit is not yet resolved."""

    amount: ParsedAmount
    rank: int
    unit: str | None  # The token of its key that indicates minor units.
    parent_object: JsonObject  # May contain the currency and decimals.
    is_currency_from_key: bool = False  # Only the key gives the currency: `amount_eth`.
    is_text: bool = False  # It is a bare JSON string, which APIs seldom use for minor units.


@lru_cache(maxsize=4096)
def _parse_amount_key(key: str) -> tuple[int, str | None] | None:
    """Return the rank and unit of an amount key such as `amount_in_cents`, or None for another key."""
    unit, rest = None, []
    for word in key.replace("to_send", "send").replace("to_pay", "pay").split("_"):
        if word in UNITS or word in _MINOR_UNIT_WORDS or word in _MAJOR_UNIT_WORDS or is_currency(word):
            unit = unit if unit in _MINOR_UNIT_WORDS else word
        elif word not in _IGNORED_WORDS:
            rest.append(word)
    rank = _RANKS.get("_".join(rest))
    is_format_suffix = (
        unit is None
        or unit in _MAJOR_UNIT_WORDS
        or (unit in _MINOR_UNIT_WORDS and "unit" not in key and unit != "cents")
    )
    return None if rank is None or (not rest and is_format_suffix) else (rank, unit)


def find_amount_field(nodes: JsonNodes, max_rank: int) -> AmountField | None:
    """Return the field with the lowest rank. Ties prefer an explicit unit, except a fiat valuation."""
    best, has_conflict = None, False
    for path, node in nodes:
        for key, value in node.items():
            named = _parse_amount_key(key) if len(key) < 60 else None
            if (
                named
                and named[0] <= max_rank
                and (amount_field := _parse_amount_field(value, *named, _pair_currency(node, key)))
            ):
                order = (amount_field.rank, named[1] in ("usd", "eur"), amount_field.amount.is_integer)
                if best is None or order < best[0]:
                    best, has_conflict = (order, amount_field, path), False
                elif path and (order, path) == (best[0], best[2]) and amount_field.amount != best[1].amount:
                    has_conflict = True  # Items of one list, such as alternative offers.
    return best[1] if best and not has_conflict else None


def _pair_currency(node: JsonObject, key: str) -> JsonObject:
    """`transfer_amount` is in `transfer_currency`, whatever other currencies `node` names."""
    currency = node.get(key.replace("amount", "currency")) if "amount" in key and key != "amount" else None
    if not isinstance(currency, str):
        return node
    return {name: value for name, value in node.items() if "currency" not in name} | {"currency": currency}


def has_amount_field(nodes: JsonNodes, max_rank: int = RANK_AMOUNT) -> bool:
    """Return whether an amount field exists, even an unparsable one: `"amount": "all"`."""
    keys = (key for _, node in nodes[:20] for key, value in node.items() if value and len(key) < 60)
    return any(named[0] <= max_rank for named in map(_parse_amount_key, keys) if named)


def _parse_amount_field(value: Json, rank: int, unit: str | None, node: JsonObject) -> AmountField | None:
    if isinstance(value, dict):
        inner = find_amount_field([((), value)], RANK_VALUE)
        return inner and inner._replace(
            is_text=False, rank=min(rank, RANK_AMOUNT), parent_object=value if find_asset_field([((), value)]) else node
        )
    parsed_amount = parse_amount_literal(value[0] if isinstance(value, list) and len(value) == 1 else value)
    if (
        parsed_amount is None
        or node.get("is_percentage") is True
        or node.get("amount_type") in ("percent", "percentage")
    ):
        return None
    if parsed_amount.currency is not None:
        code = str(node.get("currency")).upper()
        is_local = code in _OTHER_DOLLARS and str(value)[0] == "$" and "USD" not in str(value)
        return AmountField(parsed_amount._replace(currency=code) if is_local else parsed_amount, rank, None, node)
    is_quantity = isinstance(value, str) and value[:2] == "0x"  # The JSON-RPC quantity encoding.
    if is_quantity and unit is None and rank != RANK_VALUE:
        return None
    if unit is None:
        units = (str(node[key]).lower() for key in ("unit", "amount_unit", "currency", "denom") if key in node)
        unit = next(
            (word for word in units if word in UNITS or word in _MINOR_UNIT_WORDS), "raw" if is_quantity else None
        )
    if unit is None and parsed_amount.is_integer and parsed_amount.value >= 100 and _uses_atomic_units(node):
        unit = "raw"
    if unit in UNITS:
        coin, power = UNITS[unit]
        return AmountField(ParsedAmount(to_major_units(parsed_amount.value, power), coin), rank, None, node)
    if unit is not None and unit not in _MINOR_UNIT_WORDS:
        parsed_amount = ParsedAmount(
            parsed_amount.value, None if unit in _MAJOR_UNIT_WORDS else resolve_asset(unit, None).symbol
        )
    return AmountField(
        parsed_amount,
        rank,
        unit if unit in _MINOR_UNIT_WORDS else None,
        node,
        parsed_amount.currency is not None,
        isinstance(value, str),
    )


def _uses_atomic_units(node: JsonObject) -> bool:
    """Return whether `node` is a Cosmos coin or an x402 offer."""
    if "denom" in node:
        return not is_currency(str(node["denom"]))
    return is_address(str(node.get("asset"))) and not node.keys().isdisjoint(("network", "pay_to", "scheme"))


def _sort_known_keys(node: JsonObject, order: dict[str, int]) -> list[str]:
    return sorted(order.keys() & node.keys(), key=order.__getitem__)


def find_asset_field(nodes: JsonNodes, chain: str | None = None) -> Asset | None:
    """Return None if no field names an asset, and an empty Asset for an unknown token."""
    unknown = None
    for _, node in nodes:
        for key in _sort_known_keys(node, _CURRENCY_ORDER):
            name = node[key]
            if isinstance(name, dict):
                name = find_scalar([((), name)], ("symbol", "code", "address"))
            if not isinstance(name, str) or not name or name.lower() in UNITS:
                continue
            name = _strip_chain(name)
            asset = resolve_asset(name, chain)
            is_opaque = key in ("unit", "token_id", "token_name") or (
                key == "token" and not name.isalpha() and not name.isupper() and len(name) <= 20
            )
            if asset.symbol and (not is_opaque or is_currency(name)):
                return asset
            if name.lower() in NATIVE_ASSET_IDS:
                return Asset("native", 18)
            if key != "unit" and (key != "token" or is_address(name)):  # Otherwise it is an access token.
                unknown = Asset()
            if key in SWAP_KEYS:
                return unknown
    return _find_custom_token_field(nodes, chain) or unknown


def _strip_chain(asset_id: str) -> str:
    """Return the stablecoin of a custodian's asset id, such as `ETH_USDT` or `base-usdc`."""
    return next(
        (part for part in asset_id[:30].upper().replace("-", "_").split("_") if part in ("USDC", "USDT")), asset_id
    )


def has_token_address(nodes: JsonNodes) -> bool:
    values = (node[key] for _, node in nodes[:5] for key in node if key in _CURRENCY_ORDER or _is_token_key(key))
    return any(isinstance(value, str) and is_address(value) and len(value) <= 44 for value in values)


def _find_custom_token_field(nodes: JsonNodes, chain: str | None) -> Asset | None:
    """Accept only an address or a known symbol under a key such as `token_mint_address`."""
    for _, node in nodes[:3]:
        for key in filter(_is_token_key, node):
            name = node[key]
            if isinstance(name, str) and (is_address(name) or is_currency(name)):
                return resolve_asset(name, chain)
    return None


@lru_cache(maxsize=4096)
def _is_token_key(key: str) -> bool:
    words = set(key.split("_")) - {"address", "contract", "type", "symbol", "ticker"}
    return bool(words) and words <= TOKEN_WORDS


def find_chain_field(nodes: JsonNodes, *extra_hints: str) -> str | None:
    """`extra_hints` are tokens from outside the fields, such as the tool name."""
    nodes = nodes[:20]
    source = find_scalar(nodes, _SOURCE_CHAIN_KEYS)
    hints = [text for _, node in nodes for key in _CHAIN_KEYS if key in node and (text := format_scalar(node[key]))]
    hints = [source] if source else hints
    chain = resolve_chain(*hints, *extra_hints) if hints or extra_hints else None
    if chain is None and hints and len(name := hints[0].lower().removesuffix("-mainnet")) < 25:
        return name if name.replace("-", "").isalpha() and name.isascii() and name not in _NOT_CHAINS else None
    return chain


def has_explicit_testnet(nodes: JsonNodes) -> bool:
    """Return whether a field names a specific test chain and no field names another chain.

    A modifier such as `testnet: true` or `cluster: devnet` is not enough, because the tool may ignore it.
    """
    keys = (*_SOURCE_CHAIN_KEYS, *_CHAIN_KEYS)
    hints = [text for _, node in nodes[:20] for key in keys if key in node and (text := format_scalar(node[key]))]
    chains = [chain for hint in hints if (chain := resolve_chain(hint)) or "mainnet" in hint.lower()]
    return bool(chains) and all(map(is_testnet, chains))


def find_payee(nodes: JsonNodes) -> str | None:
    for _, node in nodes:
        for key in _sort_known_keys(node, _PAYEE_ORDER):
            value = node[key]
            if isinstance(value, dict):
                value = find_scalar([((), value)], ("address", "iban", "id", "email", "account_number", "name"))
            text = None if isinstance(value, bool) else format_scalar(value)
            if text and (key != "address" or " " not in text):
                return text
    return None


def find_cap_fields(nodes: JsonNodes) -> JsonObject:
    """Return cap fields (`max_price`, `spend_limit_usd`, `budget`), renamed to amount keys."""
    caps = {}
    for path, node in nodes[:20]:
        for key, value in node.items() if not path or path[-1] in _OPTION_CONTAINERS else ():
            words = key[:60].split("_")
            is_count = key == "limit" and type(value) is int
            if value is not None and not is_count and not _CAP_WORDS.isdisjoint(words):
                name = (
                    "_".join(word for word in words if word not in _CAP_WORDS and word not in _CAP_QUALIFIERS)
                    or "amount"
                )
                if _parse_amount_key(name) or _parse_amount_key(name := f"amount_{name}"):
                    caps[name] = value
    return caps


def is_cross_currency(amount_field: AmountField) -> bool:
    """Return whether the payee receives another currency and the amount's key does not identify its own."""
    if amount_field.rank <= RANK_SOURCE or amount_field.amount.currency:
        return False
    keys = (*TARGET_CURRENCY_KEYS, "currency", "source_currency", "from_currency")
    named = {key: text.upper() for key in keys if (text := format_scalar(amount_field.parent_object.get(key)))}
    return len(set(named.values())) > 1 or (len(named) == 1 and not named.keys().isdisjoint(TARGET_CURRENCY_KEYS))


def is_person(payee: str | None) -> bool:
    """Return False for a provider's id, such as `recp_1a2b3c` or a UUID."""
    is_id = payee is not None and len(payee) > 10 and "@" not in payee and ("_" in payee or payee.count("-") == 4)
    return payee is not None and not (is_id and any(map(str.isdigit, payee)))


def is_address(text: str) -> bool:
    """Return whether `text` is a blockchain address rather than an IBAN or a provider id."""
    if text.startswith("0x"):
        return len(text) in (42, 66)
    is_iban = text[:2].isupper() and text[2:4].isdigit() and text.isupper() and len(text) <= 34
    is_key = 25 <= len(text) <= 110 and text.isascii() and text.isalnum() and not is_iban
    return is_key or text.endswith((".eth", ".sol", ".near", ".testnet"))
