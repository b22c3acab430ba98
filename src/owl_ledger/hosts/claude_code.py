"""Claude Code's hook events."""

from typing import Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.host_formats.claude_code import (
    CLAUDE_SHELL_TOOLS,
    TASK_NOTIFICATION_PREFIX,
    parse_claude_shell_result,
    parse_task_notifications,
)
from owl_ledger.host_formats.common import parse_milliseconds, read_output_file
from owl_ledger.hosts.tool_events import build_permission_response, parse_tool_call
from owl_ledger.model.call import Result
from owl_ledger.model.json_codec import JsonObject, get_objects, get_string
lazy from owl_ledger.hosts.claude_transcript import record_transcript_results

_NON_INTERACTIVE_MODES: Final = ("bypassPermissions", "dontAsk")
# The start of the host's own refusal messages. TOOL is the name of the refused tool.
_REFUSAL_PREFIXES: Final = (
    "PreToolUse:TOOL hook error: ",
    "Permission to use TOOL ",
    "Claude requested permissions to use TOOL,",
    "<tool_use_error>InputValidationError: TOOL ",
    "<tool_use_error>Error: No such tool available: TOOL<",
    "Auto mode is unavailable: its safety check does not run for this session, so TOOL was not run.",
)


def handle_event(client: LedgerClient, event: JsonObject) -> JsonObject | None:
    match event["hook_event_name"]:
        case "PreToolUse":
            can_ask = event.get("permission_mode") not in _NON_INTERACTIVE_MODES
            return build_permission_response(event, client.before(parse_tool_call(event, can_ask=can_ask)))
        case "PreSkillShellCommand":
            return _check_skill_command(client, event)
        case "PostToolUse" | "PostToolUseFailure":
            duration_ms = parse_milliseconds(event.get("duration_ms"))
            client.after(parse_tool_call(event), _parse_result(event)._replace(duration_ms=duration_ms))
            if agent_id := get_string(event.get("tool_response"), "agentId"):  # A subagent's last batch.
                record_transcript_results(client, event | {"agent_id": agent_id})
        case "PostToolBatch":
            _release_refused_calls(client, event)
            record_transcript_results(client, event)
        case "UserPromptSubmit":
            record_transcript_results(client, event)
            _record_prompt(client, get_string(event, "session_id"), get_string(event, "prompt"))
        case "Stop" | "SessionEnd":
            record_transcript_results(client, event)
            client.end_turn()
    return None


def _check_skill_command(client: LedgerClient, event: JsonObject) -> JsonObject | None:
    """No event follows a skill's inline command, so it is logged as running until the transcript has its output."""
    record_transcript_results(client, event)
    call = parse_tool_call(event)._replace(skill=get_string(event, "command_name"))
    decision = client.before(call)
    if decision.verdict == "allow":
        client.after(call, Result("", running=True))
    return build_permission_response(event, decision)


def _parse_result(event: JsonObject) -> Result:
    if event["hook_event_name"] == "PostToolUseFailure":
        return Result(event.get("error"), is_error=True)
    response = event.get("tool_response")
    if event.get("tool_name") in CLAUDE_SHELL_TOOLS and isinstance(response, dict) and "stdout" in response:
        path = get_string(response, "persistedOutputPath")
        return parse_claude_shell_result(response, path and read_output_file(path))
    return Result(response)


def _release_refused_calls(client: LedgerClient, event: JsonObject) -> None:
    """A refused call gets no after-event. Other text releases nothing: it may be a result whose event was lost."""
    for item in get_objects(event, "tool_calls"):
        tool, response = get_string(item, "tool_name"), get_string(item, "tool_response")
        prefixes = tuple(prefix.replace("TOOL", tool) for prefix in _REFUSAL_PREFIXES)
        if tool and get_string(item, "tool_use_id") and response.startswith(prefixes):
            call = parse_tool_call(event | item)
            if client.find_call(call.session, call.call_id) is None:  # The ledger ignores it for a finished call.
                client.after(call, Result(response, is_error=True, ran=False))


def _record_prompt(client: LedgerClient, session: str, prompt: str) -> None:
    """A background command's completion arrives as a prompt too."""
    if not prompt.startswith(TASK_NOTIFICATION_PREFIX):
        client.prompt(session, prompt)
        return
    for notification in parse_task_notifications(prompt):
        call = client.find_call(session, notification.call_id)
        if call and call.tool in CLAUDE_SHELL_TOOLS:
            client.after(call, notification.build_result(read_output_file(notification.output_path)))
