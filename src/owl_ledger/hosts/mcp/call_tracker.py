"""Check each tool call of an MCP connection, and record it when its result passes."""

import os
from collections.abc import Hashable
from itertools import count
from threading import Lock
from typing import Final, NamedTuple

from owl_ledger.client.guarded_call import GuardedCall
from owl_ledger.client.ledger_client import LedgerClient
from owl_ledger.detect.parsing.identifiers import split_identifier
from owl_ledger.detect.rules.loader import find_providers_by_keywords, select_user_rule_files
from owl_ledger.hosts.mcp.messages import (
    build_denial_response,
    format_rpc_error,
    get_payment_metadata,
    get_server_name,
    normalize_request_id,
    parse_messages,
    remove_batch_items,
)
from owl_ledger.ledger.events import compute_arguments_key
from owl_ledger.ledger.maintenance import start_worker_if_due
from owl_ledger.ledger.tool_calls import build_error_denial
from owl_ledger.log import get_logger
from owl_ledger.model.call import Call
from owl_ledger.model.errors import PaymentBlocked
from owl_ledger.model.json_codec import Json, JsonObject, encode_json, get_object, get_objects, get_string
from owl_ledger.model.json_normalize import normalize_json

_MAX_CANCELLED_CALLS: Final = 1000
_MAX_TOOL_DEFINITIONS: Final = 10_000
_TOOL_INFO_KEYS: Final = ("description", "inputSchema", "annotations")
_CANCELLED_ERROR: Final = "Error: interrupted. The client cancelled the call, which may have run."
_NO_RESPONSE_ERROR: Final = "Error: no response. The server gave no result for the call, which may have run."


class _PendingCall(NamedTuple):
    guarded_call: GuardedCall
    params: JsonObject
    has_started: bool = False  # An earlier request ran part of it, so a JSON-RPC error does not prove a rejection.


