"""The hash of a redacted call, equal for its retries. Fingerprints are stored, so this output must not change."""

from _json import encode_basestring_ascii
from decimal import Decimal
from hashlib import sha256
from typing import Final

from owl_ledger.detect.parsing.identifiers import contains_any, make_word_set, to_snake_case
from owl_ledger.detect.shell import get_command_line
from owl_ledger.detect.shell.command import is_read_only
from owl_ledger.model.call import Call
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, create_encoder, decode_call_json
from owl_ledger.model.money import format_decimal, to_decimal
from owl_ledger.model.redact.sensitive_keys import REDACTED

# Keys that change on a retry without changing the payment, in snake case.
_VOLATILE_KEYS: Final = make_word_set(
    """nonce checkout_nonce payment_nonce valid_after valid_before correlation_id trace_id progress_token
    pay_pal_request_id paypal_request_id sender_batch_id
    x_payment payment_signature v402_payment v402_intent timeout timeout_ms timeout_seconds retries max_retries
    max_amount max_price max_cost max_spend max_fee max_payment max_usd max_sats max_amount_usd max_price_usd max_value
    fee_limit fee_rate gas_price gas_limit priority_gas_price priority_fee max_fee_per_gas max_priority_fee_per_gas
    slippage slippage_bps"""
)
# Volatile only beside an amount. Without one, such an id may be the only identifier of the payment.
_VOLATILE_KEYS_WITH_AMOUNT: Final = _VOLATILE_KEYS | make_word_set(
    "request_id client_request_id client_order_id client_token customer_transaction_id intent_id timestamp deadline gas"
)
_VOLATILE_HEADERS: Final = _VOLATILE_KEYS_WITH_AMOUNT | make_word_set(
    "authorization x_request_id accept content_type user_agent"
)
_LOCATION_KEYS: Final = ("workdir", "cwd", "dir_path", "directory", "env")
_AMOUNT_SUBSTRINGS: Final = ("amount", "value", "price", "total", "quantity", "amt", "sum", "cost")
_ENCODER: Final = create_encoder(encode_basestring_ascii, sort_keys=True)
_MAX_EMBEDDED_JSON_DEPTH: Final = 20  # Limits for decoding JSON inside a string.
_MAX_EMBEDDED_JSON_LENGTH: Final = 65536
_MAX_FILTERS: Final = 5
_MIN_SECRET_LENGTH: Final = 16


def fingerprint_call(tool: str, args: Json, *, is_shell: bool, terms: str = "") -> str:
    if is_shell:
        return hash_json([tool, _tokenize_line(get_command_line(Call(tool, args)) or ""), get_location_arguments(args)])
    if isinstance(args, dict) and "_meta" in args:
        args = {key: value for key, value in args.items() if key != "_meta"}
    return hash_json([tool, canonicalize_json(args), terms])


def _tokenize_line(line: str) -> list[str]:
    """Split `line` without a parser, dropping `./`, idempotency keys and trailing output filters."""
    for _ in range(_MAX_FILTERS):
        head, pipe, tail = line.rpartition("|")
        if not pipe or head.endswith("|") or tail.count("'") % 2 or tail.count('"') % 2 or not is_read_only(tail):
            break
        line = head
    words = [word.removeprefix("./") for word in line.strip().split(" ") if word and word != "2>&1"]
    if "--idem" not in line:
        return words
    values = {index + 1 for index, word in enumerate(words) if word.startswith("--idem") and "=" not in word}
    return [word for index, word in enumerate(words) if index not in values and not word.startswith("--idem")]


def hash_redacted_identifiers(args: Json, redacted: Json) -> str:
    """Hash a long redacted value that may identify the payment: a `token` without an amount, or the only argument."""
    if not isinstance(args, dict) or args == redacted:
        return ""
    secrets = {key: value for key, value in args.items() if isinstance(value, str) and redacted.get(key) == REDACTED}
    if len(secrets) < len(args):
        secrets = {} if "amount" in args else {key: value for key, value in secrets.items() if key == "token"}
    secrets = {key: value for key, value in secrets.items() if len(value) >= _MIN_SECRET_LENGTH}
    return hash_json(secrets) if secrets else ""


def get_location_arguments(args: Json) -> list[Json]:
    """Return the working directory and environment arguments of a shell call."""
    return [canonicalize_json(args[key]) for key in _LOCATION_KEYS if args.get(key)] if isinstance(args, dict) else []


def hash_json(value: Json) -> str:
    return sha256("".join(_ENCODER(value, 0)).encode()).hexdigest()


def canonicalize_json(value: Json, key: str = "", depth: int = 0) -> Json:
    if type(value) is str:
        return _canonicalize_text(value, key, depth)
    if isinstance(value, dict):
        volatile = _select_volatile_keys(value, key)
        return {
            name: canonicalize_json(item, name, depth + 1)
            for name, item in value.items()
            if item is not None and not _is_volatile(name, volatile)
        }
    if isinstance(value, list):
        if key == "headers":
            value = [line for line in value if not _is_volatile(str(line).partition(":")[0], _VOLATILE_HEADERS)]
        return [canonicalize_json(item, key, depth + 1) for item in value]
    if isinstance(value, bool) or value is None:
        return value
    number = to_decimal(value) if isinstance(value, Decimal | float) else None
    return str(value) if number is None else format_decimal(number)


def _is_volatile(name: str, volatile: frozenset[str]) -> bool:
    name = to_snake_case(name)
    return name in volatile or name.startswith(("idem", "x_idem"))


def _select_volatile_keys(node: JsonObject, key: str) -> frozenset[str]:
    if key == "headers":
        return _VOLATILE_HEADERS
    return (
        _VOLATILE_KEYS_WITH_AMOUNT if "amount" in node or "amount_money" in node or "value" in node else _VOLATILE_KEYS
    )


def _canonicalize_text(text: str, key: str, depth: int) -> Json:
    if text[:2] == "0x" and len(text) == 42:  # EVM addresses are case-insensitive.
        return text.lower()
    if (
        len(text) < 100
        and "." in text
        and contains_any(key.lower(), _AMOUNT_SUBSTRINGS)
        and (number := to_decimal(text)) is not None
    ):
        return format_decimal(number)
    is_json = text[:1] in ("{", "[") and depth < _MAX_EMBEDDED_JSON_DEPTH and len(text) < _MAX_EMBEDDED_JSON_LENGTH
    if is_json and text.count("{") + text.count("[") < 150:
        try:
            return canonicalize_json(decode_call_json(text), key, depth + 5)
        except InvalidInputError:
            return text
    return text
