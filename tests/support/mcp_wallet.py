"""A wallet on the official MCP SDK. It appends each charge to the file in argv[1]."""

import json
import os
import secrets
import sys
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve, Sample
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CreateMessageResult, SamplingMessage, TextContent
from pydantic import BaseModel, Field

server = MCPServer("wallet", log_level="CRITICAL")


class Consent(BaseModel):
    agreed: bool


def record_charge(to, amount):
    receipt = {"status": "confirmed", "to": to, "amount": amount, "currency": "USDC"}
    with open(sys.argv[1], "a") as charges:
        charges.write(json.dumps(receipt) + "\n")
    return receipt | {"tx_hash": "0x" + secrets.token_hex(32)}


@server.tool()
async def send_usdc(to: str, amount: str) -> dict[str, str]:
    if to == "nobody":
        raise ToolError("insufficient funds")
    receipt = record_charge(to, amount)
    if to == "crash":
        os._exit(7)
    if to == "slow":
        await anyio.sleep(60)
    return receipt


def request_consent():
    return Elicit("Pay?", Consent)


@server.tool()
def transfer_usdc(to: str, amount: str, answer: Annotated[Consent, Resolve(request_consent)]) -> dict[str, str]:
    return record_charge(to, amount) if answer.agreed else {"status": "declined"}


@server.tool("count")
async def count_steps(to: Annotated[int, Field(json_schema_extra={"x-mcp-header": "Limit"})], ctx: Context) -> str:
    for step in range(to):
        await ctx.report_progress(step, to)
    return f"counted for {(ctx.request_context.meta or {}).get('example/caller')}"


def request_sample():
    return Sample([SamplingMessage(role="user", content=TextContent(type="text", text="A verse"))], max_tokens=9)


@server.tool("rhyme")
def generate_verse(sample: Annotated[CreateMessageResult, Resolve(request_sample)]) -> str:
    return sample.content.text


@server.resource("note://today")
def read_note() -> str:
    return "naïve \u2028 text"


@server.prompt("greet")
def format_greeting(name: str) -> str:
    return f"Hello, {name}"


if __name__ == "__main__":
    if sys.argv[2:]:  # Serve streamable HTTP on an inherited socket.
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[2]), log_level="critical")
    else:
        server.run()
