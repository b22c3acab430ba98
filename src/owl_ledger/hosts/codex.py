"""Codex CLI's hook events. Codex runs a call whose hook returns "ask", so `can_ask` is always false."""

import time
from typing import Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.host_formats.common import get_model_name
from owl_ledger.hosts.codex_rollout import parse_completed_calls
from owl_ledger.hosts.tool_events import build_permission_response, parse_tool_call
from owl_ledger.hosts.transcript_tail import read_new_lines
from owl_ledger.log import get_logger
from owl_ledger.model.call import Result
from owl_ledger.model.json_codec import JsonObject, get_string

_ROLLOUT_TIMEOUT_SECONDS: Final = 3


def handle_event(client: LedgerClient, event: JsonObject) -> JsonObject | None:
    _record_rollout_results(client, event)
    match event["hook_event_name"]:
        case "PreToolUse":
            return build_permission_response(event, client.before(parse_tool_call(event)))
        case "PostToolUse":
            client.after(parse_tool_call(event), Result(event.get("tool_response")))
        case "UserPromptSubmit":
            client.prompt(get_string(event, "session_id"), get_string(event, "prompt"))
        case "Stop":
            client.end_turn()
    return None


def _record_rollout_results(client: LedgerClient, event: JsonObject) -> None:
    """Record results from the rollout file. An error or a slow ledger must not prevent the event's decision."""
    deadline = time.monotonic() + _ROLLOUT_TIMEOUT_SECONDS
    try:
        lines = read_new_lines(client.context.home, "codex", get_string(event, "transcript_path"))
        for call, result in parse_completed_calls(lines):
            client.after(call._replace(session=get_string(event, "session_id"), agent=get_model_name(event)), result)
            if time.monotonic() > deadline:
                return  # The next event resumes at this offset.
    except Exception:
        get_logger(__name__).exception("A result in Codex's rollout file was not recorded.")
