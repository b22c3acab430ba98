"""One driver per adapter, for tests/hosts/test_contract.py.

A driver runs `transfers` in the session "s1", and returns the text that the model reads for each. Charges are appended
to `wallet.charges`. `approval` is the user's response to a prompt, or None where no user can be asked.
"""

import asyncio
import json
import shutil
import socket
import subprocess
import uuid
from functools import partial
from pathlib import Path

lazy from agents import Agent as OpenAiAgent
lazy from agents import RunConfig, Runner, function_tool
lazy from agents.testing import ScriptedModel, assistant_message, function_call
lazy from langchain_core.messages import AIMessage
lazy from langgraph.graph import START, MessagesState, StateGraph
lazy from pydantic_ai import Agent as PydanticAgent
lazy from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
lazy from pydantic_ai.models.function import FunctionModel

from owl_ledger import Ledger, PaymentBlocked
from tests.support.cli import invoke_cli, run_program
from tests.support.hooks import send_hook_events
from tests.support.integrations import PROXY_COMMAND
from tests.support.mock_mcp_http import TOKEN, serve_mcp_http
from tests.support.requirements import ROOT, require_available
lazy from owl_ledger.hosts.frameworks.langgraph import guarded_tool_node
lazy from owl_ledger.hosts.frameworks.openai_agents import guard_agent
lazy from owl_ledger.hosts.frameworks.pydantic_ai import OwlCapability

JS_CLIENT = ROOT / "clients/js"
NODE = shutil.which("node")
PLUGIN_PATHS = {"opencode": ".config/opencode/plugins/owl-ledger.js", "pi": ".pi/agent/extensions/owl-ledger/index.js"}


def call_wallet(wallet, transfer):
    """Return the tool's text, and whether it is an error."""
    try:
        return json.dumps(wallet.send(**transfer)), False
    except TimeoutError as error:
        return f"Error: {error}", True


def run_each(pay):
    return lambda wallet, transfers, approval=None: [pay(wallet, transfer, approval) for transfer in transfers]


def pay_through_command_hook(host, wallet, transfer, approval):
    is_gemini = host == "gemini-cli"
    call = {"session_id": "s1", "tool_name": "mcp__wallet__send_usdc", "tool_input": transfer}
    call |= {} if is_gemini else {"tool_use_id": uuid.uuid4().hex}
    call |= {"permission_mode": "dontAsk" if approval is None else "default"}
    for response in send_hook_events(host, call | {"hook_event_name": "BeforeTool" if is_gemini else "PreToolUse"}):
        if response.get("hookSpecificOutput", {}).get("permissionDecision") != "ask":
            return json.dumps(response)
        if not approval:
            refusal = call | {"tool_response": f"Permission to use {call['tool_name']} has been denied."}
            send_hook_events(host, call | {"hook_event_name": "PostToolBatch", "tool_calls": [refusal]})
            return json.dumps(response)
    text, is_error = call_wallet(wallet, transfer)
    if is_gemini:
        result = {"hook_event_name": "AfterTool", "tool_response": {"llmContent": text, "error": is_error}}
    elif is_error and host == "claude-code":
        result = {"hook_event_name": "PostToolUseFailure", "error": text}
    else:
        result = {"hook_event_name": "PostToolUse", "tool_response": text}
    send_hook_events(host, call | result)
    return text


def pay_through_openclaw(wallet, transfer, approval):
    event = {"toolName": "wallet__send_usdc", "params": transfer, "toolCallId": uuid.uuid4().hex}
    ctx = {"sessionKey": "s1", "requester": {"channel": "chat", "senderIsOwner": approval is not None}}
    (response,) = send_hook_events("openclaw", {"hook": "before_tool_call", "event": event, "ctx": ctx})
    if "requireApproval" in response and not approval:
        send_hook_events("openclaw", {"hook": "approval_refused", "event": event, "ctx": ctx})
    if response.get("block") or (response and not approval):
        return json.dumps(response)
    text, is_error = call_wallet(wallet, transfer)
    event |= {"result": {"content": [{"type": "text", "text": text}]}, "error": text if is_error else None}
    send_hook_events("openclaw", {"hook": "after_tool_call", "event": event, "ctx": ctx})
    return text


def pay_through_stream(wallet, transfer, approval):
    call = {"session": "s1", "call_id": uuid.uuid4().hex, "tool": "send_usdc", "args": transfer}
    (response,) = send_hook_events("stream", call | {"event": "before", "can_ask": approval is not None})
    if response["decision"] == "ask" and not approval:
        send_hook_events("stream", call | {"event": "after", "ran": False})
    if response["decision"] == "deny" or (response["decision"] == "ask" and not approval):
        return response["reason"]
    text, is_error = call_wallet(wallet, transfer)
    send_hook_events("stream", call | {"event": "after", "result": text, "is_error": is_error})
    return text


