"""The proxy and `owl mcp` against `owl serve`, with an agent's token."""

import contextlib
import json

import pytest

from tests.support.hooks import DUPLICATE, TRANSFER, send_hook_events
from tests.support.integrations import PROXY_COMMAND, build_wallet_command, create_mcp_client, read_json_lines
from tests.support.server import Deployment


@pytest.mark.anyio
async def test_agent_token_is_guarded_and_restricted_to_own_payments(tmp_path, monkeypatch, home):
    with contextlib.closing(Deployment(tmp_path)) as team:
        team.start_server()
        monkeypatch.setenv("OWL_TOKEN", team.create_token())
        monkeypatch.setenv("OWL_SERVER", team.url)
        event = {"session": "host", "call_id": "c1", "tool": "mcp__wallet__send_usdc", "args": TRANSFER}
        async with create_mcp_client([*PROXY_COMMAND, *build_wallet_command(tmp_path / "charges")]) as client:
            assert send_hook_events("stream", {"event": "before", **event}) == [{"decision": "allow"}]
            paid = await client.call_tool("send_usdc", TRANSFER)
            send_hook_events("stream", {"event": "after", "result": paid.content[0].text, **event})
            responses = [await client.call_tool("send_usdc", {**TRANSFER, "amount": "2"}) for _ in range(2)]
        assert responses[1].content[0].text.startswith(DUPLICATE) and len(read_json_lines(tmp_path / "charges")) == 2

        async with create_mcp_client(PROXY_COMMAND[:2]) as client:
            summary = json.loads((await client.call_tool("owl_spend_summary")).content[0].text)
            assert (summary["count"], summary["totals"]) == (2, {"USDC": "7"})
            for name in ("spend_list", "spend_budget", "spend_verify", "ledger_query", "ledger_clear"):
                answer = await client.call_tool(f"owl_{name}")
                assert answer.is_error == (name not in ("spend_list", "spend_budget")), answer.content[0].text
    assert not (home / "ledger.db").exists()
