import asyncio
import json
import os

import pytest
from agents import Agent, AgentHooks, FunctionTool, RunConfig, Runner, ToolExecutionConfig, UserError, function_tool
from agents.mcp import MCPServerStdio
from agents.testing import ScriptedModel, assistant_message, function_call

from owl_ledger.hosts.frameworks.openai_agents import guard_agent
from tests.support.builders import list_activity, list_payments
from tests.support.cli import invoke_cli
from tests.support.integrations import (
    DUPLICATE,
    PROXY_COMMAND,
    TRANSFER,
    build_wallet_command,
    inject_ledger_fault,
    list_amounts,
    read_json_lines,
)

UNTRACED_CONFIG = RunConfig(tracing_disabled=True)
TIMEOUT_TRANSFER = {"to": "slow", "amount": "5"}


def build_agent(ledger, *steps, **parts):
    calls = ([function_call("send_usdc", step, call_id=f"c{id}")] for id, step in enumerate(steps))
    return guard_agent(ledger, Agent("payer", model=ScriptedModel([*calls, [assistant_message("Done.")]]), **parts))


def list_tool_outputs(agent):
    return [str(item["output"]) for item in agent.model.last_call.input if item.get("type") == "function_call_output"]


def run_chat(agent):
    asyncio.run(Runner.run(agent, "Pay the invoice", run_config=UNTRACED_CONFIG))
    return list_tool_outputs(agent)


@pytest.fixture
def send_usdc(wallet):
    def send_usdc(to: str, amount: str):
        return wallet.send(to, amount)

    return send_usdc


def test_model_reads_the_denial(ledger, send_usdc, wallet):
    agent = build_agent(ledger, TRANSFER, TRANSFER, tools=[function_tool(send_usdc)])
    Runner.run_sync(
        guard_agent(ledger, agent), "Pay the invoice", run_config=UNTRACED_CONFIG
    )  # Guarded twice, it is one guard.
    assert list_tool_outputs(agent)[1].startswith(DUPLICATE)
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")] and len(list_activity()) == 2
    assert list_payments()[0]["context"]["user_request"] == "Pay the invoice"


def test_custom_function_tool_is_guarded(ledger, wallet):
    async def invoke(context, arguments):
        return json.dumps(wallet.send(**json.loads(arguments)))

    tool = FunctionTool("send_usdc", "Send USDC.", {}, invoke)
    assert run_chat(build_agent(ledger, TRANSFER, TRANSFER, tools=[tool]))[1].startswith(DUPLICATE)
    assert tool.on_invoke_tool is invoke


@pytest.mark.parametrize(("to", "expected"), [("nobody", [("5", "failed")] * 2), ("slow", [("5", "unknown")])])
def test_exception_hidden_from_model_is_classified(ledger, send_usdc, to, expected):
    texts = run_chat(build_agent(ledger, *[{"to": to, "amount": "5"}] * 2, tools=[function_tool(send_usdc)]))
    assert "funds" not in texts[0] and "timed out" not in texts[0]
    assert list_amounts() == expected


def test_exception_that_ends_the_run_is_recorded(ledger, send_usdc):
    with pytest.raises(UserError):
        run_chat(build_agent(ledger, TIMEOUT_TRANSFER, tools=[function_tool(send_usdc, failure_error_function=None)]))
    assert list_amounts() == [("5", "unknown")]


def test_sdk_timeout_is_unknown(ledger):
    @function_tool(timeout=0.2)
    async def send_usdc(to: str, amount: str):
        await asyncio.sleep(60)

    assert "outcome is unknown" in run_chat(build_agent(ledger, TRANSFER, TRANSFER, tools=[send_usdc]))[1]


def test_invalid_arguments_release_reservation(ledger, send_usdc):
    run_chat(build_agent(ledger, {**TRANSFER, "amount": 5}, "{broken", TRANSFER, tools=[function_tool(send_usdc)]))
    assert list_amounts() == [("5", "confirmed")]


@pytest.mark.anyio
async def test_approved_call_runs_once(ledger, send_usdc, wallet):
    async def require_approval(context, arguments, call_id):
        return True

    early = RunConfig(
        tracing_disabled=True, tool_execution=ToolExecutionConfig(pre_approval_tool_input_guardrails=True)
    )
    agent = build_agent(ledger, TRANSFER, tools=[function_tool(send_usdc, needs_approval=require_approval)])
    suspended = await Runner.run(agent, "Pay", run_config=early)
    state = suspended.to_state()
    state.approve(suspended.interruptions[0])
    await Runner.run(agent, state, run_config=early)
    assert len(wallet.charges) == 1 and list_amounts() == [("5", "confirmed")]


@pytest.mark.anyio
@pytest.mark.parametrize("proxy", [[], PROXY_COMMAND])
async def test_mcp_servers_tools_are_guarded_once(ledger, tmp_path, proxy):
    command, *args = [*proxy, *build_wallet_command(tmp_path / "charges")]
    settings = {"command": command, "args": args, "env": dict(os.environ)}
    async with MCPServerStdio(settings, client_session_timeout_seconds=60) as server:
        agent = build_agent(ledger, TRANSFER, TRANSFER, mcp_servers=[server])
        await Runner.run(agent, "Pay", run_config=UNTRACED_CONFIG)
    assert DUPLICATE in list_tool_outputs(agent)[1]
    assert len(read_json_lines(tmp_path / "charges")) == 1 and list_amounts() == [("5", "confirmed")]
    assert [row["tool"] for row in list_activity()] == ["wallet__send_usdc"] * 2


def test_corrupt_ledger_denies_a_payment_with_the_cause(ledger, send_usdc, wallet, home):
    with inject_ledger_fault(home, "corrupt"):
        assert "not a database" in run_chat(build_agent(ledger, TRANSFER, tools=[function_tool(send_usdc)]))[0]
    assert wallet.charges == []


@pytest.mark.anyio
@pytest.mark.parametrize("is_approved", [True, False])
async def test_held_payment_interrupts_run(ledger, send_usdc, wallet, is_approved):
    class CountingHooks(AgentHooks):
        response_count = 0

        async def on_llm_end(self, *_):
            self.response_count += 1

    invoke_cli("budget", "set", "3", "USDC", "--per", "day")
    steps, hooks = (TRANSFER, {"to": "shop.eth", "amount": "9"}), CountingHooks()
    agent = build_agent(ledger, *steps, tools=[function_tool(send_usdc)], hooks=hooks)
    suspended = await Runner.run(agent, "Pay", run_config=UNTRACED_CONFIG)
    assert wallet.charges == []
    state = suspended.to_state()
    (state.approve if is_approved else state.reject)(suspended.interruptions[0])
    resumed = await Runner.run(agent, state, run_config=UNTRACED_CONFIG)
    assert len(resumed.interruptions) == 1 and hooks.response_count == 2
    assert [record["context"]["agent"] for record in list_payments()] == ["payer"] * is_approved
    assert len(wallet.charges) == is_approved
