"""OpenClaw's transcripts: rows of `agents/AGENT/agent/openclaw-agent.sqlite`, or files in `agents/AGENT/sessions/`."""

import io
from collections.abc import Iterable, Iterator
from compression import zstd
from pathlib import Path
from typing import Final

from owl_ledger.host_formats.openclaw import (
    OPENCLAW_SYSTEM_PREFIXES,
    OPENCLAW_WRAPPER_TOOLS,
    parse_openclaw_result,
    parse_openclaw_shell_result,
)
from owl_ledger.importers.call_replay import HistoricalCall, HistoricalCalls
from owl_ledger.importers.jsonl_reader import MAX_LINE_BYTES, FileImport, iterate_lines, parse_entries
from owl_ledger.importers.sqlite_reader import ExternalDatabase
from owl_ledger.importers.transcript import Transcript, extract_message_text, filter_content_blocks
from owl_ledger.model.call import Call, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import Json, JsonObject, decode_call_json, decode_json, get_object, get_string

_NESTED_CALL_TYPE: Final = "openclaw.nested-tool.v1"


def is_entry(entry: Json) -> bool:
    is_cold_header = get_string(entry, "kind") == "header" and "sessionId" in entry
    is_message = get_string(entry, "type") == "message" and "role" in get_object(entry, "message")
    return is_cold_header or is_message or (get_string(entry, "type") == "session" and "id" in entry)


def read_openclaw_file(path: Path, file_import: FileImport) -> HistoricalCalls:
    with path.open("rb") as file:
        entries = parse_entries(iterate_lines(file, file_import.report_progress), file_import)
        yield from _extract_calls(
            entries, _load_session_keys(path.with_name("sessions.json")) if path.suffix == ".jsonl" else {}, path.stem
        )


def read_openclaw_database(path: Path, file_import: FileImport) -> HistoricalCalls:
    with ExternalDatabase(path) as database:
        sessions = database.list_openclaw_sessions()
        # A session key is reused. The guard knows only its latest conversation by that key.
        keys = {session_id: key for key, session_id in {key: name for name, key in sessions}.items()}
        for name, archive in database.iterate_openclaw_archives():
            yield from _extract_calls(parse_entries(iterate_lines(io.BytesIO(archive)), file_import), {}, name)
        for session_id, _ in sessions:
            lines = enumerate(map(_decode_event, database.iterate_openclaw_events(session_id)), start=1)
            yield from _extract_calls(
                parse_entries(lines, file_import), keys, session_id, database.count_openclaw_resets(session_id)
            )
            file_import.report_progress(path.stat().st_size // len(sessions))


def _decode_event(event: str | bytes) -> bytes:
    if isinstance(event, str):
        return event.encode() + b"\n"
    try:
        return zstd.ZstdFile(io.BytesIO(event)).read(MAX_LINE_BYTES) + b"\n"
    except zstd.ZstdError, EOFError:
        return b"\n"  # `parse_entries` reports this as a corrupt line.


def _load_session_keys(index: Path) -> dict[str, str]:
    try:
        sessions = decode_json(index.read_bytes())
    except OSError, InvalidInputError:  # Without its index, a transcript is a session of its own.
        return {}
    return (
        {get_string(session, "sessionId"): key for key, session in sessions.items()}
        if isinstance(sessions, dict)
        else {}
    )


def _extract_calls(
    entries: Iterable[JsonObject], keys: dict[str, str], name: str, reset_count: int = 0
) -> Iterator[HistoricalCall]:
    """`reset_count` is the number of `/new` commands in the transcript; each starts another conversation."""
    session = _OpenClawTranscript(keys.get(name, name))
    for entry in entries:
        if entry.get("kind") == "event":  # Cold storage wraps each entry.
            entry = decode_call_json(get_string(get_object(entry, "row"), "event_json"))
        if get_string(entry, "type") == "session" and name not in keys:
            session.name = keys.get(get_string(entry, "id")) or get_string(entry, "id") or name
        elif get_string(entry, "type") == "reset":
            reset_count -= 1
        elif get_string(entry, "type") == "message":
            session.suffix = f"~{reset_count}" if reset_count > 0 else ""
            session.set_time(entry.get("timestamp"))
            yield from session.read_message(get_object(entry, "message"))
    yield from session.list_unfinished_calls()


class _OpenClawTranscript(Transcript):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.suffix = ""  # Distinguishes an earlier conversation from the current one.
        self._agent = ""

    def read_message(self, message: JsonObject) -> Iterator[HistoricalCall]:
        role, details = message.get("role"), get_object(message, "details")
        if role == "user" and not extract_message_text(message).startswith(OPENCLAW_SYSTEM_PREFIXES):
            self.request = extract_message_text(message)
        elif role == "assistant" and message.get("stopReason") not in ("error", "aborted"):  # Those calls never start.
            self._agent = f"{get_string(message, 'provider')}/{get_string(message, 'model')}".strip("/")
            for block in filter_content_blocks(message, "toolCall"):
                self._start_tool_call(get_string(block, "name"), block.get("arguments"), get_string(block, "id"))
        elif message.get("customType") == _NESTED_CALL_TYPE:
            self.discard_call(get_string(details, "parentToolCallId"))  # The wrapper only repeats this call's result.
            self._start_tool_call(
                get_string(details, "toolName"), details.get("input"), get_string(details, "toolCallId")
            )
            yield from self._end_tool_call(
                get_string(details, "toolCallId"), details.get("result"), bool(details.get("isError"))
            )
        elif role == "toolResult":
            yield from self._end_tool_call(get_string(message, "toolCallId"), message, bool(message.get("isError")))

    def _start_tool_call(self, tool: str, args: Json, call_id: str) -> None:
        if tool == "tool_call" and get_string(args, "id"):  # Discarded if the nested call has its own entry.
            tool, args = args["id"].rpartition(":")[2], args.get("args")
        if tool not in OPENCLAW_WRAPPER_TOOLS:
            self.start_call(Call(tool, {} if args is None else args, self.name + self.suffix, call_id, self._agent))

    def _end_tool_call(self, call_id: str, response: Json, is_error: bool) -> Iterator[HistoricalCall]:
        call = self.get_pending_call(call_id)
        if call is None:
            return
        if get_string(response, "toolName") == "tool_call":
            response = get_object(response, "details").get("result") or response
        details = get_object(response, "details")
        result = parse_openclaw_result(call.tool, response, "error" if is_error else "")
        if call.tool == "exec" and is_error and not details:
            result = result._replace(is_error=True)
        if call.tool == "process":
            result = self._read_processes(details) or result
        yield from self.end_call(call_id, result, get_string(details, "sessionId") if call.tool == "exec" else "")

    def _read_processes(self, details: JsonObject) -> Result | None:
        """Update background calls with their output. Return the result to log for the `process` call itself."""
        sessions = details.get("sessions")
        summaries = []
        for fields in sessions if isinstance(sessions, list) else [details]:
            historical = self.background_calls.get(get_string(fields, "sessionId"))
            if historical and {"aggregated", "output", "tail"} & fields.keys():
                if historical.result.running or "aggregated" in fields:
                    self.update_background_call(fields["sessionId"], parse_openclaw_shell_result(fields, ""))
                summaries.append(f"The output of {historical.call.call_id}: {get_string(fields, 'status')}.")
        return Result("\n".join(summaries)) if summaries else None
