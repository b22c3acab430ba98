"""The events of `owl hook stream`, the language-independent protocol that docs/stream.md specifies."""

from typing import Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.host_formats.common import parse_milliseconds
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject
from owl_ledger.model.payment import CallAnalysis

_BOOLEANS: Final = {"true": True, "1": True, "false": False, "0": False}
_MAX_CACHED_ANALYSES: Final = 64

# By call id: the call of a `before` as it was parsed, and as it was analyzed.
type AnalysisCache = dict[str, tuple[Call, Call, CallAnalysis]]


def handle_event(client: LedgerClient, event: JsonObject, cache: AnalysisCache | None = None) -> JsonObject:
    """With a `cache`, an `after` reuses the analysis of its `before`."""
    cache = {} if cache is None else cache
    match event.get("event"):
        case "before":
            parsed_call = _parse_call(event)
            call, analysis = client.analyze_call(parsed_call)
            decision = client.before(call, analysis)
            cache[call.call_id] = parsed_call, call, analysis
            if len(cache) > _MAX_CACHED_ANALYSES:
                del cache[next(iter(cache))]
            if decision.verdict == "allow":
                return {"decision": "allow"}
            return {"decision": decision.verdict, "reason": decision.reason, "id": decision.id}
        case "after":
            call, result = _parse_call(event), _parse_result(event)
            if (cached := cache.pop(call.call_id, None)) and cached[0] == call._replace(can_ask=cached[0].can_ask):
                return {"payments": client.after(cached[1], result, cached[2])}
            return {"payments": client.after(call, result)}
        case "prompt":
            client.prompt(_parse_identifier(event, "session"), _parse_string(event, "text"))
        case "end_turn":
            client.end_turn()
        case _:
            raise InvalidInputError('"event" must be "prompt", "before", "after" or "end_turn".')
    return {}


def _parse_call(event: JsonObject) -> Call:
    tool, args = _parse_string(event, "tool"), event.get("args")
    if not tool:
        raise InvalidInputError('The event has no "tool".')
    return Call(
        tool,
        {} if args is None else args,
        _parse_identifier(event, "session"),
        _parse_identifier(event, "call_id"),
        _format_label(event.get("agent")),
        _format_label(event.get("skill")),
        _parse_boolean(event, "can_ask", False),
        is_session_implicit=_parse_boolean(event, "implicit_session", False),
        tags=event.get("tags"),
        pays=event.get("pays"),
        tool_info=event.get("tool_info"),
    )


def _parse_result(event: JsonObject) -> Result:
    return Result(
        event.get("result"),
        _BOOLEANS.get(str(event.get("is_error")).lower(), bool(event.get("is_error"))),
        parse_milliseconds(event.get("duration_ms")),
        _parse_boolean(event, "ran", True),
        _parse_boolean(event, "running", False),
    )


def _parse_string(event: JsonObject, key: str) -> str:
    value = event.get(key)
    if value is None or isinstance(value, str):
        return value or ""
    raise InvalidInputError(f'"{key}" must be a string.')


def _format_label(value: object) -> str:
    """Accept any type: an invalid label must not lose a payment."""
    return "/".join(map(str, value.values())) if isinstance(value, dict) else str(value or "")


def _parse_identifier(event: JsonObject, key: str) -> str:
    return str(event[key]) if type(event.get(key)) is int else _parse_string(event, key)


def _parse_boolean(event: JsonObject, key: str, default: bool) -> bool:
    value = event.get(key)
    if value is None or isinstance(value, bool):
        return default if value is None else value
    if str(value).lower() in _BOOLEANS:  # Such as 1 or "True".
        return _BOOLEANS[str(value).lower()]
    raise InvalidInputError(f'"{key}" must be true or false.')
