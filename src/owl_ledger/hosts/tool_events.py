"""The event fields and the permission response that Claude Code, Codex and Gemini CLI share."""

from owl_ledger.host_formats.common import get_model_name
from owl_ledger.model.call import Call, Decision
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, get_string


def parse_tool_call(event: JsonObject, *, can_ask: bool = False) -> Call:
    tool, args = get_string(event, "tool_name"), event.get("tool_input")
    if not tool:
        raise InvalidInputError("The event has no tool_name.")
    session, call_id = get_string(event, "session_id"), get_string(event, "tool_use_id")
    return Call(tool, {} if args is None else args, session, call_id, get_model_name(event), can_ask=can_ask)


def build_permission_response(event: JsonObject, decision: Decision) -> JsonObject | None:
    """Return None for an allowed call: an explicit "allow" would skip the host's own permission check."""
    if decision.verdict == "allow":
        return None
    return {
        "hookSpecificOutput": {
            "hookEventName": event["hook_event_name"],
            "permissionDecision": decision.verdict,
            "permissionDecisionReason": decision.reason,
        }
    }
