"""Claude Code's transcripts: `~/.claude/projects/PROJECT/SESSION.jsonl`, and `SESSION/subagents/` beside each."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from owl_ledger.host_formats.claude_code import (
    CLAUDE_SHELL_TOOLS,
    TASK_NOTIFICATION_PREFIX,
    parse_claude_shell_result,
    parse_task_notifications,
)
from owl_ledger.host_formats.common import build_shell_result, get_model_name, read_output_file
from owl_ledger.importers.call_replay import HistoricalCall, HistoricalCalls
from owl_ledger.importers.jsonl_reader import FileImport, iterate_lines, parse_entries
from owl_ledger.importers.transcript import Transcript, extract_message_text, filter_content_blocks
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import Json, JsonObject, get_object, get_string

# Older versions have no `toolDenialKind`, so a denial is recognized by its text.
_DENIAL_PATTERN: Final = re.compile(
    r"The user doesn't want to|Claude requested permissions? to|Permission (to use|for this)"
    r"|This command requires approval|PreToolUse:|Hook PreToolUse|Blocked by hook"
    r"|<tool_use_error>(InputValidationError|Error: No such tool|Sibling|Cancelled)"
)
_SYSTEM_MESSAGE_PREFIXES: Final = (
    TASK_NOTIFICATION_PREFIX,
    "<local-command",
    "<system-reminder>",
    "[Request interrupted",
    "<bash-std",
)
_BACKGROUND_TASK_PATTERN: Final = re.compile(r"background (?:\(|with )ID: (\w+)")
_PERSISTED_OUTPUT_PATTERN: Final = re.compile(r"<persisted-output>\n.*saved to: (.+)")


def is_entry(entry: Json) -> bool:
    return bool(get_string(entry, "type")) and ("sessionId" in entry or "leafUuid" in entry or "messageId" in entry)


def _build_error_result(entry: JsonObject, text: str) -> Result:
    """The host uses the same text for a call that the user denied and for one that they interrupted."""
    decision = get_string(get_object(entry, "permissionDecision"), "decision")
    is_denied = bool(entry.get("toolDenialKind") or _DENIAL_PATTERN.match(text))
    if entry.get("toolCallEnded") == "stopped_during_run" or (decision == "accept" and text.startswith("The user")):
        return Result("The call was interrupted.", is_error=True)
    return Result(text, is_error=True, ran=not is_denied and decision != "reject")


class ClaudeCodeReader:
    """Reads a session file and then its subagent files, whose calls inherit the parent's request."""

    def __init__(self) -> None:
        self._requests: dict[str, str] = {}  # By prompt id.

    def __call__(self, path: Path, file_import: FileImport) -> HistoricalCalls:
        directory = next((parent.parent for parent in path.parents if parent.name == "subagents"), None)
        if directory is None:
            self._requests.clear()
        session = _ClaudeCodeTranscript(directory or path.with_suffix(""), self._requests)
        with path.open("rb") as file:
            for entry in parse_entries(iterate_lines(file, file_import.report_progress), file_import):
                session.set_time(entry.get("timestamp"))
                yield from session.read_entry(entry)
        yield from session.list_unfinished_calls()


class _ClaudeCodeTranscript(Transcript):
    def __init__(self, directory: Path, requests: dict[str, str]) -> None:
        super().__init__()
        self._session_directory = directory
        self._requests = requests

    def read_entry(self, entry: JsonObject) -> Iterator[HistoricalCall]:
        kind, message = get_string(entry, "type"), get_object(entry, "message")
        if kind == "assistant":
            agent = get_model_name(message)
            for block in filter_content_blocks(message, "tool_use"):
                args, session = block.get("input") or {}, get_string(entry, "sessionId")
                self.start_call(Call(get_string(block, "name"), args, session, get_string(block, "id"), agent))
        elif kind == "user":
            for block in filter_content_blocks(message, "tool_result"):
                yield from self._read_result(entry, block)
            self._read_prompt(entry, extract_message_text(message))
        elif kind == "queue-operation" or kind == "attachment":
            self._read_task_notifications(
                get_string(entry, "content") or get_string(get_object(entry, "attachment"), "prompt")
            )

    def _read_prompt(self, entry: JsonObject, text: str) -> None:
        self._read_task_notifications(text)
        prompt_id = get_string(entry, "promptId")
        if entry.get("isSidechain"):
            self.request = self._requests.get(prompt_id, self.request)
            return
        if (
            text
            and not text.startswith(_SYSTEM_MESSAGE_PREFIXES)
            and not entry.get("isMeta")
            and not entry.get("isCompactSummary")
        ):
            self.request = text
        self._requests[prompt_id] = self.request

    def _read_task_notifications(self, text: str) -> None:
        for notification in parse_task_notifications(text) if text.startswith(TASK_NOTIFICATION_PREFIX) else ():
            for name, historical in self.background_calls.items():
                if historical.call.call_id == notification.call_id and historical.result.running:
                    # Read only the task's own output file, never an arbitrary path from a transcript.
                    is_task_output = notification.output_path.endswith(f"tasks/{name}.output")
                    output = read_output_file(notification.output_path) if is_task_output else ""
                    self.update_background_call(name, notification.build_result(output or historical.result.value))

    def _read_result(self, entry: JsonObject, block: JsonObject) -> Iterator[HistoricalCall]:
        call_id, text = get_string(block, "tool_use_id"), extract_message_text(block)
        response = entry.get("toolUseResult")
        call = self.get_pending_call(call_id)
        if call is None:
            return
        if block.get("is_error"):
            yield from self.end_call(call_id, _build_error_result(entry, text))
        elif call.tool in CLAUDE_SHELL_TOOLS:
            yield from self._end_command(call_id, text, response)
        else:
            self._read_later_output(response)
            yield from self.end_call(call_id, Result(block.get("content") if response is None else response))

    def _end_command(self, call_id: str, text: str, response: Json) -> Iterator[HistoricalCall]:
        """A subagent file has no structured response, only the text that the model received."""
        if not (isinstance(response, dict) and "stdout" in response):
            task, saved = _BACKGROUND_TASK_PATTERN.search(text), _PERSISTED_OUTPUT_PATTERN.match(text)
            response = {"stdout": text, "backgroundTaskId": task and task[1], "persistedOutputPath": saved and saved[1]}
        saved_name = Path(get_string(response, "persistedOutputPath")).name
        full_output = read_output_file(str(self._session_directory / "tool-results" / saved_name)) if saved_name else ""
        return self.end_call(
            call_id, parse_claude_shell_result(response, full_output), get_string(response, "backgroundTaskId")
        )

    def _read_later_output(self, response: Json) -> None:
        """Recover a background command's output from a later read, since its output file is temporary."""
        task, file = get_object(response, "task"), get_object(response, "file")
        if (name := get_string(task, "task_id") or get_string(response, "shellId")) in self.background_calls:
            fields = task or response
            result = build_shell_result(
                get_string(fields, "output") or get_string(fields, "stdout"), fields.get("exitCode")
            )
            self.update_background_call(name, result._replace(running=fields.get("status") == "running"))
        elif (name := Path(get_string(file, "filePath")).name.removesuffix(".output")) in self.background_calls:
            previous = self.background_calls[name].result
            if len(get_string(file, "content")) > len(previous.value):
                self.update_background_call(name, previous._replace(value=file["content"]))