class CallTracker:
    """Thread-safe: each direction of the connection has its own thread."""

    def __init__(self, client: LedgerClient, session: str | None) -> None:
        run_name = f"mcp-{os.urandom(6).hex()}"
        self._client, self._session, self._is_session_implicit = client, session or run_name, not session
        self._call_ids = (f"{run_name}:{number}" for number in count())  # Request ids restart with each client.
        self._server_name = ""
        self._has_called = self._is_closed = False
        self._lock = Lock()
        self._tool_info: dict[str, JsonObject] = {}
        self._list_requests: set[Hashable] = set()
        self._pending: dict[Hashable, list[_PendingCall]] = {}  # By request id, which a client may reuse.
        self._cancelled: dict[Hashable, _PendingCall] = {}
        self._awaiting_input: dict[Hashable, list[_PendingCall]] = {}
        self._tasks: dict[Hashable, list[_PendingCall]] = {}  # By task id.
        self._task_result_requests: dict[Hashable, str] = {}  # The task id of each `tasks/result` request.

    def filter_client_line(self, line: bytes) -> tuple[bytes, bytes]:
        """Return the bytes to forward to the server, and the denials to send to the client. Either may be empty."""
        messages, is_batch = parse_messages(line)
        with self._lock:
            if self._is_closed:
                return b"" if any(message.get("method") == "tools/call" for message in messages) else line, b""
            reasons = {index: reason for index, item in enumerate(messages) if (reason := self._check_request(item))}
        if not reasons:
            return line, b""
        denials = [
            build_denial_response(messages[index]["id"], reason)
            for index, reason in reasons.items()
            if "id" in messages[index]
        ]
        response = f"{encode_json(denials if is_batch else denials[0])}\n".encode() if denials else b""
        return remove_batch_items(line, reasons) if is_batch else b"", response

    def observe_server_line(self, line: bytes) -> None:
        is_unidentified = not (self._server_name or self._has_called)
        if self._pending or self._cancelled or self._tasks or self._list_requests or is_unidentified:
            for message in parse_messages(line)[0]:
                with self._lock:
                    if "method" not in message:
                        self._handle_response(message)
                    elif get_string(message, "method").startswith("notifications/tasks"):
                        self._update_task(get_object(message, "params"))

    def close(self) -> None:
        """Record every unfinished call as unknown, because the server has exited."""
        with self._lock:
            self._is_closed = True
            for calls in (self._pending, self._awaiting_input, self._tasks):
                while calls:
                    for call in calls.popitem()[1]:
                        self._record_result(call, _NO_RESPONSE_ERROR, is_error=True)

    def _check_request(self, message: JsonObject) -> str | None:
        """Return the denial reason, or None to forward `message`."""
        method, params = message.get("method"), get_object(message, "params")
        request_id = normalize_request_id(message.get("id"))
        if method == "tools/call" and isinstance(params.get("name"), str):
            try:
                call = self._pop_resumed_call(params) or self._start_call(params)
            except PaymentBlocked as denial:
                return denial.reason
            except Exception as error:
                get_logger(__name__).exception("The MCP proxy could not check a call.")
                return build_error_denial(error).reason
            if "id" in message:
                self._pending.setdefault(request_id, []).append(call)
            else:
                self._record_result(call, _NO_RESPONSE_ERROR, is_error=True)
        elif method == "tools/list":
            self._list_requests.add(request_id)
        elif method == "notifications/cancelled":
            self._cancel_request(normalize_request_id(params.get("requestId")))
        elif method == "tasks/result" and (task_id := get_string(params, "taskId")) in self._tasks:
            self._task_result_requests[request_id] = task_id
        elif method == "tasks/cancel":  # Cancellation is cooperative, so the task stays tracked for a late result.
            for call in self._tasks.get(get_string(params, "taskId"), ()):
                self._record_result(call, _CANCELLED_ERROR, is_error=True)
        return None

    def _start_call(self, params: JsonObject) -> _PendingCall:
        self._has_called = True  # The server's name is part of fingerprints, so it is now fixed.
        tool, args, payment = params["name"], params.get("arguments") or {}, get_payment_metadata(params)
        if payment and isinstance(args, dict):
            args = {**args, "_meta": payment}
        # The server's name selects a provider's units, and identifies the seller of a payment in `_meta`.
        if self._server_name and (payment or self._has_provider_rules(tool)):
            tool = f"{self._server_name}__{tool}"
        call = Call(
            tool,
            args,
            self._session,
            next(self._call_ids),
            is_proxied=True,
            is_session_implicit=self._is_session_implicit,
            tool_info=self._tool_info.get(params["name"]),
        )
        return _PendingCall(GuardedCall(self._client, call), params)

    def _has_provider_rules(self, tool: str) -> bool:
        if find_providers_by_keywords(set(split_identifier(self._server_name))):
            return True
        patterns = self._client.backend.load_patterns()
        return bool(select_user_rule_files(f"{self._server_name}__{tool}", None, None, patterns))

    def _pop_resumed_call(self, params: JsonObject) -> _PendingCall | None:
        """Return the call whose `input_required` result this request responds to."""
        has_input = params.get("inputResponses") is not None or params.get("requestState") is not None
        return _pop_call(self._awaiting_input, _build_input_key(params, params)) if has_input else None

    def _cancel_request(self, request_id: Hashable) -> None:
        self._task_result_requests.pop(request_id, None)
        self._list_requests.discard(request_id)
        if call := _pop_call(self._pending, request_id):
            self._record_result(call, _CANCELLED_ERROR, is_error=True)
            self._cancelled[request_id] = call  # The response may already be in flight.
            if len(self._cancelled) > _MAX_CANCELLED_CALLS:
                del self._cancelled[next(iter(self._cancelled))]

    def _handle_response(self, message: JsonObject) -> None:
        request_id, result = normalize_request_id(message.get("id")), get_object(message, "result")
        if not (self._server_name or self._has_called):
            self._server_name = get_server_name(result)[:100]
        if call := _pop_call(self._pending, request_id) or self._cancelled.pop(request_id, None):
            self._handle_call_response(call, message)
        elif request_id in self._list_requests:
            self._list_requests.remove(request_id)
            self._save_tool_info(get_objects(result, "tools"))
        elif (task_id := self._task_result_requests.pop(request_id, None)) is not None:
            if call := _pop_call(self._tasks, task_id):
                self._handle_call_response(call, message)
        else:
            self._update_task(result)

    def _handle_call_response(self, call: _PendingCall, message: JsonObject) -> None:
        result, started_call = get_object(message, "result"), call._replace(has_started=True)
        if message.get("error") is not None:
            error = _NO_RESPONSE_ERROR if call.has_started else format_rpc_error(message["error"])
            self._record_result(call, error, is_error=True)
        elif result.get("resultType") == "input_required":
            self._awaiting_input.setdefault(_build_input_key(call.params, result), []).append(started_call)
        elif result.get("resultType") == "task":
            self._tasks.setdefault(get_string(result, "taskId"), []).append(started_call)
            self._update_task(result)
        elif "content" not in result and "taskId" in get_object(result, "task"):  # Protocol revision 2025-11-25.
            self._tasks.setdefault(get_string(result["task"], "taskId"), []).append(started_call)
        else:
            self._record_result(call, message.get("result"), is_error=result.get("isError") is True)

    def _update_task(self, task: JsonObject) -> None:
        """Handle a `tasks/get` result or a notification. In revision 2025-11-25, neither has `result` or `error`."""
        task_id, status = get_string(task, "taskId"), task.get("status")
        is_final = status in ("completed", "failed") and ("result" in task or "error" in task)
        if (is_final or status == "cancelled") and (call := _pop_call(self._tasks, task_id)):
            self._handle_call_response(call, task if is_final else {"error": status})

    def _save_tool_info(self, tools: list[JsonObject]) -> None:
        for tool in tools:
            if (name := get_string(tool, "name")) in self._tool_info or len(self._tool_info) < _MAX_TOOL_DEFINITIONS:
                self._tool_info[name] = {key: tool[key] for key in _TOOL_INFO_KEYS if key in tool}

    def _record_result(self, call: _PendingCall, value: Json, *, is_error: bool) -> None:
        try:
            call.guarded_call.record_result(value, is_error=is_error)
            start_worker_if_due(self._client.context)  # The proxy has no turns, whose start would do this.
        except Exception:  # The response is still forwarded, and the reservation stays.
            get_logger(__name__).exception("The MCP proxy could not record a result.")


def _pop_call(calls: dict[Hashable, list[_PendingCall]], key: Hashable) -> _PendingCall | None:
    if key not in calls:
        return None
    return calls[key].pop(0) if len(calls[key]) > 1 else calls.pop(key)[0]


def _build_input_key(params: JsonObject, state_source: JsonObject) -> Hashable:
    arguments = compute_arguments_key(normalize_json(params.get("arguments") or {}))
    return params["name"], arguments, bool(get_payment_metadata(params)), get_string(state_source, "requestState")
