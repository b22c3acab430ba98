"""Validate and add payments that a person or an agent logs manually, in Spend Ledger's format."""

import os
from decimal import Decimal
from typing import Final
lazy from datetime import tzinfo

from owl_ledger.ledger.context import LedgerContext
from owl_ledger.ledger.maintenance import notify_worker
from owl_ledger.ledger.month_close import require_open_month
from owl_ledger.ledger.operation import operation
from owl_ledger.ledger.records import CONTEXT_FIELDS, build_record, generate_payment_id
from owl_ledger.model.errors import DuplicateRecordError, InvalidInputError, UsageError
from owl_ledger.model.json_codec import Json, JsonObject, encode_json
from owl_ledger.model.json_normalize import normalize_json
from owl_ledger.model.local_time import parse_local_timestamp
from owl_ledger.model.money import FIAT_DECIMALS, Money, parse_amount, parse_currency
from owl_ledger.model.record import STATUSES, PaymentRecord, get_section, is_failed_before_payment
from owl_ledger.model.redact import mask_key_material, redact_json
from owl_ledger.model.timestamps import DAY, parse_timestamp, to_unix_time
from owl_ledger.store import payments
from owl_ledger.store.database import Database
lazy from owl_ledger.detect.registry.assets import SYMBOLS, resolve_asset

MAX_RECORD_BYTES: Final = 1024 * 1024
_MIN_TYPED_DATE: Final = "1990"
_MAX_FUTURE_DAYS: Final = 366
_MAX_SYMBOL_LENGTH: Final = 12
_CURRENCY_SYMBOLS: Final = {"US$": "USD", "€": "EUR", "£": "GBP"}
_CURRENCY_NAMES: Final = (
    "DOLLAR",
    "EURO",
    "POUND",
    "STERLING",
    "YEN",
    "YUAN",
    "FRANC",
    "PESO",
    "RUPEE",
    "CENT",
    "BUCK",
)
_TEXT_FIELDS: Final = ("id", "tx_hash", "idempotency_key", "receipt_url", "confirmation_id", "payee")
_ENUM_FIELDS: Final = {
    "status": STATUSES,
    "failure_type": ("pre_payment", "post_payment"),
    "kind": ("payment", "swap", "refund"),
}


def parse_typed_currency(text: str) -> str:
    """Accept a known code in any case, and any other token's symbol in upper case. Reject names such as "dollars"."""
    code = parse_currency(text)
    if code in SYMBOLS or code.partition(".")[0] in SYMBOLS:
        return code
    alias = resolve_asset(code, None).symbol
    is_name = alias not in (None, code) or code.removesuffix("S") in _CURRENCY_NAMES
    if is_name or text.strip().islower() or text.strip().istitle() or len(code) > _MAX_SYMBOL_LENGTH:
        raise UsageError(
            f"{text[:60]!r} is not a currency code: write USD, EUR or USDC, or a token's symbol in upper case."
        )
    return code


def parse_typed_money(amount: str, currency: str) -> Money:
    """Prices below a cent exist, so only currencies without a minor unit limit the decimals."""
    money = Money(parse_amount(amount.strip()), parse_typed_currency(currency))
    if FIAT_DECIMALS.get(money.currency) == 0 and money.value != money.value.to_integral_value():
        raise UsageError(
            f"The amount is {amount[:60]}, but {money.currency} has no decimals. Omit thousands separators."
        )
    return money


def parse_typed_timestamp(text: str, now: str, zone: tzinfo | None = None) -> str:
    """As `parse_local_timestamp`, but reject a year that is probably mistyped."""
    timestamp = parse_local_timestamp(text, "The date", zone)
    if timestamp < _MIN_TYPED_DATE or to_unix_time(timestamp) > to_unix_time(now) + _MAX_FUTURE_DAYS * DAY:
        raise UsageError(
            f"The date {text[:60]} is before {_MIN_TYPED_DATE} or over a year in the future. Check the year."
        )
    return timestamp


def log_payment(context: LedgerContext, payment: Json) -> PaymentRecord:
    """Validate and append a payment. Raise DuplicateRecordError if another record has its hash or key."""
    # Validating before the operation keeps invalid input from opening the store, and secrets from reaching a server.
    fields = validate_payment_fields(payment)
    pairs = (pair.partition("=") for pair in os.environ.get("OWL_TAGS", "").split(","))
    if run_tags := {key.strip(): value.strip() for key, _, value in pairs if key.strip()}:
        section = fields.get("context", {})
        fields = validate_payment_fields(
            fields | {"context": section | {"tags": run_tags | get_section(section, "tags")}}
        )
    record = add_payment(context, fields)
    notify_worker(context)
    return record


@operation("reporter", name="add_payment")
def add_payment(context: LedgerContext, facts: JsonObject) -> PaymentRecord:
    facts = validate_payment_fields(facts)
    if context.visible_token is not None and "timestamp" in facts:  # An agent cannot choose its budget period.
        facts["stated_timestamp"] = facts.pop("timestamp")
    if context.visible_token:  # On a server, the agent is the token's name.
        facts["context"] = facts.get("context", dict.fromkeys(CONTEXT_FIELDS)) | {"agent": context.visible_token}
    with context.open_transaction() as transaction:
        _check_unique_references(transaction.db, facts)
        timestamp = facts.get("timestamp", transaction.timestamp)
        require_open_month(transaction, timestamp)
        record = build_record(
            facts.get("id") or generate_payment_id(transaction, transaction.timestamp),
            timestamp,
            {**facts, "source": "manual"},
        )
        transaction.append_payments([record])
    return record


