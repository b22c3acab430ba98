"""OpenClaw's tool results."""

from typing import Final

from owl_ledger.host_formats.common import build_shell_result
from owl_ledger.model.call import Result
from owl_ledger.model.json_codec import Json, JsonObject, get_object, get_string

OPENCLAW_WRAPPER_TOOLS: Final = ("tool_call", "tool_search_code")  # Their nested calls get their own events.
OPENCLAW_COMPLETION_PREFIX: Final = "An async command"
OPENCLAW_SYSTEM_PREFIXES: Final = ("[Subagent Context]", "[Inter-session message]", OPENCLAW_COMPLETION_PREFIX)
_WRAPPER_START: Final = "<<<EXTERNAL_UNTRUSTED_CONTENT"
_WRAPPER_END: Final = "\n<<<END_EXTERNAL_UNTRUSTED_CONTENT"
_REFUSAL_PREFIXES: Final = (
    "Plugin approval",
    "Approval timed out",
    "Approval cancelled",
    "Denied by user. The tool call did not run",
    "Tool call blocked because",
    "exec denied",
)


def parse_openclaw_result(tool: str, result: Json, error: str = "") -> Result:
    """Parse `{content, details}`, or the bare string or content list that the Codex and Claude CLI runtimes pass."""
    if tool == "exec" and isinstance(result, str | list):
        result = {"content": [{"text": result}] if isinstance(result, str) else result}
    details = get_object(result, "details")
    status = get_string(details, "status")
    text = _strip_wrapper(_join_text_blocks(result) or error)
    if _is_host_refusal(tool, details):
        return Result(text, is_error=True, ran=False)
    if tool == "exec":
        shell_result = parse_openclaw_shell_result(details, text)
        return shell_result._replace(is_error=shell_result.is_error or (bool(error) and not details))
    failed = bool(error) or status == "error"
    if not isinstance(result, dict) or not isinstance(result.get("content"), list):
        return Result(text or None if result is None else result, failed)
    if "structuredContent" in details:
        # The host duplicates it as a text block.
        blocks = [
            block for block in result["content"] if not get_string(block, "text").startswith("structuredContent:")
        ]
        return Result({"content": blocks, "structuredContent": details["structuredContent"]}, failed)
    return Result(text or details, failed)


def parse_openclaw_shell_result(details: JsonObject, text: str) -> Result:
    """Parse the `details` of `exec`, or of a later `process` call for the same command."""
    status = get_string(details, "status")
    output = get_string(details, "aggregated") or get_string(details, "output") or get_string(details, "tail") or text
    if status in ("running", "approval-pending"):
        return Result(output, running=True)
    if details.get("timedOut"):
        return Result(f"Command timed out.\n{output}", is_error=True)
    return build_shell_result(output, details.get("exitCode"), failed=status in ("failed", "error"))


def _is_host_refusal(tool: str, details: JsonObject) -> bool:
    status = details.get("status")
    if status == "error":  # Only its message distinguishes a rejected approval from a failure.
        return details.get("tool") == tool and get_string(details, "error").startswith(_REFUSAL_PREFIXES)
    return (status == "blocked" and "deniedReason" in details) or (status == "approval-unavailable" and tool == "exec")


def _join_text_blocks(result: Json) -> str:
    blocks = result.get("content") if isinstance(result, dict) else None
    texts = [get_string(block, "text") for block in blocks] if isinstance(blocks, list) else []
    return "\n".join(filter(None, texts))


def _strip_wrapper(text: str) -> str:
    """Remove the security notice and the markers that the host puts around external content."""
    start, end = text.find(_WRAPPER_START), text.rfind(_WRAPPER_END)
    if not text.startswith(("SECURITY NOTICE", _WRAPPER_START)) or not 0 <= start < end:
        return text
    return text[start:end].partition("\n---\n")[2]
