"""The payment record and its amendments, as stored in `data/transactions.jsonl`.

The TypedDicts describe what this package writes. An imported record can have any shape, so the accessors check types.
"""

from collections.abc import Mapping
from decimal import Decimal
from typing import Final, Literal, NotRequired, TypedDict, cast

from owl_ledger.model.json_codec import Json, JsonObject, decode_stored_json, encode_json
from owl_ledger.model.money import Money, format_decimal, to_decimal
from owl_ledger.model.payment import FailureType, PaymentStatus

# The total that includes a payment. "none": it was declined, or dismissed by the owner.
Bucket = Literal["spent", "unverified", "unknown", "collected", "test", "swap", "refund", "none"]
SECONDARY_BUCKETS: Final[tuple[Bucket, ...]] = ("unverified", "unknown", "collected", "test", "swap", "refund")
STATUSES: Final = ("confirmed", "unverified", "pending", "unknown", "failed")

_AMENDMENT_METADATA_KEYS: Final = frozenset(("id", "timestamp", "prev_hash", "amends", "by", "note", "token"))
_CORRECTED_KEYS: Final = {"corrected_amount": "amount", "corrected_timestamp": "timestamp"}


class StoredMoney(TypedDict, closed=True):
    value: str
    currency: str


class StoredAmount(TypedDict):
    value: str | None
    currency: str | None
    chain: str | None


class StoredService(TypedDict):
    url: str | None
    name: str
    category: str | None


class CallContext(TypedDict, total=False):
    session_key: str | None
    skill: str | None
    user_request: str | None
    tool_name: str | None
    tool_args_summary: str | None
    input_hash: str | None
    agent: str | None
    tags: dict[str, str]
    statement: str
    statement_reference: str | None


class IndexedCall(TypedDict, closed=True):
    """A call that showed a payment, and the keys that find its duplicates."""

    session: str
    keys: list[str]


class PaymentFields(TypedDict, total=False):
    """The optional keys of a payment. An amendment clears one with None. docs/formats.md defines each."""

    tx_hash: str | None
    idempotency_key: str | None
    receipt_url: str | None
    confirmation_id: str | None
    reference: str | None
    execution_time_ms: int | None
    failure_type: FailureType | None
    source: str
    kind: str | None
    payee: str | None
    shared_id: bool | None
    test: bool | None
    charge: bool | None
    collected: bool | None
    silent: bool | None
    no_result: bool | None
    watched: bool | None
    budget_hold: StoredMoney | None
    hold_stays: bool | None
    repeat_count: int | None
    estimated: bool
    captures: str
    replaces: str
    resolved: Literal["paid", "not paid"] | None
    review: str | None
    guard: list[IndexedCall]
    pattern_only: bool
    receipt_tools: list[str]
    usage_log: dict[str, str]
    adjustment: str
    memo: str | None
    billed_amount: StoredMoney | None
    statement_fee: StoredMoney | None
    token: str


class Leg(PaymentFields):
    """One expected or observed payment, before it has an id and a context."""

    service: StoredService
    amount: StoredAmount
    status: PaymentStatus


class PaymentRecord(Leg):
    id: str
    timestamp: str
    prev_hash: str | None
    context: CallContext
    amendments: NotRequired[list[str]]


class RecordChanges(PaymentFields, total=False):
    """The keys that an amendment replaces. It has no `amount`, so a sum over all lines counts a payment once."""

    status: PaymentStatus
    service: StoredService
    context: CallContext
    corrected_amount: StoredAmount
    corrected_timestamp: str


class Amendment(RecordChanges):
    id: str
    timestamp: str
    prev_hash: str | None
    amends: str
    by: str
    note: str


def get_section(record: Mapping[str, object], name: str) -> JsonObject:
    """Return the object under `name`, or an empty dict if the value has another type."""
    value = record.get(name)
    return value if isinstance(value, dict) else {}


def to_stored_text(value: Json) -> str:
    """Return `value` as text that is identical before and after a JSON round trip."""
    return value if type(value) is str else "" if value is None else str(decode_stored_json(encode_json(value)))


def get_service_name(record: Mapping[str, object]) -> str:
    service = get_section(record, "service")
    return to_stored_text(service.get("name") or service.get("url") or "unknown")


def get_currency(amount: Mapping[str, object]) -> str | None:
    currency = amount.get("currency")
    code = currency.strip().upper() if isinstance(currency, str) else ""
    return code if code and code != "UNKNOWN" else None


def get_money(amount: Mapping[str, object] | None) -> Money | None:
    """Return the absolute value of `amount`, or None unless it has both a value and a currency."""
    if not isinstance(amount, dict):
        return None
    value, currency = amount.get("value"), get_currency(amount)
    number = to_decimal(str(value).lstrip("-") if _is_negative(value) else value)
    return None if number is None or currency is None else Money(number, currency)


def encode_money(money: Money) -> StoredMoney:
    return {"value": format_decimal(money.value), "currency": money.currency}


def _is_negative(value: object) -> bool:
    """Imported records use negative amounts for refunds."""
    return value[:1] == "-" if isinstance(value, str) else isinstance(value, int | Decimal) and value < 0


def is_failed_before_payment(record: Mapping[str, object]) -> bool:
    return record.get("status") == "failed" and record.get("failure_type") != "post_payment"


def get_bucket(record: Mapping[str, object]) -> Bucket:
    status, kind = record.get("status"), record.get("kind")
    if is_failed_before_payment(record):
        return "none"
    if record.get("test") is True:
        return "test"
    if record.get("collected") is True:
        return "collected"
    if kind == "refund" or _is_negative(get_section(record, "amount").get("value")):
        return "refund"
    if kind == "swap":
        return "swap"
    if status in ("confirmed", "pending", "failed", "success"):
        return "spent"
    return "unknown" if status == "unknown" else "unverified"


def apply_amendment(record: PaymentRecord, amendment: Amendment) -> PaymentRecord:
    """Return a copy of `record` with `amendment` applied and its id appended to `amendments`."""
    result: JsonObject = {**record, "amendments": [*record.get("amendments", ()), amendment["id"]]}
    for name, value in amendment.items():
        if name == "guard":
            result[name] = [*record.get("guard", ()), *amendment["guard"]]
        elif name == "context":
            result[name] = {**get_section(record, name), **amendment["context"]}
        elif name not in _AMENDMENT_METADATA_KEYS:
            result[_CORRECTED_KEYS.get(name, name)] = value
    return cast("PaymentRecord", result)


def normalize_reference(reference: str) -> str:
    """Lowercase a hexadecimal hash or address. Base58 and provider ids are case-sensitive."""
    is_hex = reference[:2] in ("0x", "0X") or (len(reference) == 64 and not reference.strip("0123456789ABCDEFabcdef"))
    return reference.lower() if is_hex else reference
