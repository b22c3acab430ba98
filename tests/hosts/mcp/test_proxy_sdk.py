"""The proxy between real clients and real servers."""

import socket
import subprocess

import anyio
import pytest
from mcp import MCPError
from mcp.types import CreateMessageResult, ElicitResult, TextContent

from tests.support.builders import list_activity, list_payments
from tests.support.hooks import DUPLICATE, TRANSFER, read_amounts
from tests.support.integrations import PROXY_COMMAND, build_wallet_command, create_mcp_client, read_json_lines
from tests.support.real_hosts import WALLET, ClaudeCode


@pytest.fixture(params=["stdio", "http"])
def proxy_arguments(request, tmp_path):
    """The arguments that name a wallet server, whose charges are in `tmp_path / "proxied"`."""
    command = build_wallet_command(tmp_path / "proxied")
    if request.param == "stdio":
        yield ["--", *command]
        return
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = subprocess.Popen([*command, str(listener.fileno())], pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    with server:
        yield ["--url", url]
        server.kill()


async def handle_sampling(context, params):
    return CreateMessageResult(role="assistant", content=TextContent(type="text", text="Hoot"), model="mock")


async def accept_elicitation(context, params):
    return ElicitResult(action="accept", content={"agreed": True})


async def exercise_server(command, mode):
    """Return the responses to each kind of non-paying request, and to one payment sent twice."""
    progress = []

    async def record_progress(*step):
        progress.append(step)

    async with create_mcp_client(
        command, mode=mode, sampling_callback=handle_sampling, elicitation_callback=accept_elicitation
    ) as client:
        seen = [
            await client.list_tools(),
            await client.call_tool(
                "count", {"to": 3}, progress_callback=record_progress, meta={"example/caller": "Ada"}
            ),
            await client.call_tool("rhyme"),
            await client.call_tool("no_such_tool"),
            await client.read_resource("note://today"),
            await client.get_prompt("greet", {"name": "Ada"}),
        ]
        assert [each.content[0].text for each in seen[1:3]] == ["counted for Ada", "Hoot"] and len(progress) == 3
        return [seen, progress], [await client.call_tool("transfer_usdc", TRANSFER) for _ in range(2)]


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_proxy_is_transparent_except_for_denials(tmp_path, mode, proxy_arguments):
    direct, _ = await exercise_server(build_wallet_command(tmp_path / "direct"), mode)
    proxied, (first, second) = await exercise_server([*PROXY_COMMAND, *proxy_arguments], mode)
    assert proxied == direct
    assert first.structured_content["status"] == "confirmed"
    assert second.is_error and second.content[0].text.startswith(DUPLICATE)
    assert (len(read_json_lines(tmp_path / "direct")), len(read_json_lines(tmp_path / "proxied"))) == (2, 1)
    assert read_amounts() == [("5", "confirmed")]
    assert [row["tool"] for row in list_activity()] == ["count", "rhyme", "no_such_tool", *["transfer_usdc"] * 2]


@pytest.mark.anyio
async def test_cancelled_and_crashed_calls_are_unknown(tmp_path, proxy_arguments):
    async with create_mcp_client([*PROXY_COMMAND, *proxy_arguments]) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "send_usdc", {"to": "slow", "amount": "1"})
            while not read_json_lines(tmp_path / "proxied"):
                await anyio.sleep(0.02)
            tasks.cancel_scope.cancel()
        retry = await client.call_tool("send_usdc", {"to": "slow", "amount": "1"})
        assert "outcome is unknown" in retry.content[0].text
        with pytest.raises(MCPError):
            await client.call_tool("send_usdc", {"to": "crash", "amount": "2"})
    assert read_amounts() == [("1", "unknown"), ("2", "unknown")]


@pytest.mark.parametrize("has_hook", [True, False])
def test_claude_code_pays_once_through_the_proxy(tmp_path, home, has_hook):
    host = ClaudeCode(tmp_path, home)
    proxied = {"command": PROXY_COMMAND[0], "args": [*PROXY_COMMAND[1:], "--", WALLET["command"], *WALLET["args"]]}
    host.write_file("mcp.json", {"mcpServers": {"wallet": proxied}})
    if has_hook:
        host.install()
    ordinary, pay = ["mcp__wallet__answer_yes", {"input": {"n": 1}}], host.make_mcp_payment(**TRANSFER)
    results = host.run_turn("Pay the invoice", [[ordinary], [ordinary], [pay], [pay]])
    assert len(host.charges) == 1 and DUPLICATE in str(results[-1]) and DUPLICATE not in str(results[-2])
    assert [row["status"] for row in list_activity()] == ["ok", "ok", "ok", "error"]
    (record,) = list_payments()
    assert (record["status"], record["tx_hash"]) == ("confirmed", host.charges[0]["tx_hash"])
    assert record["context"]["user_request"] == ("Pay the invoice" if has_hook else None)
