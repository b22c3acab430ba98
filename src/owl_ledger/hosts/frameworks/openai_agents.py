"""The OpenAI Agents SDK: guard an agent's function tools and MCP servers.

The SDK's tool guardrails are unsuitable: the input one may run twice per call, and the output one sees no exception.
"""

from collections.abc import Awaitable, Callable
from copy import copy
from functools import wraps
from typing import Any, Unpack

from agents import Agent, AgentHooks, FunctionTool, ModelBehaviorError
from agents.mcp import MCPServer
from agents.util._approvals import evaluate_needs_approval_setting
from mcp.types import CallToolResult, TextContent

from owl_ledger.client.ledger import Ledger
from owl_ledger.hosts.frameworks.adapter import FrameworkAdapter, GuardOptions
from owl_ledger.model.call import Call
from owl_ledger.model.errors import InvalidInputError, PaymentBlocked
from owl_ledger.model.json_codec import Json, decode_call_json

type AsyncFunction = Callable[..., Awaitable[Any]]


def guard_agent[A: Agent[Any]](ledger: Ledger, agent: A, **options: Unpack[GuardOptions]) -> A:
    """Guard the tools that `agent` has now, and return it. The default session is this process."""
    adapter = FrameworkAdapter(ledger, **options)
    agent.tools = [
        _guard_tool(adapter, tool, agent.name) if isinstance(tool, FunctionTool) else tool for tool in agent.tools
    ]
    for server in agent.mcp_servers:
        _guard_server(adapter, server, agent.name)
    agent.hooks = _ApprovalHooks(adapter, getattr(agent.hooks, "user_hooks", agent.hooks) or AgentHooks())
    return agent


class _ApprovalHooks(AgentHooks[Any]):
    """Sets `needs_approval` once the model has requested a held payment, and delegates to the user's hooks.

    Setting it in advance would make the SDK ask for approval of every call with malformed or coerced arguments.
    """

    def __init__(self, adapter: FrameworkAdapter, user_hooks: AgentHooks[Any]) -> None:
        self._adapter, self.user_hooks = adapter, user_hooks

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in ("user_hooks", "on_llm_end"):
            return super().__getattribute__(name)
        return getattr(self.user_hooks, name)

    async def on_llm_end(self, context: Any, agent: Agent[Any], response: Any) -> None:
        await self.user_hooks.on_llm_end(context, agent, response)
        tools = {tool.name: tool for tool in agent.tools if isinstance(tool, FunctionTool)}
        for item in response.output:
            if item.type == "function_call" and (tool := tools.get(item.name)):
                call = _build_call(tool, item.arguments, item.call_id, agent.name)
                if self._adapter.save_question_if_held(call, _find_user_request(context.turn_input)):
                    _require_approval(tool, item.call_id)


def _require_approval(tool: FunctionTool, call_id: str) -> None:
    if not hasattr(tool.needs_approval, "held_call_ids"):
        user_setting = tool.needs_approval
        held_call_ids: set[str] = set()

        async def is_approval_required(context: Any, arguments: dict[str, Any], call_id: str) -> bool:
            return call_id in held_call_ids or await evaluate_needs_approval_setting(
                user_setting, context, arguments, call_id
            )

        vars(is_approval_required)["held_call_ids"] = held_call_ids
        tool.needs_approval = is_approval_required
        if user_setting is False and hasattr(tool.on_invoke_tool, "prepare_arguments"):
            vars(tool.on_invoke_tool)["prepare_arguments"] = lambda *_: None  # Coerced arguments need no approval.
    vars(tool.needs_approval)["held_call_ids"].add(call_id)


def _wrap_method(owner: object, attribute: str, wrapper: AsyncFunction) -> None:
    """Replace a method with `wrapper(original, ...)`. A second guard replaces the first, which it would block."""
    current: AsyncFunction = getattr(owner, attribute)
    original: AsyncFunction = getattr(current, "_unguarded", current)

    @wraps(original)
    async def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await wrapper(original, *args, **kwargs)

    vars(call_wrapper)["_unguarded"] = original
    setattr(owner, attribute, call_wrapper)


def _guard_tool(adapter: FrameworkAdapter, tool: FunctionTool, agent_name: str) -> FunctionTool:
    async def invoke_guarded(invoke: AsyncFunction, context: Any, arguments: str) -> Any:
        call = _build_call(tool, arguments, getattr(context, "tool_call_id", ""), agent_name)
        is_approved = tool.needs_approval is not False or context.is_tool_approved(tool.name, call.call_id)
        try:
            guarded_call = adapter.start_call(
                call,
                _find_user_request(context.turn_input),
                (lambda *_: context.is_tool_approved(tool.name, call.call_id) is True) if is_approved else None,
            )
        except PaymentBlocked as refusal:
            if tool.output_json_schema is not None:  # A string is not a valid result of this tool.
                raise
            return refusal.reason
        try:
            result = await invoke(context, arguments)
        except BaseException as error:
            is_invalid_input = str(error).startswith(f"Invalid JSON input for tool {tool.name}")
            if isinstance(error, ModelBehaviorError) and is_invalid_input:
                guarded_call.cancel_reservation(f"Error: {error}")
            else:
                guarded_call.record_error(error)
            raise
        guarded_call.record_result(result)
        return result

    tool = copy(tool)
    # `function_tool` replaces an exception with a fixed string, so the guard must be below that layer.
    if hasattr(tool.on_invoke_tool, "_invoke_tool_impl"):
        _wrap_method(tool.on_invoke_tool, "_invoke_tool_impl", invoke_guarded)
    else:
        _wrap_method(tool, "on_invoke_tool", invoke_guarded)
    return tool


def _guard_server(adapter: FrameworkAdapter, server: MCPServer, agent_name: str) -> None:
    async def call_guarded(call_tool: AsyncFunction, tool_name: str, arguments: Json, meta: Json = None) -> Any:
        call = Call(f"{_get_server_name(server)}__{tool_name}", arguments or {}, agent=agent_name)
        try:
            guarded_call = adapter.start_call(call)
        except PaymentBlocked as refusal:
            return CallToolResult(content=[TextContent(type="text", text=refusal.reason)], is_error=True)
        try:
            result = await call_tool(tool_name, arguments, **({} if meta is None else {"meta": meta}))
        except BaseException as error:
            guarded_call.record_error(error)
            raise
        guarded_call.record_result(result.model_dump(mode="json", by_alias=True, exclude_none=True))
        return result

    _wrap_method(server, "call_tool", call_guarded)


def _get_server_name(server: MCPServer) -> str:
    """Prefer the server's own name. The SDK's default is its command or URL, which may contain a key."""
    server_info = getattr(getattr(server, "session", None), "server_info", None)
    return str(server_info.name) if server_info else "mcp" if ": " in server.name else server.name


def _build_call(tool: FunctionTool, arguments: str, call_id: str, agent_name: str) -> Call:
    try:
        args = decode_call_json(arguments or "{}")
    except InvalidInputError:
        args = arguments
    tool_info = {"description": tool.description, "inputSchema": tool.params_json_schema}
    return Call(tool.name, args, "", call_id, agent_name, tool_info=tool_info)


def _find_user_request(items: list[Any]) -> str:
    content = next((item.get("content") for item in reversed(items) if item.get("role") == "user"), None) or ""
    return content if isinstance(content, str) else " ".join(part["text"] for part in content if "text" in part)
