"""Results that only Claude Code's transcript has: refusals, interruptions and the output of skill commands."""

import os
import re
from collections.abc import Iterator
from typing import Final
lazy import mmap

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.host_formats.common import get_model_name, read_output_file
from owl_ledger.hosts.transcript_tail import parse_transcript_line, read_new_lines
from owl_ledger.model.call import Call, Result
from owl_ledger.model.json_codec import JsonObject, get_object, get_objects, get_string

_SKILL_HEADER: Final = "Base directory for this skill: "
_SKILL_PLACEHOLDER: Final = r"(?s)(```!.*?```|!`[^`]+`|\$(?:ARGUMENTS(?:\[\d+\])?|\d+|\{\w+\}))"


def record_transcript_results(client: LedgerClient, event: JsonObject) -> None:
    session, path = get_string(event, "session_id"), get_string(event, "transcript_path")
    if path and (agent_id := get_string(event, "agent_id")):
        path = os.path.join(path.removesuffix(".jsonl"), "subagents", f"agent-{agent_id}.jsonl")
    # A subagent's transcript is new when its first batch ends, so all of it is read.
    for line in read_new_lines(client.context.home, "claude-code", path, from_start="agent_id" in event):
        if b'"toolDenialKind"' in line:
            _record_denial(client, session, path, parse_transcript_line(line))
        elif b'"sourceToolUseID"' in line:
            _record_skill_output(client, session, parse_transcript_line(line))


def _record_denial(client: LedgerClient, session: str, path: str, entry: JsonObject) -> None:
    if entry.get("toolCallEnded") == "stopped_during_run":
        result = Result("The call was interrupted while it ran.", is_error=True)
    elif (
        entry.get("toolDenialBeforeRun") is True or get_object(entry, "permissionDecision").get("decision") == "reject"
    ):
        result = Result("The call was refused before it ran.", is_error=True, ran=False)
    else:
        return
    for block in get_objects(entry.get("message"), "content"):
        if call := _find_tool_use(path, session, get_string(block, "tool_use_id")):
            client.after(call, result)


def _find_tool_use(path: str, session: str, call_id: str) -> Call | None:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        index = data.rfind(f'"id":"{call_id}"'.encode(errors="replace"))
        line = data[data.rfind(b"\n", 0, index) + 1 : data.find(b"\n", index)] if index >= 0 else b""
    message = get_object(parse_transcript_line(line), "message")
    for block in get_objects(message, "content"):
        if block.get("id") == call_id:
            return Call(get_string(block, "name"), block.get("input"), session, call_id, get_model_name(message))
    return None


def _record_skill_output(client: LedgerClient, session: str, entry: JsonObject) -> None:
    """The entry is the skill's text with each inline command replaced by its output."""
    text = "".join(get_string(block, "text") for block in get_objects(entry.get("message"), "content"))
    header, _, body = text.partition("\n")
    if not header.startswith(_SKILL_HEADER):
        return
    template = read_output_file(os.path.join(header.removeprefix(_SKILL_HEADER), "SKILL.md"))
    for index, (command, output) in enumerate(_extract_command_outputs(template, body)):
        call = client.find_call(session, f"{get_string(entry, 'sourceToolUseID')}:preamble-{index}")
        if call and get_string(call.args, "command").startswith(command.partition("$")[0]):
            client.after(call, Result(output))


def _extract_command_outputs(template: str, text: str) -> Iterator[tuple[str, str]]:
    """Yield each command of `template` with what replaced it in `text`, up to the first ambiguous boundary."""
    template = re.sub(r"(?s)\A\ufeff?---\n.*?\n---\n", "", template.replace("\r\n", "\n"))
    prefix, *parts = re.split(_SKILL_PLACEHOLDER, template.strip())
    text = text.replace("\r\n", "\n")
    position = text.find(prefix) + len(prefix) if prefix in text else -1
    for index in range(0, len(parts), 2):
        placeholder, literal = parts[index : index + 2]
        is_command, is_last = not placeholder.startswith("$"), index + 2 == len(parts)
        if position < 0 or (is_command and not is_last and not literal.strip()):
            return
        end = len(text) if is_last and not literal else text.find(literal, position)
        if end >= 0 and is_command:
            yield placeholder.strip("!` \n"), text[position:end].strip()
        position = end + len(literal) if end >= 0 else -1
