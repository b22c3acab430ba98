"""A stdio MCP server that forwards to a streamable HTTP server. `owl mcp proxy --url` runs it as its child process.

It reads the URL and headers from OWL_MCP_UPSTREAM, so that no credential is in a process's arguments.
"""

import json
import logging
import os
from typing import Any, BinaryIO, Final

import anyio
import httpx2
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import inbound
from mcp.shared.exceptions import SessionNotFoundError
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp.types import INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR, jsonrpc_message_adapter
from pydantic import ValidationError

from owl_ledger.hosts.mcp.proxy import UPSTREAM_VARIABLE
from owl_ledger.log import get_logger
from owl_ledger.model.json_codec import JsonObject, get_object, get_objects, get_string

_CONNECT_TIMEOUT_SECONDS: Final = 30
_DRAIN_TIMEOUT_SECONDS: Final = 30
_MAX_EVENT_BYTES: Final = 64 * 1024 * 1024
_PROTOCOL_VERSION_KEY: Final = "io.modelcontextprotocol/protocolVersion"


class _HttpBridge:
    def __init__(self, output: BinaryIO) -> None:
        self._output = output
        self._negotiated_version = ""
        self._pending_methods: dict[str | int, str] = {}
        self._parameter_headers: dict[str, dict[tuple[str, ...], str]] = {}  # Each tool's `x-mcp-header` map.

    async def forward_requests(self, client_input: BinaryIO, upstream: Any) -> None:
        """Return at the end of `client_input`, once pending requests have their responses."""
        while line := await anyio.to_thread.run_sync(client_input.readline, abandon_on_cancel=True):
            try:
                message = jsonrpc_message_adapter.validate_json(line, by_name=False)
            except ValidationError:
                if line.strip():
                    error = {"code": INVALID_REQUEST, "message": "The line is not a single JSON-RPC message."}
                    self._write_message({"jsonrpc": "2.0", "id": None, "error": error})
                continue
            fields = message.model_dump(by_alias=True, mode="json", exclude_unset=True)
            if "method" in fields and "id" in fields:
                self._pending_methods[fields["id"]] = fields["method"]
            await upstream.send(SessionMessage(message, ClientMessageMetadata(headers=self._build_headers(fields))))
        with anyio.move_on_after(_DRAIN_TIMEOUT_SECONDS):
            while "tools/call" in self._pending_methods.values():
                await anyio.sleep(0.05)

    async def forward_responses(self, upstream: Any) -> None:
        """Return when the server has ended the session: only a restarted client initializes a new one."""
        async for item in upstream:
            if isinstance(item, Exception):
                continue  # The SDK has logged it.
            message = item.message.model_dump(by_alias=True, mode="json", exclude_unset=True)
            method = "" if "method" in message else self._pending_methods.pop(message.get("id"), "")
            result, error = get_object(message, "result"), get_object(message, "error")
            if method == "initialize":
                self._negotiated_version = get_string(result, "protocolVersion")
            for tool in get_objects(result, "tools") if method == "tools/list" else ():
                self._parameter_headers[get_string(tool, "name")] = inbound.x_mcp_header_map(tool.get("inputSchema"))
            has_session_ended = getattr(item.metadata, "error_type", None) is SessionNotFoundError
            # The SDK reports an unreadable response with these codes, which would mean that the call never ran.
            if method == "tools/call" and error.get("code") in (PARSE_ERROR, INVALID_REQUEST) and not has_session_ended:
                message["error"] = {"code": INTERNAL_ERROR, "message": "No usable response. The call may have run."}
            self._write_message(message)
            if has_session_ended:
                return

    def _build_headers(self, message: JsonObject) -> dict[str, str]:
        """Mirror the body fields that protocol revision 2026-07-28 requires as headers."""
        method, params = get_string(message, "method"), get_object(message, "params")
        if not (version := get_string(get_object(params, "_meta"), _PROTOCOL_VERSION_KEY)):
            is_negotiated = self._negotiated_version and method != "initialize"
            return {inbound.MCP_PROTOCOL_VERSION_HEADER: self._negotiated_version} if is_negotiated else {}
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: version, inbound.MCP_METHOD_HEADER: method}
        name_key = "taskId" if method.startswith("tasks/") else inbound.NAME_BEARING_METHODS.get(method, "")
        if name := get_string(params, name_key):
            headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
        if method == "tools/call":
            headers |= inbound.mcp_param_headers(self._parameter_headers.get(name, {}), get_object(params, "arguments"))
        return headers

    def _write_message(self, message: JsonObject) -> None:
        self._output.write(json.dumps(message).encode() + b"\n")
        self._output.flush()


async def _log_rejection(response: httpx2.Response) -> None:
    """The SDK's error for the client omits the status."""
    if response.status_code in (401, 403, 429) or response.is_server_error:
        get_logger(__name__).warning(f"The MCP server returned HTTP {response.status_code} {response.reason_phrase}.")


async def _run_bridge(url: str, headers: dict[str, str], client_input: BinaryIO, output: BinaryIO) -> int:
    """Return 0 if the client closed the connection, and 1 if the server did."""
    bridge, exit_code = _HttpBridge(output), 1
    # OAuth starts only on a 401 response. Its tokens stay in memory.
    auth = None if "authorization" in map(str.lower, headers) else BrowserAuth("Owl Ledger")
    timeout = httpx2.Timeout(_CONNECT_TIMEOUT_SECONDS, read=None)
    async with (
        httpx2.AsyncClient(
            headers=headers, auth=auth, timeout=timeout, event_hooks={"response": [_log_rejection]}
        ) as http_client,
        streamable_http_client(
            url, http_client=http_client, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
        ) as (responses, requests),
        anyio.create_task_group() as tasks,
    ):

        async def forward_requests() -> None:
            nonlocal exit_code
            await bridge.forward_requests(client_input, requests)
            exit_code = 0
            tasks.cancel_scope.cancel()

        tasks.start_soon(forward_requests)
        await bridge.forward_responses(responses)
        tasks.cancel_scope.cancel()
    return exit_code


def run_bridge() -> None:
    url, headers = json.loads(os.environ.pop(UPSTREAM_VARIABLE))
    # The SDK's tracebacks quote response bodies.
    handler = logging.StreamHandler()
    handler.format = lambda record: f"owl-ledger: {record.getMessage()}"  # type: ignore[method-assign]
    logging.getLogger("mcp").addHandler(handler)
    # A browser that OAuth starts inherits descriptors 0 and 1, so the protocol moves off them.
    with open(os.dup(0), "rb") as client_input, open(os.dup(1), "wb") as output:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os._exit(anyio.run(_run_bridge, url, headers, client_input, output))  # A thread may be blocked on the input.


if __name__ == "__main__":
    run_bridge()
