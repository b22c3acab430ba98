"""Format amounts, timestamps and JSON for templates. Nothing here rounds or returns markup."""

from datetime import date, datetime, timedelta, tzinfo
from decimal import Decimal
from typing import Final, NamedTuple
from urllib.parse import quote

from owl_ledger.detect.registry.assets import FIAT_DECIMALS, USD_STABLECOINS
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_json, encode_json, get_string
from owl_ledger.model.local_time import is_date_only
from owl_ledger.model.money import format_decimal, to_decimal
from owl_ledger.model.record import PaymentRecord, get_bucket
from owl_ledger.model.text import escape_unprintable
from owl_ledger.model.timestamps import parse_datetime

_EMPHASIZED_DECIMALS: Final = 4


class DisplayAmount(NamedTuple):
    """An amount split so that the trailing decimals can be de-emphasized."""

    exact: str
    head: str
    tail: str


def split_amount(value: object, currency: str | None) -> DisplayAmount | None:
    """A Decimal skips validation, because a total may exceed the digit limit of one amount."""
    number = value if isinstance(value, Decimal) else to_decimal(str(value).lstrip("-"))
    if number is None:
        return None
    exact = format_decimal(number.copy_abs())
    integer_part, _, fraction = exact.partition(".")
    min_decimals = FIAT_DECIMALS.get(currency or "", 2 if currency in USD_STABLECOINS else 0)
    fraction = fraction.ljust(min_decimals, "0")
    head_decimals = _EMPHASIZED_DECIMALS + (len(fraction) - len(fraction.lstrip("0")) if integer_part == "0" else 0)
    return DisplayAmount(
        exact, f"{int(integer_part):,}.{fraction[:head_decimals]}".rstrip("."), fraction[head_decimals:]
    )


def get_status_style(record: PaymentRecord) -> str:
    """Return the CSS class of the status badge of `record`."""
    bucket, status = get_bucket(record), record.get("status")
    if status in ("unknown", "unverified") or bucket in ("unknown", "unverified"):
        return "warn"
    if bucket != "none" and status == "failed":
        return "bad"
    if status == "pending" or bucket in ("collected", "refund"):
        return "info"
    return "good" if bucket == "spent" else "plain"


def get_item_version(item: JsonObject) -> str:
    """Return what identifies the displayed state of a refusal or a payment."""
    return str(item["version"] if item.get("entry") == "refusal" else len(item.get("amendments", ())))


def format_line(value: object, length: int = 200) -> str:
    """Return untrusted text as one line, with control and bidirectional characters escaped."""
    text = "" if value is None else str(value)
    return escape_unprintable(" ".join(text[:length].split())) + "…" * (len(text) > length)


def abbreviate_identifier(value: object) -> str:
    """Elide the middle of an address or hash. Other text is not shortened."""
    text = format_line(value)
    return f"{text[:8]}…{text[-6:]}" if len(text) > 30 and text.isalnum() and text.isascii() else text


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _try_parse_json(value: Json) -> Json:
    try:
        return decode_json(value) if isinstance(value, str) else value
    except InvalidInputError:
        return value


def summarize_arguments(args: Json) -> str:
    """Return the argument values on one line."""
    args = _try_parse_json(args)
    values = list(args.values())[:8] if isinstance(args, dict) else [args]
    return " · ".join(
        abbreviate_identifier(format_line(value if isinstance(value, str) else encode_json(value), 120))
        for value in values
    )


def _escape_lines(text: str) -> str:
    """Escape bidirectional and control characters, which could disguise an argument that the owner approves."""
    return "\n".join(escape_unprintable(line.removesuffix("\r").expandtabs(4)) for line in text.split("\n"))


def format_json(value: Json, length: int | None = 4000) -> str:
    """Return `value` as indented JSON, or unchanged if it is other text."""
    value = _try_parse_json(value)
    text = value if isinstance(value, str) else encode_json(value, indent=True)
    omitted_count = 0 if length is None else len(text) - length
    suffix = f"… ({omitted_count:,} more characters in the export)" if omitted_count > 0 else ""
    return _escape_lines(text[:length]) + suffix


def _is_text_block(block: Json) -> bool:
    return get_string(block, "type") == "text" and bool(get_string(block, "text")) and len(block) == 2


def format_result(result: Json) -> str:
    """Unwrap the text blocks of an MCP result, whose nested JSON is unreadable when escaped."""
    value = _try_parse_json(result)
    blocks, other_fields = value, {}
    if isinstance(value, dict):
        blocks, other_fields = value.get("content"), {key: item for key, item in value.items() if key != "content"}
    if not (isinstance(blocks, list) and blocks and all(map(_is_text_block, blocks))):
        return format_json(result)
    parts = [block["text"] for block in blocks] + [other_fields] * bool(other_fields)
    return "\n\n".join(map(format_json, parts))


def validate_http_url(value: object) -> str | None:
    """Return `value` if it is an HTTP or HTTPS URL, which is safe in an href."""
    is_http = isinstance(value, str) and value.lower().startswith(("https://", "http://")) and value.isprintable()
    return str(value) if is_http else None


def build_payment_path(payment_id: object, prefix: str = "payments") -> str:
    return f"/{prefix}/{quote(str(payment_id), safe='', errors='replace')}"


class TimeFormatter:
    """Formats timestamps in the ledger's time zone. A date without a time stays that date."""

    def __init__(self, now: str, zone: tzinfo | None) -> None:
        local_now = datetime.fromisoformat(now).astimezone(zone)
        self.zone, self.zone_name, self.today = zone, str(zone or local_now.tzname()), local_now.date()

    def localize_timestamp(self, timestamp: object) -> datetime | None:
        parsed = parse_datetime(timestamp)
        if parsed is None or not 1 < parsed.year < 9999:  # A UTC offset overflows at the limits of datetime.
            return None
        return parsed if is_date_only(timestamp) else parsed.astimezone(self.zone)

    def format_day(self, day: date) -> str:
        return f"{day.day} {day:%b}" + f" {day.year}" * (abs(self.today - day).days > 300)

    def format_relative(self, timestamp: object) -> str:
        local_time = self.localize_timestamp(timestamp)
        if local_time is None:
            return format_line(timestamp, 40) or "No date"
        day_labels = {self.today: "Today", self.today - timedelta(days=1): "Yesterday"}
        day = day_labels.get(local_time.date()) or self.format_day(local_time.date())
        return day if is_date_only(timestamp) else f"{day}, {local_time:%H:%M}"

    def format_absolute(self, timestamp: object) -> str:
        local_time = self.localize_timestamp(timestamp)
        if local_time is None:
            return self.format_relative(timestamp)
        return f"{local_time.day} {local_time:%B %Y}" + ("" if is_date_only(timestamp) else f", {local_time:%X %Z}")
