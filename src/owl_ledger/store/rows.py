"""Pure functions from an entry to its derived rows, shared by writes, verification and repair."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Final, NamedTuple
lazy from hashlib import sha256

from owl_ledger.model.json_codec import JsonObject, encode_json
from owl_ledger.model.money import Money, format_decimal
from owl_ledger.store.database import Row
lazy from owl_ledger.guard.payment_state import get_duplicate_state, get_reserved_amount, get_review_reason, is_budgeted
lazy from owl_ledger.model.entries import ActivityEntry, Entry, RefusalEntry
lazy from owl_ledger.model.local_time import to_index_timestamp
lazy from owl_ledger.model.record import (
    PaymentRecord,
    get_bucket,
    get_currency,
    get_money,
    get_section,
    get_service_name,
    normalize_reference,
    to_stored_text,
)

# These are signed by the next checkpoint. Any other kind is signed as it is written.
UNSIGNED_KINDS: Final = frozenset(("activity", "turn", "reserve", "join", "release", "refusal"))
LINE_KINDS: Final = ("payment", "amendment")
_MAX_CACHE_SIZE: Final = 8192
_MAX_INDEX_KEY_LENGTH: Final = 200  # Three of these fit one PostgreSQL index row.


def get_entry_kind(entry: Mapping[str, object]) -> str:
    """Payments and amendments have no `entry` key."""
    return str(entry.get("entry") or ("amendment" if "amends" in entry else "payment"))


def to_index_key(value: object) -> str:
    """Return `value` as text that both databases can index: short, and without NUL or lone surrogates."""
    if value is None:
        return ""
    text = value if type(value) is str else to_stored_text(value)
    if len(text) <= _MAX_INDEX_KEY_LENGTH and text.isprintable():
        return text
    text = text.replace("\0", "\\0").encode(errors="backslashreplace").decode()
    if len(text) <= _MAX_INDEX_KEY_LENGTH:
        return text
    return f"{text[: _MAX_INDEX_KEY_LENGTH - 17]}…{sha256(text.encode()).hexdigest()[:16]}"


def to_reference_key(value: object) -> str | None:
    if not value:
        return None
    return to_index_key(normalize_reference(value if type(value) is str else to_stored_text(value)))


def to_search_text(text: object, length: int = 400) -> str:
    if not text:
        return ""
    folded = (text if type(text) is str else to_stored_text(text))[:length].casefold()
    return folded if folded.isprintable() else "".join(letter if letter.isprintable() else " " for letter in folded)


def build_activity_row(seq: int, entry: ActivityEntry) -> Row:
    return (
        seq,
        entry["timestamp"],
        to_index_key(entry["tool"]),
        to_index_key(entry["wallet"]) or None,
        to_index_key(entry["chain"]) or None,
        1 if entry["status"] == "error" else None,
        to_index_key(entry["session"]),
        entry.get("token", ""),
        entry["delivery"],
        entry.get("call_key"),
        entry.get("inner_key"),
    )


def build_refusal_row(seq: int, entry: RefusalEntry) -> Row:
    state = "observed" if entry.get("observed") else "held" if entry["verdict"] == "ask" else "blocked"
    return entry["id"], seq, entry["timestamp"], 1, state, entry["earlier"], entry.get("token", "")


def build_turn_key(token_name: str, session: str) -> str:
    return f"turn:{token_name}:{to_index_key(session)}"


def get_state_changes(entry: Entry) -> JsonObject:
    """Return the `state` keys that `entry` sets; None removes one. An unsigned entry cannot choose its keys."""
    if entry["entry"] == "turn":
        return {build_turn_key(entry.get("token", ""), entry["session"]): entry}
    if entry["entry"] == "reserve" and "approval" in entry:
        return {f"used:{entry['approval']}": entry.get("approval_time", entry["timestamp"])}
    state = None if entry["entry"] in UNSIGNED_KINDS else entry.get("state")
    return state if isinstance(state, dict) else {}


class PaymentRow(NamedTuple):
    seq: int
    id: str
    at: str
    service: str
    skill: str
    tool: str
    agent: str
    session: str
    token: str
    status: str
    source: str
    bucket: str
    amount: str | None
    currency: str
    used_amount: str | None
    used_currency: str | None
    payee: str | None
    tx_hash: str | None
    confirmation_id: str | None
    idempotency_key: str | None
    review: str | None
    service_words: str
    skill_words: str
    request_words: str
    amended: str | None
    tags: str | None


def build_payment_row(seq: int, record: PaymentRecord) -> PaymentRow:
    """`record` has its amendments applied. `owl verify` spends most of its time here."""
    get, service, context = record.get, get_section(record, "service"), get_section(record, "context")
    amount_section, get_context = get_section(record, "amount"), context.get
    names = (
        service.get("name"), service.get("url"), get_context("skill"), get_context("tool_name"), get_context("agent"),
        get("token"), get("status"), get("source"),
    )  # fmt: skip
    amount_fields = amount_section.get("value"), amount_section.get("currency")
    try:
        name_columns, amount_columns = _build_cached_name_columns(names), _build_cached_amount_columns(amount_fields)
    except TypeError:
        name_columns, amount_columns = _build_name_columns(*names), _build_amount_columns(*amount_fields)
    service_name, skill, tool, agent, token, status, source, service_words, skill_words = name_columns
    money, amount, currency = amount_columns
    bucket, used_amount, used_currency = get_bucket(record), None, None
    if is_budgeted(record, bucket) and (used := get_reserved_amount(record, money)):
        used_amount = amount if used is money else format_decimal(used.value)
        used_currency = currency if used is money else to_index_key(used.currency)
    columns = (
        seq,
        to_index_key(get("id")),
        to_index_timestamp(get("timestamp")) or "",
        service_name,
        skill,
        tool,
        agent,
        to_index_key(get_context("session_key")),
        token,
        status,
        source,
        bucket,
        amount,
        currency,
        used_amount,
        used_currency,
        to_reference_key(payee) if (payee := get("payee")) else None,
        to_reference_key(get("tx_hash")),
        to_reference_key(confirmation_id) if (confirmation_id := get("confirmation_id")) else None,
        None if (idempotency_key := get("idempotency_key")) is None else to_index_key(idempotency_key) or None,
        get_review_reason(record),
        service_words,
        skill_words,
        to_search_text(get_context("user_request"), 1000),
        encode_json(record) if "amendments" in record else None,
        _encode_tags(context["tags"]) if "tags" in context else None,
    )
    return tuple.__new__(PaymentRow, columns)


def _build_name_columns(name: object, url: object, skill: object, *other_names: object) -> tuple[str, ...]:
    return (
        *map(to_index_key, (get_service_name({"service": {"name": name, "url": url}}), skill, *other_names)),
        to_search_text(f"{to_stored_text(name or '')} {to_stored_text(url or '')}"),
        to_search_text(skill),
    )


def _build_amount_columns(value: object, currency: object) -> tuple[Money | None, str | None, str]:
    amount = {"value": value, "currency": currency}
    money = get_money(amount)
    return money, money and format_decimal(money.value), to_index_key(get_currency(amount))


def _cache_by_texts[Columns](build_columns: Callable[..., Columns]) -> Callable[[tuple[Any, ...]], Columns]:
    """Names and prices recur. The returned function raises TypeError unless each value is None or a short string."""

    @lru_cache(maxsize=_MAX_CACHE_SIZE)
    def build_cached_columns(values: tuple[Any, ...]) -> Columns:
        # Equal numbers, such as 1 and True, give different columns.
        if not all(value is None or (type(value) is str and len(value) <= _MAX_INDEX_KEY_LENGTH) for value in values):
            raise TypeError("A value cannot be cached.")
        return build_columns(*values)

    return build_cached_columns


_build_cached_name_columns: Final = _cache_by_texts(_build_name_columns)
_build_cached_amount_columns: Final = _cache_by_texts(_build_amount_columns)


def _encode_tags(tags: object) -> str | None:
    if tags and isinstance(tags, dict) and all(isinstance(value, str) for value in tags.values()):
        return encode_json(dict(sorted(tags.items())))
    return None


def build_duplicate_index_rows(seq: int, record: PaymentRecord) -> set[Row]:
    if "guard" not in record:
        return set()
    state = get_duplicate_state(record)
    return {(key, state, to_index_key(call["session"]), seq) for call in record["guard"] for key in call["keys"]}


def build_total_rows(row: PaymentRow, sign: int = 1) -> tuple[Row, Row, Row]:
    """Return the increments of `totals` for one payment. A `sign` of -1 removes it."""
    amount = "0" if row.amount in (None, "0") else row.amount if sign > 0 else f"-{row.amount}"
    sums = (row.bucket, row.currency, amount, sign, sign if row.amount is None else 0, row.seq)
    return (
        ("day", row.at[:10], "", "", "", *sums),
        ("hour", row.at[:13], "", "", "", *sums),
        ("names", "", row.service, row.skill, row.tool, *sums),
    )