def pay_through_decorator(wallet, transfer, approval):
    with Ledger() as ledger:
        try:
            return str(ledger.guard(name="send_usdc", session="s1")(wallet.send)(**transfer))
        except (PaymentBlocked, TimeoutError) as error:
            return str(error)


def create_tool(wallet):
    def send_usdc(to: str, amount: str) -> str:
        """Send USDC."""
        return call_wallet(wallet, {"to": to, "amount": amount})[0]

    return send_usdc


def pay_through_langgraph(wallet, transfer, approval):
    message = AIMessage("", tool_calls=[{"name": "send_usdc", "args": transfer, "id": uuid.uuid4().hex}])
    with Ledger() as ledger:
        node = guarded_tool_node(ledger, [create_tool(wallet)], session="s1")
        graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
        return graph.invoke({"messages": [message]})["messages"][-1].content


def pay_through_pydantic_ai(wallet, transfer, approval):
    parts = iter([ToolCallPart("send_usdc", transfer), TextPart("Done.")])
    model = FunctionModel(lambda messages, info: ModelResponse([next(parts)]))
    with Ledger() as ledger:
        agent = PydanticAgent(model, tools=[create_tool(wallet)], capabilities=[OwlCapability(ledger, session="s1")])
        return asyncio.run(agent.run("Pay")).all_messages()[-2].parts[0].content


def pay_through_openai_agents(wallet, transfer, approval):
    model = ScriptedModel([[function_call("send_usdc", transfer, call_id=uuid.uuid4().hex)], [assistant_message("Ok")]])
    with Ledger() as ledger:
        agent = OpenAiAgent("payer", model=model, tools=[function_tool(create_tool(wallet))])
        asyncio.run(
            Runner.run(
                guard_agent(ledger, agent, session="s1", ask=False), "Pay", run_config=RunConfig(tracing_disabled=True)
            )
        )
    return str(model.last_call.input[-1]["output"])


def run_remote_mcp_proxy(wallet, transfers, approval=None):
    """The stdio proxy with the HTTP bridge as its server, so it covers both."""

    def send_response(handler, message):
        text, is_error = call_wallet(wallet, message["params"]["arguments"])
        result = {"content": [{"type": "text", "text": text}], "isError": is_error}
        handler.send_json(200, {"jsonrpc": "2.0", "id": message["id"], "result": result})

    results = []
    with serve_mcp_http(send_response) as url:
        command = [*PROXY_COMMAND, "--session", "s1", "--url", url, "--header", f"Authorization: Bearer {TOKEN}"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as proxy:
            for index, transfer in enumerate(transfers):
                request = {"jsonrpc": "2.0", "id": index, "method": "tools/call"}
                request["params"] = {"name": "send_usdc", "arguments": transfer}
                print(json.dumps(request), file=proxy.stdin, flush=True)
                results.append(proxy.stdout.readline())
    return results


def require_js_client():
    require_available(NODE and (JS_CLIENT / "node_modules").is_dir(), "clients/js/node_modules (run .ci/install-hosts)")


def run_javascript(adapter, wallet, transfers, approval=None):
    require_js_client()
    request = {"adapter": adapter, "transfers": transfers} | ({} if approval is None else {"approval": approval})
    if adapter in PLUGIN_PATHS:
        request["plugin"] = str(Path.home() / PLUGIN_PATHS[adapter])
        if not Path(request["plugin"]).exists():
            invoke_cli("install", adapter)
    if not hasattr(wallet, "port"):  # The seller's URL is part of a fingerprint, so it must not change between runs.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            wallet.port = listener.getsockname()[1]
    command = [NODE, JS_CLIENT / "test/contract_driver.js", json.dumps(request)]
    output = json.loads(run_program("env", f"SELLER_PORT={wallet.port}", *command).stdout)
    wallet.charges += output["charges"]
    return output["results"]


ADAPTERS = {
    **{host: run_each(partial(pay_through_command_hook, host)) for host in ("claude-code", "codex", "gemini-cli")},
    "openclaw": run_each(pay_through_openclaw),
    "stream": run_each(pay_through_stream),
    "decorator": run_each(pay_through_decorator),
    "langgraph": run_each(pay_through_langgraph),
    "pydantic-ai": run_each(pay_through_pydantic_ai),
    "openai-agents": run_each(pay_through_openai_agents),
    "mcp-proxy": run_remote_mcp_proxy,
    **{f"js-{name}": partial(run_javascript, name) for name in ("guard", "ai", "x402", "x402-v1", *PLUGIN_PATHS)},
}
PROMPTING_ADAPTERS = ("claude-code", "openclaw", "stream", "js-guard", "js-ai", "js-x402", "js-pi")
