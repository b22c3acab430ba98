"""LangGraph: a ToolNode whose calls are guarded."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Final, Unpack

from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langgraph.prebuilt import ToolNode
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command, interrupt
from pydantic import BaseModel, ValidationError

from owl_ledger.client.guarded_call import GuardedCall
from owl_ledger.client.ledger import Ledger
from owl_ledger.hosts.frameworks.adapter import FrameworkAdapter, GuardOptions
from owl_ledger.model.call import Call
from owl_ledger.model.errors import PaymentBlocked
from owl_ledger.model.json_codec import JsonObject

type ToolOutput = ToolMessage | Command[Any]

_CHECKPOINTER_KEY: Final = "__pregel_checkpointer"


def guarded_tool_node(ledger: Ledger, tools: Sequence[Any], **options: Any) -> ToolNode:
    """Return a guarded `ToolNode(tools)`. Options other than GuardOptions, and a list of `tags`, go to ToolNode."""
    names = GuardOptions.__optional_keys__ - (set() if isinstance(options.get("tags"), Mapping) else {"tags"})
    guard = ToolGuard(ledger, **{name: options.pop(name) for name in names & options.keys()})
    return ToolNode(tools, wrap_tool_call=guard.wrap_tool_call, awrap_tool_call=guard.awrap_tool_call, **options)


class ToolGuard:
    # A plain ToolNode runs a message's calls in one task, so resuming one call would rerun the others.
    has_task_per_call = False

    def __init__(self, ledger: Ledger, **options: Unpack[GuardOptions]) -> None:
        self._adapter = FrameworkAdapter(ledger, **options)
        self._tool_infos: dict[tuple[str, str], JsonObject] = {}

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolOutput]) -> ToolOutput:
        guarded_call = self._start_call(request)
        if isinstance(guarded_call, ToolMessage):
            return guarded_call
        with self._record_errors(guarded_call, request):
            output = handler(request)
        return _record_output(guarded_call, request, output)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolOutput]]
    ) -> ToolOutput:
        guarded_call = self._start_call(request)
        if isinstance(guarded_call, ToolMessage):
            return guarded_call
        with self._record_errors(guarded_call, request):
            output = await handler(request)
        return _record_output(guarded_call, request, output)

    def _start_call(self, request: ToolCallRequest) -> GuardedCall | ToolMessage:
        name, call_id = request.tool_call["name"], request.tool_call["id"] or ""
        config = getattr(request.runtime, "config", {})
        thread_id = config.get("configurable", {}).get("thread_id")
        messages = _get_messages(request.state)[::-1]
        model_message = next((message for message in messages if isinstance(message, AIMessage)), AIMessage(""))
        metadata = model_message.response_metadata
        model = "/".join(str(metadata[key]) for key in ("model_provider", "model_name") if metadata.get(key))
        agent = config.get("metadata", {}).get("lc_agent_name") or model_message.name or model
        user_request = next((str(message.text) for message in messages if isinstance(message, HumanMessage)), "")
        session, tool_info = "" if thread_id is None else str(thread_id), self._get_tool_info(request.tool)
        call = Call(name, request.tool_call["args"], session, call_id, agent, tool_info=tool_info)
        is_only_call = self.has_task_per_call or len(model_message.tool_calls) == 1
        can_resume = is_only_call and config.get("configurable", {}).get(_CHECKPOINTER_KEY) is not None
        try:
            return self._adapter.start_call(call, user_request, _ask_with_interrupt if can_resume else None)
        except PaymentBlocked as refusal:
            return ToolMessage(refusal.reason, name=name, tool_call_id=call_id, status="error")

    def _get_tool_info(self, tool: BaseTool | None) -> JsonObject | None:
        if tool is None:
            return None
        if (key := (tool.name, tool.description)) not in self._tool_infos:  # Generating the schema is slow.
            self._tool_infos[key] = {"description": tool.description, "inputSchema": {"properties": tool.args}}
        return self._tool_infos[key]

    @contextmanager
    def _record_errors(self, guarded_call: GuardedCall, request: ToolCallRequest) -> Iterator[None]:
        try:
            yield
        except GraphBubbleUp:
            self._adapter.record_suspension(guarded_call, request.tool_call["name"])
            raise
        except BaseException as error:
            if _has_invalid_arguments(request):
                guarded_call.cancel_reservation(f"Error: {error}")
            else:
                guarded_call.record_error(error)
            raise


def _ask_with_interrupt(question: JsonObject, is_new: bool) -> bool:
    return interrupt(question) is True


def _get_messages(state: object) -> list[object]:
    """A state or its update is a list of messages, or has one."""
    messages = state.get("messages") if isinstance(state, dict) else getattr(state, "messages", state)
    return list(messages) if isinstance(messages, list | tuple) else []


def _record_output(guarded_call: GuardedCall, request: ToolCallRequest, output: ToolOutput) -> ToolOutput:
    parts = output if isinstance(output, list) else [output]
    items = (item for part in parts for item in (_get_messages(part.update) if isinstance(part, Command) else [part]))
    call_id = request.tool_call["id"]
    message = next((item for item in items if isinstance(item, ToolMessage) and item.tool_call_id == call_id), None)
    if message is None:
        guarded_call.record_result(None)
    elif message.status == "error" and _has_invalid_arguments(request):
        guarded_call.cancel_reservation(str(message.text))
    else:
        guarded_call.record_result(message.content, is_error=message.status == "error")
    return output


def _has_invalid_arguments(request: ToolCallRequest) -> bool:
    """Validate again, because the tool's body may raise the same error as its argument validation."""
    schema = request.tool and request.tool.tool_call_schema
    if isinstance(schema, type) and issubclass(schema, BaseModel):
        try:
            schema.model_validate(request.tool_call["args"])
        except ValidationError:
            return True
    return False
