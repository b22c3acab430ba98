"""OpenClaw's plugin events, which the plugin forwards in order as `{hook, event, ctx}` lines."""

import re
from typing import Final

from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.host_formats.common import build_shell_result, parse_milliseconds
from owl_ledger.host_formats.openclaw import (
    OPENCLAW_COMPLETION_PREFIX,
    OPENCLAW_SYSTEM_PREFIXES,
    OPENCLAW_WRAPPER_TOOLS,
    parse_openclaw_result,
    parse_openclaw_shell_result,
)
from owl_ledger.hosts.openclaw_sessions import SessionResolver
from owl_ledger.hosts.state_files import StateFiles
from owl_ledger.model.call import Call, Decision, Result
from owl_ledger.model.errors import InvalidInputError
from owl_ledger.model.json_codec import JsonObject, get_object, get_objects, get_string

_RESET_REASONS: Final = ("new", "reset", "idle", "daily", "deleted")
_EXEC_COMPLETION_PATTERN: Final = r"Exec (completed|failed) \(([\w-]+), (?:code (\d{1,3})|[^)\n]{0,40})\)(?: :: (.*))?"
_MAX_CACHE_SIZE: Final = 10_000
_DESCRIPTION_LIMIT: Final = 512


class OpenClawAdapter:
    def __init__(self, client: LedgerClient) -> None:
        self._client = client
        self._state_files = StateFiles(client.context.home, "openclaw")
        self._sessions = SessionResolver(self._state_files)
        self._models: dict[str, str] = {}  # By run id.
        self._can_ask: dict[str, bool] = {}  # By run id: a nested call has no `requester`.
        self._messages: dict[str, tuple[str, str]] = {}  # By session key, until its run starts: session and text.
        # By session key and call id. None marks a call whose after_tool_call is ignored.
        self._started: dict[tuple[str, str], Call | None] = {}
        self._background: dict[str, Call] = {}  # By the host's process name.

    def handle_event(self, line: JsonObject) -> JsonObject:
        """Return the value that the plugin's handler returns to the host."""
        event, ctx = get_object(line, "event"), get_object(line, "ctx")
        key = get_string(ctx, "sessionKey") or get_string(event, "sessionKey") or get_string(ctx, "sessionId")
        match get_string(line, "hook"):
            case "before_tool_call":
                return self._check_call(key, event, ctx)
            case "after_tool_call":
                self._record_result(key, event, ctx)
            case "approval_refused":
                self._release_refused_call(key, event, ctx)
            case "model_call_started":
                model = f"{get_string(event, 'provider')}/{get_string(event, 'model')}"
                _set_bounded(self._models, get_string(event, "runId"), model.strip("/"))
            case "message_received":
                _set_bounded(self._messages, key, (self._sessions.resolve_session(key), get_string(event, "content")))
                self._client.prompt(*self._messages[key])
            case "before_model_resolve":
                self._start_run(key, get_string(event, "prompt"), ctx)
            case "subagent_spawned":
                parent = self._sessions.resolve_session(get_string(ctx, "requesterSessionKey"))
                self._sessions.set_parent(get_string(event, "childSessionKey"), parent)
            case "session_end" if event.get("reason") in _RESET_REASONS:
                self._sessions.record_reset(key)
            case "session_end" if event.get("reason") == "compaction":
                self._sessions.record_compaction(key)
            case "after_compaction":
                self._sessions.record_compaction(key)
            case "agent_end" | "session_end":
                self._client.end_turn()
            case "":
                raise InvalidInputError('The line has no "hook".')
        return {}

    def _build_call(self, key: str, event: JsonObject, ctx: JsonObject) -> Call:
        tool, params = get_string(event, "toolName"), event.get("params")
        if not tool:
            raise InvalidInputError("The event has no toolName.")
        return Call(
            tool,
            {} if params is None else params,
            self._sessions.resolve_session(key, get_string(ctx, "sessionId")),
            get_string(event, "toolCallId"),
            self._models.get(get_string(event, "runId"), ""),
            can_ask=self._can_ask.get(get_string(event, "runId"), False),
        )

    def _check_call(self, key: str, event: JsonObject, ctx: JsonObject) -> JsonObject:
        self._state_files.record_hook_run()
        # Outside the owner's chat, the host rejects an approval with its own message, which omits `owl approve`.
        requester, run_id = get_object(ctx, "requester"), get_string(event, "runId")
        if requester.get("channel") and requester.get("senderIsOwner") and run_id not in self._can_ask:
            _set_bounded(self._can_ask, run_id, True)
        call = self._build_call(key, event, ctx)
        is_wrapper = call.tool in OPENCLAW_WRAPPER_TOOLS or event.get("toolKind") == "code_mode_exec"
        if call.call_id:
            _set_bounded(self._started, (key, call.call_id), None if is_wrapper else call)
        return {} if is_wrapper else _build_response(self._client.before(call))

    def _record_result(self, key: str, event: JsonObject, ctx: JsonObject) -> None:
        call_key = (key, get_string(event, "toolCallId"))
        call = self._started.pop(call_key) if call_key in self._started else self._build_call(key, event, ctx)
        if call is None or call.tool in OPENCLAW_WRAPPER_TOOLS:
            return
        details = get_object(event.get("result"), "details")
        result = parse_openclaw_result(call.tool, event.get("result"), get_string(event, "error"))
        process = get_string(details, "sessionId")
        if call.tool == "exec" and result.running and process:
            _set_bounded(self._background, process, call)
        elif call.tool == "process" and process in self._background:
            result = self._record_polled_output(self._background[process], details, result)
        elif call.tool == "process":
            self._record_listed_processes(details)
        elif call.tool == "sessions_spawn":
            self._sessions.set_parent(get_string(details, "childSessionKey"), call.session)
        self._client.after(call, result._replace(duration_ms=parse_milliseconds(event.get("durationMs"))))

    def _record_polled_output(self, command: Call, details: JsonObject, polled: Result) -> Result:
        """Record the background command's full output, and return the result to log for the `process` call."""
        if "aggregated" not in details and "output" not in details:
            return polled
        command_result = parse_openclaw_shell_result(details, "")
        if not command_result.running:
            self._client.after(command, command_result)
        return Result(f"The output of {command.call_id}: {get_string(details, 'status')}.")

    def _record_listed_processes(self, details: JsonObject) -> None:
        for process in get_objects(details, "sessions"):
            command = self._background.get(get_string(process, "sessionId"))
            if command and "endedAt" in process:
                self._client.after(command, parse_openclaw_shell_result(process, ""))

    def _release_refused_call(self, key: str, event: JsonObject, ctx: JsonObject) -> None:
        call = self._started.get((key, get_string(event, "toolCallId"))) or self._build_call(key, event, ctx)
        self._client.after(call, Result("The approval was not given.", is_error=True, ran=False))
        _set_bounded(self._started, (key, call.call_id), None)
        # A retry in this run is denied with the reason, without a second prompt.
        _set_bounded(self._can_ask, get_string(event, "runId"), False)

    def _start_run(self, key: str, prompt: str, ctx: JsonObject) -> None:
        session = self._sessions.resolve_session(key, get_string(ctx, "sessionId"))
        if prompt.startswith(OPENCLAW_COMPLETION_PREFIX):
            self._record_announced_processes(prompt)
        if prompt.startswith(OPENCLAW_SYSTEM_PREFIXES):
            return
        # Prefer the raw chat message to the prompt. Record it again if it triggered a session reset.
        recorded_session, text = self._messages.pop(key, (None, prompt))
        if recorded_session != session:
            self._client.prompt(session, text)

    def _record_announced_processes(self, prompt: str) -> None:
        """Record unpolled commands from a completion prompt: each has its output's tail and a process name prefix."""
        for status, prefix, code, output in re.findall(_EXEC_COMPLETION_PATTERN, prompt) if self._background else ():
            commands = [call for name, call in self._background.items() if name[:8] == prefix]
            if len(commands) == 1:
                self._client.after(commands[0], build_shell_result(output, int(code or 0), failed=status == "failed"))


def _build_response(decision: Decision) -> JsonObject:
    if decision.verdict == "allow":
        return {}
    if decision.verdict == "deny":
        return {"block": True, "blockReason": decision.reason}
    return {
        "requireApproval": {
            "title": "Owl Ledger is holding a payment",
            "description": decision.reason.encode("utf-16-le", "replace")[: 2 * _DESCRIPTION_LIMIT].decode(
                "utf-16-le", "ignore"
            ),
            "timeoutReason": decision.reason,
            "severity": "critical",
            "allowedDecisions": ["allow-once", "deny"],
        }
    }


def _set_bounded[Key, Value](cache: dict[Key, Value], key: Key, value: Value) -> None:
    """Set `key`, and evict the oldest item past _MAX_CACHE_SIZE: some calls never get a result."""
    cache[key] = value
    if len(cache) > _MAX_CACHE_SIZE:
        del cache[next(iter(cache))]
