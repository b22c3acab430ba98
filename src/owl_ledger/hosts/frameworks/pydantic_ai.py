"""Pydantic AI: a capability for `Agent`."""

import re
import traceback
from typing import Any, Final, Unpack, get_args

from pydantic_ai import ApprovalRequired, DeferredToolRequests, RunContext, ToolReturn
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, WrapToolExecuteHandler
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.tools import ToolDefinition

from owl_ledger.client.ledger import Ledger
from owl_ledger.hosts.frameworks.adapter import FrameworkAdapter, GuardOptions
from owl_ledger.model.call import Call
from owl_ledger.model.errors import PaymentBlocked
from owl_ledger.model.json_codec import JsonObject

# The framework generates a UUID7 for a conversation that the caller did not name.
_GENERATED_ID: Final = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}")


class OwlCapability(AbstractCapability[Any]):
    """The default session is the run's `conversation_id`."""

    def __init__(self, ledger: Ledger, **options: Unpack[GuardOptions]) -> None:
        self._adapter = FrameworkAdapter(ledger, **options)

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")  # So that it sees each attempt of a capability that retries.

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: WrapToolExecuteHandler,
    ) -> Any:
        def request_approval(question: JsonObject, is_new: bool) -> bool:
            if is_new or not ctx.tool_call_approved:
                raise ApprovalRequired(question)
            return True

        session = ctx.conversation_id or ""
        owl_call = Call(
            call.tool_name,
            args,
            session,
            call.tool_call_id,
            (ctx.agent and ctx.agent.name) or f"{ctx.model.system}/{ctx.model.model_name}",
            is_session_implicit=_GENERATED_ID.fullmatch(session) is not None,
            tool_info={"description": tool_def.description, "inputSchema": tool_def.parameters_json_schema},
        )
        prompt_parts = [ctx.prompt] if isinstance(ctx.prompt, str) else ctx.prompt or ()
        user_request = " ".join(part for part in prompt_parts if isinstance(part, str))
        can_resume = ctx.agent is not None and _has_deferred_output(ctx.agent.output_type)
        try:
            guarded_call = self._adapter.start_call(owl_call, user_request, request_approval if can_resume else None)
        except PaymentBlocked as refusal:  # ModelRetry would tell the model to retry.
            raise ToolFailed(refusal.reason) from None
        try:
            result = await handler(args)
        except (ApprovalRequired, SkipToolExecution) as error:
            if _is_raised_by_framework(error):
                guarded_call.cancel_reservation("The framework did not start the call.")
            else:
                self._adapter.record_suspension(guarded_call, call.tool_name)
            raise
        except BaseException as error:
            guarded_call.record_error(error)
            raise
        guarded_call.record_result(result.return_value if isinstance(result, ToolReturn) else result)
        return result


def _has_deferred_output(output_type: object) -> bool:
    members = output_type if isinstance(output_type, list | tuple) else get_args(output_type)
    return output_type is DeferredToolRequests or any(map(_has_deferred_output, members))


def _is_raised_by_framework(error: BaseException) -> bool:
    """Return whether no user code is on the error's stack, as with a toolset's `approval_required()`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return all(frame.f_globals.get("__name__", "").startswith("pydantic_ai.") for frame in frames[1:])
