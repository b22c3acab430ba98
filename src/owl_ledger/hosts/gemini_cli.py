"""Gemini CLI's hook events. They have no call id, and "ask" hangs a headless run, so `can_ask` is always false."""

import re
from typing import Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.host_formats.common import build_shell_result
from owl_ledger.hosts.tool_events import parse_tool_call
from owl_ledger.hosts.transcript_tail import parse_transcript_line, read_new_lines
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json, get_object, get_objects, get_string

_WRAPPER_SUFFIX: Final = "\n</untrusted_context>"
_SHELL_TRAILER_LABELS: Final = ("Process Group PGID", "Background PIDs", "Signal", "Exit Code")  # Last line first.
_BACKGROUND_PREFIXES: Final = ("Command is running in background", "Command moved to background")
_CANCELLED_PREFIXES: Final = ("Command was automatically cancelled", "Command was cancelled")
_USER_DENIAL: Final = "[Operation Cancelled] Reason: User denied execution."
_MCP_ERROR_PATTERN: Final = r' with response: (\[\{"functionResponse":.*)'


def handle_event(client: LedgerClient, event: JsonObject) -> JsonObject | None:
    match event["hook_event_name"]:
        case "BeforeTool":
            decision = client.before(parse_tool_call(event))
            if decision.verdict != "allow":
                return {"decision": "deny", "reason": decision.reason}
        case "AfterTool":
            call = parse_tool_call(event)
            client.after(call, _parse_result(call.tool, event.get("tool_response")))
        case "BeforeAgent":
            _release_refused_calls(client, event)
            client.prompt(get_string(event, "session_id"), get_string(event, "prompt"))
        case "AfterAgent" | "SessionEnd":
            _release_refused_calls(client, event)
            client.end_turn()
    return None


def _release_refused_calls(client: LedgerClient, event: JsonObject) -> None:
    """Release calls that the user denied, which get no event. Runs between turns, when no equal call is in flight."""
    refused = {}
    for line in read_new_lines(client.context.home, "gemini-cli", get_string(event, "transcript_path")):
        for item in get_objects(parse_transcript_line(line), "toolCalls") if _USER_DENIAL.encode() in line else ():
            responses = [get_object(part, "functionResponse") for part in get_objects(item, "result")]
            if any(get_string(response.get("response"), "error") == _USER_DENIAL for response in responses):
                refused[get_string(item, "id")] = item  # The transcript repeats a message on each update.
    for item in refused.values():
        call = Call(get_string(item, "name"), item.get("args"), get_string(event, "session_id"))
        client.after(call, Result("The user refused the call.", is_error=True, ran=False))


def _parse_result(tool: str, response: Json) -> Result:
    if not isinstance(response, dict) or "llmContent" not in response:
        return Result(response)
    content = response["llmContent"]
    parts = content if isinstance(content, list) else [content]
    text = "\n".join(_strip_wrapper(part if isinstance(part, str) else get_string(part, "text")) for part in parts)
    failed = bool(response.get("error"))
    if tool == "run_shell_command":
        return _parse_shell_result(text, failed)
    return Result(_parse_mcp_error(text) if failed else text, failed)


def _strip_wrapper(text: str) -> str:
    if text.startswith("<untrusted_context") and text.endswith(_WRAPPER_SUFFIX):
        return text[: -len(_WRAPPER_SUFFIX)].partition("\n")[2]
    return text


def _parse_shell_result(text: str, failed: bool) -> Result:
    if not text.startswith("Output: "):
        return Result(
            text, failed or text.startswith(_CANCELLED_PREFIXES), running=text.startswith(_BACKGROUND_PREFIXES)
        )
    output, trailers = text.removeprefix("Output: "), {}
    for label in _SHELL_TRAILER_LABELS:
        rest, _, last_line = output.rpartition("\n")
        if last_line.startswith(f"{label}: "):
            output, trailers[label] = rest, last_line[len(label) + 2 :]
    output = "" if output == "(empty)" else output
    if "Signal" in trailers:
        output, failed = f"The command was killed by signal {trailers['Signal']}.\n{output}", True
    exit_code = trailers.get("Exit Code", "")
    return build_shell_result(
        output, int(exit_code) if exit_code.isdecimal() and len(exit_code) < 11 else None, failed=failed
    )


def _parse_mcp_error(text: str) -> Json:
    """Extract the server's response from the host's error text, which also repeats the call's arguments."""
    match = re.search(_MCP_ERROR_PATTERN, text)
    try:
        return decode_call_json(match[1])[0]["functionResponse"]["response"] if match else text
    except InvalidInputError, LookupError, TypeError:
        return text
