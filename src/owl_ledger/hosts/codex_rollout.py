"""Parse the results that Codex writes to its rollout file and does not send to hooks.

No hook event follows an MCP error, a refused call or an unpolled background command, and none has an exit code.
"""

from collections.abc import Iterable, Iterator
from typing import Final

from owl_ledger.host_formats.common import build_shell_result, parse_milliseconds
from owl_ledger.hosts.transcript_tail import parse_transcript_line
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import JsonObject, get_object, get_string

_REFUSAL_PREFIXES: Final = (
    "user rejected MCP tool call",
    "user cancelled MCP tool call",
    "MCP tool call cancelled before approval",
    "MCP tool call cancelled: interactive approval",
    "MCP tool call requires approval",
    "MCP tool call blocked by",
)


def parse_completed_calls(lines: Iterable[bytes]) -> Iterator[tuple[Call, Result]]:
    for line in lines:
        if b'"item_completed"' not in line[:300]:
            continue
        payload = get_object(parse_transcript_line(line), "payload")
        item = get_object(payload, "item")
        parse_item = {"CommandExecution": _parse_command_item, "McpToolCall": _parse_mcp_item}.get(
            get_string(item, "type")
        )
        if parse_item and get_string(item, "id") and (completed := parse_item(item)):
            start_ms, end_ms = (parse_milliseconds(payload.get(f"{edge}_at_ms")) for edge in ("started", "completed"))
            duration_ms = parse_milliseconds(end_ms - start_ms) if start_ms and end_ms else None
            yield completed[0], completed[1]._replace(duration_ms=duration_ms)


def _parse_command_item(item: JsonObject) -> tuple[Call, Result] | None:
    argv = item.get("command")
    if not isinstance(argv, list) or not argv or item.get("source") not in ("agent", "unified_exec_startup"):
        return None
    call = Call("Bash", {"command": argv[-1]}, call_id=item["id"])
    if "exit_code" in item and item.get("status") != "declined":
        return call, build_shell_result(get_string(item, "aggregated_output"), item["exit_code"])
    never_started = item.get("status") == "declined" or (item.get("status") == "failed" and "process_id" not in item)
    return (call, Result("Codex did not run the command.", is_error=True, ran=False)) if never_started else None


def _parse_mcp_item(item: JsonObject) -> tuple[Call, Result] | None:
    if item.get("status") != "failed":
        return None  # PostToolUse reports a success.
    tool = f"mcp__{get_string(item, 'server')}__{get_string(item, 'tool')}"
    error = get_string(get_object(item, "error"), "message")
    result = Result(item.get("result") or error, is_error=True, ran=not error.startswith(_REFUSAL_PREFIXES))
    return Call(tool, item.get("arguments") or {}, call_id=item["id"]), result
