import asyncio

import pytest
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    DeferredToolRequests,
    DeferredToolResults,
    FunctionToolset,
    ModelRetry,
    RunContext,
)
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from owl_ledger.hosts.frameworks.pydantic_ai import OwlCapability
from tests.support.builders import list_activity, list_payments
from tests.support.cli import invoke_cli
from tests.support.integrations import DUPLICATE, TRANSFER, inject_ledger_fault, list_amounts


def build_agent(ledger, tool, *steps, guard_options=None, **options):
    """A step is the arguments of a call, or the text that ends a run."""
    script = iter([*steps, "Done."])

    def generate_response(messages, info):
        step = next(script)
        return ModelResponse([TextPart(step) if isinstance(step, str) else ToolCallPart("send_usdc", step)])

    return Agent(
        FunctionModel(generate_response, model_name="m1"),
        tools=[tool] if tool else [],
        capabilities=[OwlCapability(ledger, **guard_options or {})],
        **options,
    )


def list_tool_outputs(result):
    return [part.content for item in result.all_messages() for part in item.parts if isinstance(part, ToolReturnPart)]


@pytest.fixture(params=["sync", "async"])
def send_usdc(request, wallet):
    def send_usdc(to: str, amount: str):
        return wallet.send(to, amount)

    async def send_async(to: str, amount: str):
        return wallet.send(to, amount)

    send_async.__name__ = "send_usdc"
    return send_usdc if request.param == "sync" else send_async


def test_model_reads_the_denial_later_in_the_conversation(ledger, send_usdc, wallet):
    agent = build_agent(ledger, send_usdc, TRANSFER, "Paid.", *[TRANSFER] * 4)
    first = agent.run_sync("Pay the invoice")
    second = asyncio.run(agent.run("Did it work?", message_history=first.all_messages()))
    assert [text.startswith(DUPLICATE) for text in list_tool_outputs(second)[1:]] == [True] * 4
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")] and len(list_activity()) == 5
    context = list_payments()[0]["context"]
    assert (context["user_request"], context["agent"]) == ("Pay the invoice", "agent")


@pytest.mark.parametrize(
    ("to", "error", "status"), [("nobody", ValueError, "failed"), ("slow", TimeoutError, "unknown")]
)
def test_exception_is_recorded_and_raised(ledger, send_usdc, to, error, status):
    with pytest.raises(error):
        build_agent(ledger, send_usdc, {"to": to, "amount": "5"}).run_sync("Pay")
    assert list_amounts() == [("5", status)]


def test_model_retry_after_a_time_out_does_not_pay_again(ledger, wallet):
    def send_usdc(to: str, amount: str):
        try:
            return wallet.send(to, amount)
        except TimeoutError as error:
            raise ModelRetry(str(error)) from error

    result = build_agent(ledger, send_usdc, *[{"to": "slow", "amount": "5"}] * 2).run_sync("Pay")
    assert "outcome is unknown" in list_tool_outputs(result)[-1] and len(wallet.charges) == 1


def test_approved_call_runs_once(ledger, wallet):
    def send_usdc(ctx: RunContext, to: str, amount: str):
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return wallet.send(to, amount)

    agent = build_agent(
        ledger,
        send_usdc,
        TRANSFER,
        guard_options={"asks_before_paying": ["send_usdc"]},
        output_type=[str, DeferredToolRequests],
    )
    suspended = agent.run_sync("Pay")
    yes = DeferredToolResults(approvals={suspended.output.approvals[0].tool_call_id: True})
    agent.run_sync(message_history=suspended.all_messages(), deferred_tool_results=yes)
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")]


def test_corrupt_ledger_denies_a_payment_with_the_cause(ledger, send_usdc, wallet, home):
    with inject_ledger_fault(home, "corrupt"):
        assert "not a database" in list_tool_outputs(build_agent(ledger, send_usdc, TRANSFER).run_sync("Pay"))[0]
    assert wallet.charges == []


def approve_all(agent, suspended):
    results = DeferredToolResults(approvals={call.tool_call_id: True for call in suspended.output.approvals})
    return agent.run_sync(message_history=suspended.all_messages(), deferred_tool_results=results)


def test_approval_required_after_paying_does_not_pay_again(ledger, wallet):
    def send_usdc(to: str, amount: str):
        wallet.send(to, amount)
        raise ApprovalRequired

    agent = build_agent(ledger, send_usdc, TRANSFER, output_type=[str, DeferredToolRequests])
    assert "outcome is unknown" in list_tool_outputs(approve_all(agent, agent.run_sync("Pay")))[-1]
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "unknown")]


def test_toolset_approval_needs_no_declaration(ledger, send_usdc, wallet):
    toolsets = [FunctionToolset([send_usdc]).approval_required()]
    agent = build_agent(ledger, None, TRANSFER, toolsets=toolsets, output_type=[str, DeferredToolRequests])
    approve_all(agent, agent.run_sync("Pay"))
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")]


def test_held_payment_is_deferred_for_approval(ledger, send_usdc, wallet):
    invoke_cli("budget", "set", "1", "USDC", "--per", "day")
    agent = build_agent(ledger, send_usdc, TRANSFER, output_type=str | DeferredToolRequests)
    suspended = agent.run_sync("Pay")
    (question,) = suspended.output.metadata.values()
    assert "budget" in question["reason"] and wallet.charges == []
    assert approve_all(agent, suspended).output == "Done." and list_amounts() == [("5", "confirmed")]


def test_held_payment_without_deferred_output_is_denied(ledger, send_usdc):
    invoke_cli("budget", "set", "1", "USDC", "--per", "day")
    assert list_tool_outputs(build_agent(ledger, send_usdc, TRANSFER).run_sync("Pay"))[0].startswith("Payment held")


def test_replay_in_generated_conversation_is_held(ledger, send_usdc, wallet):
    for _ in range(2):
        build_agent(ledger, send_usdc, TRANSFER).run_sync("Pay")
    assert len(wallet.charges) == 1
    build_agent(ledger, send_usdc, TRANSFER).run_sync("Pay", conversation_id="named")
    assert len(wallet.charges) == 2