def _build_duplicate_error(earlier: PaymentRecord, field: str) -> DuplicateRecordError:
    message = f"Not logged: {earlier['id']} of {earlier['timestamp']} already has this {field}."
    return DuplicateRecordError(message, earlier["id"])


def _check_unique_references(db: Database, facts: JsonObject) -> None:
    for field, find in (("tx_hash", payments.find_by_reference), ("idempotency_key", payments.find_by_idempotency_key)):
        for _, earlier in find(db, facts[field]) if field in facts else ():
            raise _build_duplicate_error(earlier, field)
    # A card payment has no hash. Manual records may share a subscription's id.
    for _, earlier in payments.find_by_reference(db, facts["confirmation_id"]) if "confirmation_id" in facts else ():
        if "guard" in earlier and not (
            earlier.get("shared_id") or is_failed_before_payment(earlier) or "kind" in facts
        ):
            raise _build_duplicate_error(earlier, "confirmation_id")
    if "id" in facts and payments.is_id_taken(db, facts["id"]):
        raise InvalidInputError(f"The id {facts['id']!r} is another payment's. Leave `id` out to get a new one.")


def validate_payment_fields(payment: Json) -> JsonObject:
    """Return the known, non-empty fields of `payment`, without secrets."""
    payment = mask_key_material(redact_json(_require_object(normalize_json(payment), "A payment")))
    facts = {name: _require_string(payment[name], name) for name in _TEXT_FIELDS if payment.get(name) not in (None, "")}
    if payment.get("timestamp") not in (None, ""):
        parse_timestamp(payment["timestamp"], "timestamp")
        facts["timestamp"] = payment["timestamp"]
    details: JsonObject = {
        name: _parse_enum_field(payment[name], name) for name in _ENUM_FIELDS if payment.get(name) not in (None, "")
    }
    if payment.get("service") is not None:
        details["service"] = _validate_string_fields(payment["service"], "service", ("url", "name", "category"))
    if payment.get("amount") is not None:
        details["amount"] = _validate_amount(payment["amount"])
    if payment.get("context") is not None:
        details["context"] = dict.fromkeys(CONTEXT_FIELDS) | _validate_string_fields(
            payment["context"], "context", CONTEXT_FIELDS
        )
    if payment.get("execution_time_ms") is not None:
        details["execution_time_ms"] = _parse_execution_time(payment["execution_time_ms"])
    if payment.get("test") is True:
        details["test"] = True
    if len(encode_json(facts | details)) > MAX_RECORD_BYTES:
        raise InvalidInputError(f"The payment is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB for one record.")
    return facts | details


def _require_object(value: Json, field_name: str) -> JsonObject:
    if not isinstance(value, dict):
        raise InvalidInputError(f"{field_name} must be a JSON object, not {encode_json(value)[:60]}.")
    return value


def _require_string(value: Json, field_name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InvalidInputError(f"{field_name} must be text, not {encode_json(value)[:60]}.")
    return str(value)


def _validate_string_fields(value: Json, field_name: str, names: tuple[str, ...]) -> JsonObject:
    fields = _require_object(value, field_name)
    return fields | {
        name: _require_string(fields[name], f"{field_name}.{name}") for name in names if fields.get(name) is not None
    }


def _parse_enum_field(value: Json, name: str) -> str:
    normalized = _require_string(value, name).strip().lower()
    normalized = "confirmed" if normalized == "success" else normalized
    if normalized not in _ENUM_FIELDS[name]:
        raise InvalidInputError(f"{name} is {normalized[:60]!r}: it must be one of {', '.join(_ENUM_FIELDS[name])}.")
    return normalized


def _normalize_currency(text: str) -> str:
    """Replace a currency's name or symbol with its code, because no budget would count it as written."""
    code = text.strip().upper()
    if (len(code) == 3 and code.isalpha()) or code in ("USDC", "USDT"):  # Avoids loading the asset registry.
        return text
    alias = _CURRENCY_SYMBOLS.get(code) or ("." not in code and resolve_asset(code, None).symbol)
    if alias and alias != code:
        return alias
    if not set(code).isdisjoint("$€£¥") or any(word.removesuffix("S") in _CURRENCY_NAMES for word in code.split()):
        raise InvalidInputError(f"amount.currency is {text[:60]!r}: it must be a code such as USD or USDC.")
    return text


def _validate_amount(value: Json) -> JsonObject:
    amount = _validate_string_fields(value, "amount", ("currency", "chain"))
    if amount.get("currency"):
        amount["currency"] = _normalize_currency(amount["currency"])
    number = amount.get("value")
    return amount | {"value": None if number is None else f"{parse_amount(number, 'amount.value'):f}"}


def _parse_execution_time(value: Json) -> int | Decimal:
    number = parse_amount(value, "execution_time_ms")
    return int(number) if number == int(number) else number
