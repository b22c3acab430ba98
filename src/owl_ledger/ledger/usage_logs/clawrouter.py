"""ClawRouter's usage log: one JSON line for each request that its proxy paid for, written as the request ends."""

from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from hashlib import sha256
from typing import Final, NamedTuple

from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import decode_json
from owl_ledger.model.money import to_decimal
from owl_ledger.model.redact import redact_text_prefix
from owl_ledger.model.timestamps import normalize_timestamp

CURRENCY: Final = "USDC"
MAX_NAME_LENGTH: Final = 200
_LINE_START: Final = b'{"timestamp"'
_TOOL_TIERS: Final = ("PARTNER", "PHONE", "SURF", "IMAGE", "AUDIO", "VIDEO")


class UsageLine(NamedTuple):
    key: str  # Identifies the line, independent of its file and offset.
    timestamp: str
    cost: Decimal
    model: str
    tier: str
    route: str  # For a tool's request, its path with `_` for `/`.
    latency_ms: int | None
    failed: bool


def parse_lines(lines: Iterable[bytes], preceding_lines: Iterable[bytes] = ()) -> tuple[list[UsageLine], int]:
    """Return the lines with a cost, and the number of invalid lines.

    Parallel requests can write identical lines, so `preceding_lines` numbers the occurrences.
    """
    occurrences = Counter(line.strip() for line in preceding_lines)
    usages, invalid_count = [], 0
    for line in filter(None, map(bytes.strip, lines)):
        occurrences[line] += 1
        key = sha256(b"%d %b" % (occurrences[line], line)).hexdigest()[:32]
        # After a crash, a line can start with an incomplete earlier line.
        usage = _parse_line(line, key) or _parse_line(line[max(line.rfind(_LINE_START), 0) :], key)
        if usage is None:
            invalid_count += 1
        elif usage.cost:
            usages.append(usage)
    return usages, invalid_count


def _parse_line(line: bytes, key: str) -> UsageLine | None:
    try:
        fields = decode_json(line)
    except InvalidInputError:
        return None
    if not isinstance(fields, dict):
        return None
    timestamp, cost, latency = (
        normalize_timestamp(fields.get("timestamp")),
        to_decimal(fields.get("cost")),
        fields.get("latencyMs"),
    )
    if timestamp is None or cost is None:
        return None
    model, tier, route = (
        redact_text_prefix(str(fields.get(name) or ""), MAX_NAME_LENGTH) for name in ("model", "tier", "partnerId")
    )
    latency_ms = latency if type(latency) is int and 0 <= latency < 1 << 31 else None
    return UsageLine(key, timestamp, cost, model, tier, route, latency_ms, fields.get("status") == "error")


def is_tool_tier(tier: str) -> bool:
    return tier in _TOOL_TIERS


def is_route_of_call(tool: str, arguments: str, tier: str, route: str) -> bool:
    """Whether a call that paid ClawRouter is logged with `tier` and `route`."""
    _, is_plugin_tool, name = tool.rpartition("blockrun_")
    if not is_plugin_tool:
        return tier == "PHONE" and "phone" in arguments  # `clawrouter phone ...` goes through the proxy too.
    family, _, rest = name.partition("_")
    if family in ("image", "audio", "video"):
        return tier == family.upper()
    if family in ("phone", "voice"):
        return tier == "PHONE" and route in ("", name)
    if family == "predexon":
        return tier == "PARTNER" and (not route or route.startswith("pm_"))
    if family == "stock":
        return tier == "PARTNER" and (not route or ("stock" in route and rest in route))
    return family != "polymarket" and is_tool_tier(tier)  # Its orders bypass the proxy.
